#include "collectives/calls/request.h"

#include <numeric>

#include "collectives/protocol/call.h"
#include "engine/base/diagnostics.h"
#include "engine/base/limits.h"
#include "simd/reduce.h"

namespace ferrule {
namespace {

using enum Collective;

/// The input's part lands in the output's whole; the reverse is `spreads`.
bool collects(Collective collective) { return collective == all_gather || collective == gather; }
bool spreads(Collective collective) {
  return collective == reduce_scatter || collective == scatter;
}

Result<void> check_counts(std::span<const std::size_t> counts, int peers, std::size_t total,
                          std::string_view role) {
  if (std::ssize(counts) != peers) {
    return invalid("there are {} counts for the {}, and {} peers", counts.size(), role, peers);
  }
  std::size_t sum = 0;
  for (const std::size_t count : counts) sum += std::min(count, 2 * max_buffer_bytes);
  if (sum != total)
    return invalid("the counts add up to {}, and the {} has {} elements", sum, role, total);
  return {};
}

Result<void> check_op(const Request& request) {
  if (request.op > Op::premul_sum) return invalid("op {} is unknown", static_cast<int>(request.op));
  if (!simd::supports(request.type, request.op)) {
    return invalid("{} is not defined on {}", name_of(request.op), name_of(request.type));
  }
  if (request.op == Op::avg &&
      (request.collective == scan || request.collective == exclusive_scan)) {
    return invalid("a scan has no avg");
  }
  return {};
}

Result<void> check_policy(const Request& request) {
  const OnPeerLoss policy = request.options.on_peer_loss;
  if (policy > OnPeerLoss::resume) {
    return invalid("on_peer_loss {} is unknown", static_cast<int>(policy));
  }
  if (policy != OnPeerLoss::resume || request.collective == all_reduce) return {};
  return invalid("only all_reduce can resume; use `retry` or `fail`");
}

bool adds_up(Op op) { return op == Op::sum || op == Op::avg || op == Op::premul_sum; }

Result<void> check_sparsity(const Request& request) {
  const Quantization& quantize = request.options.quantize;
  if (quantize.top_k == 0) return {};
  if (!(quantize.top_k > 0 && quantize.top_k <= 1)) {
    return invalid("top_k is {}, and must be the share of the values to keep, from 0 to 1",
                   quantize.top_k);
  }
  if (quantize.value_bits != 2 && quantize.value_bits != 4 && quantize.value_bits != 8) {
    return invalid("value_bits is {}, and not 2, 4 or 8", quantize.value_bits);
  }
  if (quantize.codec != Codec::none || quantize.rounding != Rounding::nearest) {
    return invalid("top_k encodes its values in value_bits, and takes no codec or rounding");
  }
  if (request.collective != all_reduce || !adds_up(request.op)) {
    return invalid("top_k is only for an all_reduce with sum, avg or premul_sum");
  }
  return {};
}

Result<void> check_quantization(const Request& request) {
  const Codec codec = request.options.quantize.codec;
  const Rounding rounding = request.options.quantize.rounding;
  const BorrowMut& residual = request.options.quantize.residual;
  if (codec > Codec::bf16) return invalid("codec {} is unknown", static_cast<int>(codec));
  if (rounding > Rounding::stochastic) {
    return invalid("rounding {} is unknown", static_cast<int>(rounding));
  }
  if (auto valid = check_sparsity(request); !valid) return valid;
  if (!request.is_encoded()) {
    return residual.count == 0 ? Result<void>() : invalid("it has a residual, and no codec");
  }
  const Collective collective = request.collective;
  if (collective != all_reduce && collective != reduce_scatter && collective != all_gather) {
    return invalid("only all_reduce, reduce_scatter and all_gather can be quantised");
  }
  if (!simd::can_quantize(request.type)) {
    return invalid("{} cannot be quantised; float32, bfloat16 and float16 can",
                   name_of(request.type));
  }
  if (residual.count == 0) return {};
  if (auto valid = check_borrow(as_borrow(residual), "residual"); !valid) return valid;
  if (residual.type != DataType::float32 || residual.count != request.input.count) {
    return invalid("the residual is {} x {}, and must be {} x float32", residual.count,
                   name_of(residual.type), request.input.count);
  }
  if (!adds_up(request.op)) {
    return invalid("error feedback is not defined for {}", name_of(request.op));
  }
  if (overlap(bytes_of(residual), bytes_of(request.input)) ||
      overlap(bytes_of(residual), bytes_of(request.output))) {
    return invalid("the residual overlaps the input or the output");
  }
  return {};
}

Result<void> check_scale(const Request& request) {
  const double scale = request.options.scale;
  if (request.op != Op::premul_sum || simd::can_scale(request.type, scale)) return {};
  return invalid("the scale is {}, and must be a whole number that {} can hold", scale,
                 name_of(request.type));
}

Result<void> check_factor(const Request& request) {
  const CallOptions& options = request.options;
  const Borrow& factor = options.factor;
  if (factor.count == 0) return check_scale(request);
  if (request.op != Op::premul_sum) return invalid("it has a factor, which is only for premul_sum");
  if (auto valid = check_borrow(factor, "factor"); !valid) return valid;
  if (factor.count != 1 || factor.type != request.type) {
    return invalid("the factor is {} x {}, and must be 1 x {}", factor.count, name_of(factor.type),
                   name_of(request.type));
  }
  if (options.scale != 1) {
    return invalid("it has both a factor and a scale of {}; pass only one", options.scale);
  }
  if (is_on_device(factor)) {
    // The stream copies it before the call writes anything, so it may lie anywhere.
    if (options.stream_ordered) return {};
    return invalid("the factor is on a device, which only a stream_ordered call allows");
  }
  const std::span<const std::byte> bytes = bytes_of(factor);
  if (overlap(bytes, bytes_of(request.output)) ||
      (request.overwrites_input() && overlap(bytes, bytes_of(request.input))) ||
      (options.quantize.residual.count > 0 &&
       overlap(bytes, bytes_of(options.quantize.residual)))) {
    return invalid("the factor overlaps memory that the call writes");
  }
  return {};
}

Result<void> check_sizes(Request& request, int rank, int peers) {
  const Collective collective = request.collective;
  const std::size_t in = request.input.count;
  const std::size_t out = request.output.count;
  if (collective == all_to_all && request.uneven) {
    if (auto sent = check_counts(request.counts, peers, in, "input"); !sent) return sent;
    if (auto got = check_counts(request.receive_counts, peers, out, "output"); !got) return got;
    if (request.counts[rank] == request.receive_counts[rank]) return {};
    return invalid("it sends itself {} elements and expects {}", request.counts[rank],
                   request.receive_counts[rank]);
  }
  if (collects(collective) || spreads(collective)) {
    const auto [part, whole] = collects(collective) ? std::pair(in, out) : std::pair(out, in);
    const auto [part_role, whole_role] =
        collects(collective) ? std::pair("input", "output") : std::pair("output", "input");
    if (request.uneven) {
      if (auto all = check_counts(request.counts, peers, whole, whole_role); !all) return all;
      if (request.counts[rank] == part) return {};
      return invalid("the {} has {} elements, and this rank's count is {}", part_role, part,
                     request.counts[rank]);
    }
    request.count = part;
    if (whole == part * peers || (request.has_root() && rank != request.root)) return {};
    return invalid("the {} has {} elements, and needs {} for {} peers with an {} of {}", whole_role,
                   whole, part * peers, peers, part_role, part);
  }
  request.count = collective == broadcast ? out : in;
  if (in != out && (!request.has_root() || rank == request.root)) {
    return invalid("the input has {} elements and the output {}", in, out);
  }
  if (collective != all_to_all) return {};
  request.count = in / peers;
  if (in % peers == 0) return {};
  return invalid("{} elements do not divide among {} peers", in, peers);
}

Result<void> check_overlap(const Request& request, int rank) {
  if (!request.in_place()) return {};
  const std::size_t shift = request.start_of_part(rank) * size_of(request.type);
  const std::byte* input = bytes_of(request.input).data();
  const std::byte* output = bytes_of(request.output).data();
  const bool exact = collects(request.collective)  ? input == output + shift
                     : spreads(request.collective) ? output == input + shift
                                                   : input == output && !request.uneven;
  if (!exact || request.input.memory != request.output.memory)
    return invalid("the input and output overlap, and not as this call does in place");
  return {};
}

}  // namespace

bool overlap(std::span<const std::byte> one, std::span<const std::byte> other) {
  const std::less<> before;
  return !one.empty() && !other.empty() && before(one.data(), other.data() + other.size()) &&
         before(other.data(), one.data() + one.size());
}

Result<void> check_borrow(const Borrow& borrow, std::string_view role) {
  if (borrow.type > last_data_type) {
    return invalid("the type {} of the {} is unknown", static_cast<int>(borrow.type), role);
  }
  if (borrow.memory > MemoryKind::device) {
    return invalid("the memory kind {} of the {} is unknown", static_cast<int>(borrow.memory),
                   role);
  }
  if (borrow.count > max_buffer_bytes / size_of(borrow.type)) {
    return invalid("the {} has {} elements, and the limit is 32 TiB", role, borrow.count);
  }
  if (borrow.data == nullptr && borrow.count > 0) return invalid("the {} is a null pointer", role);
  return {};
}

Result<void> Request::validate(int rank, int peers) {
  if (has_root() && (root < 0 || root >= peers)) {
    return invalid("the root is {}, and the ranks are 0 to {}", root, peers - 1);
  }
  if (has_root() && rank != root) {
    if (collective == reduce || collective == gather) {
      output = {nullptr, 0, input.type};
    } else if (collective == scatter || input.data != output.data) {
      input = {nullptr, 0, output.type};
    } else {
      input = as_borrow(output);
    }
  }
  if (auto valid = check_borrow(input, "input"); !valid) return valid;
  if (auto valid = check_borrow(as_borrow(output), "output"); !valid) return valid;
  if (input.type != output.type) {
    return invalid("the input is {} and the output {}", name_of(input.type), name_of(output.type));
  }
  type = input.type;
  if (auto valid = reduces() ? check_op(*this) : Result<void>(); !valid) return valid;
  if (auto valid = check_policy(*this); !valid) return valid;
  if (auto valid = check_quantization(*this); !valid) return valid;
  if (auto valid = check_factor(*this); !valid) return valid;
  if (auto valid = check_sizes(*this, rank, peers); !valid) return valid;
  return check_overlap(*this, rank);
}

std::string_view Request::name() const {
  constexpr std::string_view collectives[] = {
      "all_reduce", "barrier", "broadcast",  "reduce", "all_gather",    "reduce_scatter",
      "gather",     "scatter", "all_to_all", "scan",   "exclusive_scan"};
  constexpr std::string_view purposes[] = {
      "",      "count_waiting", "admit_peers",   "admit_peers",   "join",
      "split", "sync",          "optimize_ring", "optimize_ring", "call"};
  return purpose == Purpose::user ? collectives[static_cast<std::size_t>(collective)]
                                  : purposes[static_cast<std::size_t>(purpose)];
}

bool Request::has_root() const {
  return collective == broadcast || collective == reduce || collective == gather ||
         collective == scatter;
}

bool Request::reduces() const {
  return collective == all_reduce || collective == reduce || collective == reduce_scatter ||
         collective == scan || collective == exclusive_scan;
}

bool Request::has_parts() const {
  return collects(collective) || spreads(collective) || collective == all_to_all;
}

bool Request::in_place() const { return overlap(bytes_of(input), bytes_of(output)); }

bool Request::is_encoded() const {
  return options.quantize.codec != Codec::none || options.quantize.top_k > 0;
}

simd::Sparsity Request::sparsity() const {
  return simd::Sparsity::of(options.quantize.top_k, options.quantize.value_bits);
}

std::size_t Request::start_of_part(int rank) const {
  if (!uneven) return count * rank;
  return std::accumulate(counts.begin(), counts.begin() + rank, std::size_t{0});
}

bool Request::commits_early() const {
  return (collective == all_reduce || collective == all_gather || collective == barrier) &&
         bytes_of(output).size() <= max_early_bytes;
}

bool Request::resumes() const {
  return options.on_peer_loss == OnPeerLoss::resume && !commits_early();
}

bool Request::overwrites_input() const {
  if (is_encoded()) return in_place();
  return in_place() && !collects(collective) && collective != scatter && collective != broadcast;
}

RetryPolicy Request::retry_policy(const Epoch* believed) const {
  return {.on_peer_loss = options.on_peer_loss,
          .believed = believed,
          .keeps_input =
              options.restore || options.on_peer_loss == OnPeerLoss::resume || !overwrites_input(),
          .has_parts = has_parts(),
          .root = has_root() ? std::optional(root) : std::nullopt};
}

Layout Request::layout(const Shape& shape) const {
  Layout layout{
      .type = type,
      .codec = shape.quantized ? options.quantize.codec : Codec::none,
      .input_count = input.count,
      .restore = options.on_peer_loss == OnPeerLoss::resume ? !resumes() : options.restore,
      .resumable = resumes(),
      .compare_extents = collective == all_to_all && uneven,
      .input_on_device = is_on_device(input),
      .output_on_device = is_on_device(as_borrow(output)),
      .residual_on_device = is_on_device(as_borrow(options.quantize.residual)),
      .sparsity = shape.sparsity};
  if (in_place()) {
    layout.output_shift = (bytes_of(output).data() - bytes_of(input).data()) /
                          static_cast<std::ptrdiff_t>(size_of(type));
  }
  return layout;
}

}  // namespace ferrule
