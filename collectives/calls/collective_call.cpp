#include "collectives/calls/collective_call.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <cstring>

#include "collectives/calls/digest.h"
#include "collectives/schedules/algorithm_names.h"
#include "engine/base/diagnostics.h"

namespace ferrule {

static_assert(std::is_same_v<std::size_t, std::uint64_t>, "counts are digested as they are stored");

void CollectiveCall::choose_stand_in() {
  using enum Collective;
  static constexpr std::array<std::byte, max_early_bytes> zeros{};
  const Collective collective = request.collective;
  const bool on_device = is_on_device(as_borrow(request.output));
  const std::size_t input_bytes = bytes_of(request.input).size();
  const std::size_t output_bytes = bytes_of(request.output).size();
  // Only what all peers agree on may decide whether the call commits early.
  const bool is_plain = !request.is_encoded();
  const auto run_as = [&](Collective other, const Borrow& input, std::size_t output_count) {
    mirror.resize(output_count * size_of(input.type));
    stand_in_ = {.collective = other,
                 .input = input,
                 .output = {mirror.data(), output_count, input.type},
                 .op = collective == broadcast ? Op::bit_or : request.op,
                 .options = request.options,
                 .type = input.type,
                 .count = input.count};
  };
  if (collective == broadcast && output_bytes <= max_early_bytes) {
    const Borrow own{request.input.data, output_bytes, DataType::uint8, request.input.memory};
    run_as(all_reduce, view->rank == request.root ? own : Borrow{zeros.data(), output_bytes},
           output_bytes);
  } else if (collective == reduce_scatter && is_plain && input_bytes <= max_early_bytes) {
    run_as(all_reduce, request.input, request.input.count);
  } else if (collective == all_to_all && !request.uneven &&
             input_bytes * view->size() <= max_early_bytes) {
    run_as(all_gather, request.input, request.input.count * view->size());
  } else if (on_device && request.commits_early()) {
    mirror.resize(output_bytes);
    stand_in_ = request;
    stand_in_->output = {mirror.data(), request.output.count, request.type};
  }
  if (stand_in_ && on_device && !has_result_already()) mirrored = bytes_of(request.output).data();
}

/// The root of a broadcast in place only reads its buffer, which may be read-only memory.
bool CollectiveCall::has_result_already() const {
  return request.collective == Collective::broadcast && view->rank == request.root &&
         request.in_place();
}

/// Moves it to the front of the mirror, and from there to an output on the host.
void CollectiveCall::take_own_part() {
  const std::span<std::byte> output = bytes_of(request.output);
  if (output.empty() || has_result_already()) return;
  const auto rank = static_cast<std::size_t>(view->rank);
  const std::size_t element_bytes = size_of(request.type);
  if (request.collective == Collective::reduce_scatter) {
    const std::size_t start = request.start_of_part(view->rank) * element_bytes;
    std::memmove(mirror.data(), mirror.data() + start, output.size());
  } else if (request.collective == Collective::all_to_all) {
    const std::size_t part = request.count * element_bytes;
    for (std::size_t from = 0; from * part < output.size(); ++from) {
      std::memmove(&mirror[from * part], &mirror[from * output.size() + rank * part], part);
    }
  }
  mirror.resize(output.size());
  if (mirrored == nullptr) std::memcpy(output.data(), mirror.data(), output.size());
}

Terms CollectiveCall::prepare(const Epoch& epoch) {
  const Collective collective = request.collective;
  const int root = policy.root_in(epoch);
  const Request& run = work();
  shape = {.collective = run.collective,
           .peers = static_cast<int>(epoch.members.size()),
           .root = root,
           .count = run.count,
           .counts = run.counts,
           .receive_counts = run.receive_counts,
           .scaled = run.reduces() && run.op == Op::premul_sum,
           .hierarchy = hierarchy,
           .element_bytes = size_of(run.type)};
  const Quantization& quantize = request.options.quantize;
  const simd::Sparsity sparsity = request.sparsity();
  const bool has_sites = hierarchy != nullptr && hierarchy->sites.units > 1;
  shape.only_between_sites = request.is_encoded() && quantize.between_sites;
  // Where nothing would be sent encoded, there is no reason to round. But what `top_k` holds back
  // is part of a training method, which must not change when a peer is left alone.
  shape.quantized =
      request.is_encoded() && (quantize.between_sites ? has_sites : shape.peers > 1 || sparsity);
  if (shape.quantized) shape.sparsity = sparsity;
  shape.error_feedback = shape.quantized && quantize.residual.count > 0;
  shape.encoded_bytes = quantize.codec == Codec::bf16 ? 2 : 1;
  algorithm = choose_algorithm(shape, preferred_);
  digest = digest_of_values(collective, request.purpose, request.type, request.count, request.op,
                            root, request.uneven, policy.on_peer_loss, algorithm, quantize.codec,
                            shape.only_between_sites);
  if (sparsity) digest = digest_of_values(digest, sparsity.kept, sparsity.value_bits);
  if (request.uneven && collective != Collective::all_to_all) {
    digest = digest_of(request.counts, digest);
  }
  return Terms{digest, run.commits_early()};
}

void CollectiveCall::begin_attempt(const std::shared_ptr<const View>& members, const Plan& plan) {
  ++report.attempts;
  report.bytes_sent = plan.bytes_sent;
  report.bytes_received = plan.bytes_received;
  ran_in = members;
  report.ranges.clear();
  if (resumption) {
    rosters_.emplace(members->epoch->roster, members->members);
    resumption->begin_attempt(request.count, members->epoch);
    for (const Resumption::Origin& origin : resumption->origins()) {
      report.ranges.push_back({origin.offset, origin.count, rosters_.at(origin.epoch->roster)});
    }
  } else if (policy.on_peer_loss == OnPeerLoss::resume && request.count > 0) {
    report.ranges.push_back({0, request.count, members->members});
  }
}

std::string CollectiveCall::describe() const {
  std::string text = fmt::format("called {}", name());
  if (request.purpose == Purpose::user && request.collective != Collective::barrier) {
    const auto shown =
        std::span(request.counts).first(std::min<std::size_t>(request.counts.size(), 8));
    text += request.uneven ? fmt::format(" with [{}{}]", fmt::join(shown, ", "),
                                         shown.size() < request.counts.size() ? ", ..." : "")
                           : fmt::format(" with {}", request.count);
    text += fmt::format(" x {}", name_of(request.type));
    if (request.reduces()) text += fmt::format(", {}", name_of(request.op));
    if (request.has_root()) text += fmt::format(", root {}", shape.root);
    const Codec codec = request.options.quantize.codec;
    if (codec != Codec::none) text += fmt::format(", codec {}", name_of(codec));
    if (const simd::Sparsity sparsity = request.sparsity()) {
      text +=
          fmt::format(", top_k {} in {} bits", request.options.quantize.top_k, sparsity.value_bits);
    }
    if (shape.only_between_sites) text += " between sites";
  }
  if (request.purpose == Purpose::user && policy.retries()) {
    text += policy.on_peer_loss == OnPeerLoss::resume ? ", resume" : ", retry";
  }
  if (preferred_ != Algorithm::automatic) text += fmt::format(", algorithm {}", name_of(algorithm));
  return text;
}

void CollectiveCall::finish(Result<void> result, const EpochPtr& epoch) {
  learned = epoch;
  if (epoch) report.epoch = epoch->number;
  // Nobody can be admitted while any member is without its master.
  if (is_poll() && tally[1] == 0) report.waiting = tally[0];
  if (result && stand_in_) take_own_part();
  complete(std::move(result));
}

}  // namespace ferrule
