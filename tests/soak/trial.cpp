// Inputs are a function of the peer's id, the call's seed and the index, so a peer can work out any
// result from the contributors alone. Floats are small whole numbers, whose sums are exact in any
// order. A quantised result is held to the documented bound, and the audit compares its bits.
#include "tests/soak/trial.h"

#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>
#include <bit>

#include "tests/soak/quantization.h"

namespace ferrule::soak {
namespace {

using enum CallKind;

constexpr std::uint32_t unwritten = 0xdeadbeef;
/// No float input is larger.
constexpr double max_magnitude = 1 << 17;

constexpr std::array<std::pair<DataType, Op>, 7> reductions{{{DataType::uint32, Op::sum},
                                                             {DataType::uint32, Op::max},
                                                             {DataType::uint32, Op::bit_xor},
                                                             {DataType::float32, Op::sum},
                                                             {DataType::float32, Op::premul_sum},
                                                             {DataType::uint32, Op::avg},
                                                             {DataType::float32, Op::avg}}};
/// A scan has no average.
constexpr std::size_t scan_reductions = 5;

/// Elements of a whole buffer: none, one, results that commit early, single slices, many waves.
std::size_t draw_count(Random& random) {
  constexpr std::size_t limits[] = {1, 2, 16, 512, 2048, 4096, 32'768, 131'072, 524'288, 1'572'864};
  return random.below(limits[random.below(std::size(limits))] + 1);
}

float as_float(std::uint32_t word) { return std::bit_cast<float>(word); }
std::uint32_t as_word(float value) { return std::bit_cast<std::uint32_t>(value); }

void accumulate(std::span<std::uint32_t> total, std::span<const std::uint32_t> words, DataType type,
                Op op, float scale) {
  const auto each = [&](auto combine) {
    std::transform(total.begin(), total.end(), words.begin(), total.begin(), combine);
  };
  if (type == DataType::float32) {
    each([scale](auto sum, auto word) { return as_word(as_float(sum) + scale * as_float(word)); });
  } else if (op == Op::max) {
    each([](auto most, auto word) { return std::max(most, word); });
  } else if (op == Op::bit_xor) {
    each([](auto bits, auto word) { return bits ^ word; });
  } else {
    each([](auto sum, auto word) { return sum + word; });
  }
}

/// FNV-1a, by words.
std::uint64_t digest_of(std::span<const std::uint32_t> words) {
  std::uint64_t digest = 0xcbf29ce484222325;
  for (const std::uint32_t word : words) digest = (digest ^ word) * 0x100000001b3;
  return digest;
}

}  // namespace

void fail(std::string_view what) {
  fmt::print(stderr, "ferrule-soak[{}]: {}\n", ::getpid(), what);
  ::_exit(EXIT_FAILURE);
}

Trial::Trial(Communicator& communicator, std::uint64_t seed, milliseconds patience, bool fragile)
    : communicator_(communicator),
      seed_(seed),
      members_(communicator.members()),
      rank_(communicator.rank()),
      size_(members_->size()) {
  Random random(seed);
  kind_ = random.one_in(4) ? all_reduce
                           : static_cast<CallKind>(random.below(static_cast<std::size_t>(split)));
  const bool scans = kind_ == scan || kind_ == exclusive_scan;
  std::tie(type_, op_) = reductions[random.below(scans ? scan_reductions : reductions.size())];
  root_ = random.below(size_);
  in_place_ = random.one_in(2) && kind_ != uneven_all_to_all && kind_ != send_receive;
  // Only the root has an input.
  if (kind_ == scatter && rank_ != root_) in_place_ = false;
  from_any_ = random.one_in(16) && kind_ == send_receive;
  options_.on_peer_loss = random.one_in(2) ? OnPeerLoss::retry : OnPeerLoss::fail;
  options_.restore = !random.one_in(8) || options_.on_peer_loss == OnPeerLoss::retry;
  if (kind_ == all_reduce && !random.one_in(3)) options_.on_peer_loss = OnPeerLoss::resume;
  options_.scale = scale_of(rank_);
  if (fragile || from_any_) options_.timeout = patience;
  choose_sizes(random);
  lay_out();
  choose_quantization(random);
  fill(input_, rank_, 0);
}

void Trial::choose_quantization(Random& random) {
  const bool can = kind_ == all_reduce || ((collects() || spreads()) && !has_root());
  if (!can || type_ != DataType::float32 || !random.one_in(2)) return;
  options_.quantize = draw_quantization(random, kind_ == all_reduce);
  if (!random.one_in(3)) return;
  residual_.assign(input_.size(), 0);
  options_.quantize.residual = borrow_mut(residual_);
}

void Trial::choose_sizes(Random& random) {
  count_ = kind_ == barrier ? 0 : draw_count(random);
  if (collects() || spreads() || exchanges()) count_ = (count_ + size_ - 1) / size_;
  if (kind_ == uneven_all_gather || kind_ == uneven_reduce_scatter || kind_ == uneven_all_to_all) {
    uneven_counts_.resize(exchanges() ? size_ * size_ : size_);
    for (std::size_t& count : uneven_counts_) {
      count = random.one_in(4) ? 0 : random.below(2 * count_ + 1);
    }
  }
}

/// The elements that one rank's input gives to another's output.
std::size_t Trial::part(std::size_t from, std::size_t to) const {
  if (uneven_counts_.empty()) return count_;
  return uneven_counts_[exchanges() ? from * size_ + to : collects() ? from : to];
}

/// Where they start in the input.
std::size_t Trial::parts_before(std::size_t from, std::size_t to) const {
  std::size_t offset = 0;
  for (std::size_t rank = 0; rank < to && !collects(); ++rank) offset += part(from, rank);
  return offset;
}

void Trial::lay_out() {
  const bool splits_input = spreads() || exchanges();
  const std::size_t input_count = splits_input ? parts_before(rank_, size_) : part(rank_, rank_);
  std::size_t output_count = part(rank_, rank_);
  std::size_t own_output_at = 0;
  for (std::size_t rank = 0; rank < size_ && (collects() || exchanges()); ++rank) {
    if (rank < rank_) own_output_at += part(rank, rank_);
    if (rank != rank_) output_count += part(rank, rank_);
  }
  // Each has an allocation of its exact size, so that AddressSanitizer sees a stray access.
  memory_.assign(in_place_ ? std::max(input_count, output_count) : input_count, unwritten);
  separate_output_.assign(in_place_ ? 0 : output_count, unwritten);
  input_ = Words(memory_).subspan(in_place_ && collects() ? own_output_at : 0, input_count);
  output_ = separate_output_;
  if (in_place_) {
    output_ = Words(memory_).subspan(spreads() ? parts_before(rank_, rank_) : 0, output_count);
  }
}

void Trial::fill(Words words, std::size_t rank, std::size_t offset) const {
  const std::uint64_t salt = Random(seed_, (*members_)[rank].id).next();
  const auto stride = static_cast<std::uint32_t>(salt >> 32) | 1;
  auto next = static_cast<std::uint32_t>(salt + offset * stride);
  const bool floats = type_ == DataType::float32;
  for (std::uint32_t& word : words) {
    word = floats ? as_word(static_cast<float>(static_cast<int>(next) >> 14)) : next;
    next += stride;
  }
}

double Trial::scale_of(std::size_t rank) const {
  return op_ == Op::premul_sum ? static_cast<double>(1 + (*members_)[rank].id % 3) : 1;
}

template <class Lent>
Lent Trial::lend(Words words) {
  const Lent borrow{words.data(), words.size(), type_};
  return twins_ ? twins_->lend(borrow) : borrow;
}

void Trial::start(bool may_use_device) {
  if (may_use_device && Random(seed_ + 1, (*members_)[rank_].id).one_in(2)) {
    twins_.emplace();
    twins_->add(memory_);
    twins_->add(separate_output_);
    twins_->add(residual_);
    options_.quantize.residual = twins_->lend(options_.quantize.residual);
    options_.stream = twins_->stream();
    options_.stream_ordered = true;
  }
  if (kind_ != send_receive) {
    pending_ = start_collective();
    return;
  }
  const auto to = static_cast<int>((rank_ + root_) % size_);
  const auto from = static_cast<int>((rank_ + size_ - root_) % size_);
  const auto tag = static_cast<std::uint32_t>(seed_);
  const StreamBatch side_by_side;
  sent_ = communicator_.send({lend<Borrow>(input_), to, tag}, options_);
  pending_ =
      communicator_.receive({lend<BorrowMut>(output_), from_any_ ? any_rank : from, tag}, options_);
}

Pending Trial::start_collective() {
  const auto input = lend<Borrow>(input_);
  const auto output = lend<BorrowMut>(output_);
  const auto root = static_cast<int>(root_);
  switch (kind_) {
    case all_reduce:
      return communicator_.all_reduce(input, output, op_, options_);
    case broadcast:
      return communicator_.broadcast(input, output, root, options_);
    case reduce:
      return communicator_.reduce(input, output, op_, root, options_);
    case all_gather:
      return communicator_.all_gather(input, output, options_);
    case uneven_all_gather:
      return communicator_.all_gather(input, output, uneven_counts_, options_);
    case reduce_scatter:
      return communicator_.reduce_scatter(input, output, op_, options_);
    case uneven_reduce_scatter:
      return communicator_.reduce_scatter(input, output, uneven_counts_, op_, options_);
    case gather:
      return communicator_.gather(input, output, root, options_);
    case scatter:
      return communicator_.scatter(input, output, root, options_);
    case all_to_all:
      return communicator_.all_to_all(input, output, options_);
    case uneven_all_to_all: {
      std::vector<std::size_t> received(size_);
      for (std::size_t rank = 0; rank < size_; ++rank) received[rank] = part(rank, rank_);
      const auto sent = std::span(uneven_counts_).subspan(rank_ * size_, size_);
      return communicator_.all_to_all(input, sent, output, received, options_);
    }
    case scan:
      return communicator_.scan(input, output, op_, options_);
    case exclusive_scan:
      return communicator_.exclusive_scan(input, output, op_, options_);
    default:
      return communicator_.barrier(options_);
  }
}

Outcome Trial::finish() {
  if (twins_) twins_->fetch();
  return kind_ == send_receive ? finish_transfer() : finish_collective();
}

Outcome Trial::finish_collective() {
  const Result<Report> report = std::move(*pending_).wait();
  if (!report) error_ = report.error();
  if (!in_place_ || (!report && options_.restore && !resumes()))
    expect("the input", input_, {rank_}, 0);
  if (!report) {
    const auto is_changed = [](float value) { return as_word(value) != 0; };
    if (!resumes() && std::any_of(residual_.begin(), residual_.end(), is_changed))
      refute("the residual changed");
    check_error();
    return {kind_, error_.code};
  }
  const Ranks contributors = ranks_of(*report->contributors);
  const bool may_shrink =
      options_.on_peer_loss != OnPeerLoss::fail && !collects() && !spreads() && !exchanges();
  if (contributors.size() < size_ && !may_shrink) refute("it ran among other peers");
  Outcome outcome{.kind = kind_, .attempts = report->attempts};
  if (resumes()) {
    outcome.ranges = check_ranges(*report);
  } else {
    check_output(contributors, report->attempts);
  }
  for (const std::size_t rank : contributors) outcome.contributors |= 1U << rank;
  if (quantizes() && !spreads() && !output_.empty()) outcome.digest = digest_of(output_);
  return outcome;
}

Outcome Trial::finish_transfer() {
  const std::size_t to = (rank_ + root_) % size_;
  const std::size_t from = (rank_ + size_ - root_) % size_;
  const Result<Report> sent = std::move(*sent_).wait();
  const Result<Report> received = std::move(*pending_).wait();
  expect("the input", input_, {rank_}, 0);
  if (received) {
    expect("the message", output_, {from}, 0);
    if (received->source != static_cast<int>(from)) refute("the source is wrong");
  }
  Outcome outcome{.kind = kind_, .attempts = received ? received->attempts : 0};
  const auto note = [&](const Result<Report>& report, std::size_t partner) {
    if (report || outcome.error == ErrorCode::outcome_unknown) return;
    error_ = report.error();
    check_error();
    outcome.error = error_.code;
    if (error_.code == ErrorCode::peer_lost) outcome.lost_partners |= 1U << partner;
  };
  note(sent, to);
  note(received, from);
  return outcome;
}

/// Whether a peer may be out is for the supervisor to say, which knows what it did to it.
void Trial::check_error() const {
  bool possible =
      error_.code == ErrorCode::outcome_unknown ||
      (error_.code == ErrorCode::timeout && options_.timeout) ||
      (error_.code == ErrorCode::interrupted && !options_.restore && in_place_ && !resumes());
  if (error_.code == ErrorCode::peer_lost && kind_ == send_receive) {
    possible = true;
  } else if (error_.code == ErrorCode::peer_lost) {
    const Ranks left = ranks_of(*communicator_.members());
    const bool root_lost = has_root() && std::count(left.begin(), left.end(), root_) == 0;
    possible = left.size() < size_ && (options_.on_peer_loss == OnPeerLoss::fail || root_lost ||
                                       collects() || spreads() || exchanges());
  }
  if (!possible) {
    refute(fmt::format("unexpected error {}: {}", static_cast<int>(error_.code), error_.message));
  }
}

std::uint64_t Trial::check_ranges(const Report& report) const {
  std::uint64_t digest = 1;
  std::size_t end = 0;
  for (const auto& [offset, count, contributors] : report.ranges) {
    const Ranks sources = ranks_of(*contributors);
    if (offset != end || count > count_ - end || sources.size() < report.peers()) break;
    end += count;
    expect("a range of the result", output_.subspan(offset, count), sources, offset, true,
           error_limit(sources));
    for (const std::size_t rank : sources) digest = Random(digest + end, rank).next();
  }
  if (end != count_) refute("the ranges do not cover the result");
  return digest;
}

void Trial::check_output(const Ranks& contributors, std::uint32_t attempts) const {
  if (has_root() && std::count(contributors.begin(), contributors.end(), root_) == 0) {
    refute("it committed without its root");
  }
  if ((kind_ == reduce || kind_ == gather) && rank_ != root_) {
    return expect("the input", input_, {rank_}, 0);
  }
  if (collects() || exchanges()) {
    Words rest = output_;
    for (const std::size_t rank : contributors) {
      expect("the result", rest.first(part(rank, rank_)), {rank}, parts_before(rank, rank_), false,
             error_limit({rank}));
      rest = rest.subspan(part(rank, rank_));
    }
    return;
  }
  Ranks sources = reduces() ? contributors : Ranks{root_};
  std::erase_if(sources, [&](std::size_t rank) {
    return (kind_ == scan && rank > rank_) || (kind_ == exclusive_scan && rank >= rank_);
  });
  if (!sources.empty()) {
    expect("the result", output_, sources, spreads() ? parts_before(rank_, rank_) : 0, reduces(),
           error_limit(sources));
  } else if (in_place_) {
    expect("the first rank's buffer", output_, {rank_}, 0);
  } else if (rank_ == 0 || attempts == 1) {
    // Otherwise an attempt under a higher rank may have written it, and only inputs are restored.
    const auto written = [](std::uint32_t word) { return word != unwritten; };
    if (std::any_of(output_.begin(), output_.end(), written)) refute("rank 0's output changed");
  }
}

/// How far a result may be from the exact one. Only a reduction's values are encoded repeatedly.
double Trial::error_limit(const Ranks& sources) const {
  if (!quantizes()) return 0;
  if (collects()) return error_bound(options_.quantize, max_magnitude, 1);
  double magnitude = 0;
  for (const std::size_t rank : sources) magnitude += scale_of(rank) * max_magnitude;
  if (op_ == Op::avg) magnitude /= static_cast<double>(sources.size());
  return error_bound(options_.quantize, magnitude, sources.size() - (spreads() ? 1 : 0));
}

/// Compares with the inputs of `sources` from `offset` on, in pieces that stay in cache.
void Trial::expect(std::string_view what, Words actual, const Ranks& sources, std::size_t offset,
                   bool reduced, double tolerance) const {
  std::array<std::uint32_t, 2048> total_memory;
  std::array<std::uint32_t, 2048> operand_memory;
  for (std::size_t at = 0; at < actual.size(); at += total_memory.size()) {
    const Words total =
        Words(total_memory).first(std::min(total_memory.size(), actual.size() - at));
    const Words operand = Words(operand_memory).first(total.size());
    std::fill(total.begin(), total.end(), 0);
    for (const std::size_t rank : sources) {
      fill(reduced ? operand : total, rank, offset + at);
      if (reduced) accumulate(total, operand, type_, op_, static_cast<float>(scale_of(rank)));
    }
    if (reduced && op_ == Op::avg) {
      const auto peers = static_cast<std::uint32_t>(sources.size());
      for (std::uint32_t& sum : total) {
        sum = is_floating(type_) ? as_word(as_float(sum) / static_cast<float>(peers)) : sum / peers;
      }
    }
    const Words found = actual.subspan(at, total.size());
    if (std::equal(total.begin(), total.end(), found.begin())) continue;
    const auto is_near = [tolerance](std::uint32_t exact, std::uint32_t word) {
      return exact == word ||
             (tolerance > 0 && std::abs(as_float(word) - as_float(exact)) <= tolerance);
    };
    const auto wrong = std::mismatch(total.begin(), total.end(), found.begin(), is_near);
    if (wrong.first == total.end()) continue;
    refute(fmt::format("{} has {:#010x} at index {}, and not {:#010x}{}{}", what, *wrong.second,
                       wrong.second - actual.begin(), *wrong.first,
                       error_.message.empty() ? "" : ", after ", error_.message));
  }
}

/// The ranks that they had when the call was made. They must be in that order, and include us.
Trial::Ranks Trial::ranks_of(const std::vector<Peer>& peers) const {
  Ranks ranks;
  for (std::size_t rank = 0; rank < size_ && ranks.size() < peers.size(); ++rank) {
    if ((*members_)[rank].id == peers[ranks.size()].id) ranks.push_back(rank);
  }
  if (ranks.size() < peers.size() || std::count(ranks.begin(), ranks.end(), rank_) == 0) {
    refute("the peers reported are not a part of the group that includes this one");
  }
  return ranks;
}

void Trial::refute(std::string_view what) const {
  fail(fmt::format("{}, rank {} of {}: {} of {} x {} ({}, codec {}, top_k {}, root {}, {}, {}): {}",
                   (*members_)[rank_].name, rank_, size_, name_of(kind_), count_, name_of(type_),
                   name_of(op_), name_of(options_.quantize.codec), options_.quantize.top_k, root_,
                   in_place_ ? "in place" : "out of place",
                   std::array{"fail", "retry", "resume"}[static_cast<int>(options_.on_peer_loss)],
                   what));
}

bool Trial::quantizes() const {
  return options_.quantize.codec != Codec::none || options_.quantize.top_k > 0;
}

bool Trial::collects() const {
  return kind_ == all_gather || kind_ == uneven_all_gather || kind_ == gather;
}

bool Trial::spreads() const {
  return kind_ == reduce_scatter || kind_ == uneven_reduce_scatter || kind_ == scatter;
}

bool Trial::exchanges() const { return kind_ == all_to_all || kind_ == uneven_all_to_all; }

bool Trial::has_root() const {
  return kind_ == broadcast || kind_ == reduce || kind_ == gather || kind_ == scatter;
}

bool Trial::reduces() const {
  return kind_ == all_reduce || kind_ == reduce || kind_ == reduce_scatter ||
         kind_ == uneven_reduce_scatter || kind_ == scan || kind_ == exclusive_scan;
}

}  // namespace ferrule::soak
