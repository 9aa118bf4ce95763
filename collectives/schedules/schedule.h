// A collective as data: what one rank sends, receives and reduces. No sockets, slices or buffers.
//
// The executor runs a step as soon as the data that it touches allows. The order of the list counts
// in two ways only: between steps that touch the same block, and in that the n-th send from A to B
// is B's n-th receive from A. Two blocks are either the same or disjoint, and a schedule reads an
// input block before it writes the output block that would be the same memory in place.
#pragma once

#include <ferrule/options.h>

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "collectives/schedules/hierarchy.h"
#include "simd/quantize.h"
#include "simd/sparsity.h"

namespace ferrule {

using simd::Form;

enum class Collective : std::uint8_t {
  all_reduce,
  barrier,
  broadcast,
  reduce,
  all_gather,
  reduce_scatter,
  gather,
  scatter,
  all_to_all,
  scan,
  exclusive_scan,
};

/// A range of a buffer, in elements.
struct Part {
  std::size_t offset;
  std::size_t count;
};

/// Elements of an all-reduce that an earlier attempt has finished.
struct FinishedPart {
  Part part;
  int holder;  ///< The rank that has them in its output, or -1 if all have.
};

/// All that a schedule depends on. Sizes are in elements.
struct Shape {
  Collective collective = Collective::all_reduce;
  int rank = 0;
  int peers = 1;
  int root = 0;
  /// The whole buffer, or one rank's part where the collective has parts.
  std::size_t count = 0;
  /// Uneven parts by rank, in place of `count`. For all-to-all, those of the input.
  std::span<const std::size_t> counts{};
  std::span<const std::size_t> receive_counts{};
  /// The ranks in the order of the ring.
  std::span<const int> ring{};
  /// Each input is multiplied by its rank's factor first.
  bool scaled = false;
  /// Blocks cross the network encoded, and partial results are kept in float32.
  bool quantized = false;
  /// Each encoding also updates the residual.
  bool error_feedback = false;
  /// Final values arrive in scratch in any case. So they are passed on from there, where they are
  /// in cache. The messages stay the same.
  bool forwards_from_scratch = false;
  /// In order. The schedule copies these, and reduces only the rest.
  std::span<const FinishedPart> finished{};
  /// Null stands for one LAN, with a host for each rank.
  const Hierarchy* hierarchy = nullptr;
  /// Where `quantized`, partial results are encoded only for a rank of another site.
  bool only_between_sites = false;
  /// The size of an element, and about that of an encoded one. Only the cost model reads them.
  std::size_t element_bytes = 4;
  std::size_t encoded_bytes = 1;
  /// Where `quantized`, the encoding is sparse, so no value may be encoded twice.
  simd::Sparsity sparsity{};

  /// Whether it is an all-reduce in which every rank's sparse block goes to all. Between sites
  /// only, each site's sum does, which is an exchange.
  [[nodiscard]] bool gathers() const { return sparsity && !only_between_sites; }
};

struct Block {
  enum class Area : std::uint8_t { none, input, output, residual, scratch };

  Area area = Area::none;
  std::size_t offset = 0;  ///< For scratch, which is written once, its number.
  std::size_t count = 0;
  std::uint32_t peers = 1;  ///< How many ranks' inputs are reduced into it.
  Form form = Form::native;
};

struct Step {
  /// `load` and `store` copy from and to a device. The executor adds them, and no algorithm does.
  enum class Kind : std::uint8_t { send, receive, reduce, copy, scale, load, store };

  Kind kind = Kind::copy;
  int rank = -1;  ///< The other end of a send or receive.
  Block target{};
  Block left{};  ///< The one operand of all but a receive and a reduce.
  Block right{};
  Block residual{};          ///< Read and written by a step that encodes.
  std::size_t position = 0;  ///< For a step that encodes, the offset of its values in the input.
  bool is_distant = false;   ///< A long link leads to `rank`.

  /// Whether it goes through the call's codec, or at least computes in float32.
  [[nodiscard]] bool transcodes() const {
    return target.form != Form::native || left.form != Form::native || right.form != Form::native;
  }
};

struct Schedule {
  std::vector<Step> steps;
  std::size_t scratch_blocks = 0;
  /// About how many blocks the busiest rank may have to hold at once. The same on every rank.
  std::size_t width = 1;
  Distance longest{};     ///< Between any two ranks.
  std::size_t count = 0;  ///< That of its shape.
};

/// Writes a schedule. Where `target` is left out, the step makes a scratch block.
class Builder {
 public:
  explicit Builder(const Shape& call_shape) : shape(call_shape) {}

  /// With `premul_sum`, this is a scaled copy of that part of the input.
  Block input(std::size_t offset, std::size_t count) {
    const Block block{Block::Area::input, offset, count};
    return shape.scaled ? add({Step::Kind::scale, -1, {}, block}, count, 1) : block;
  }
  static Block output(std::size_t offset, std::size_t count) {
    return {Block::Area::output, offset, count};
  }

  void send(const Block& block, int to) {
    schedule.steps.push_back(
        {.kind = Step::Kind::send, .rank = to, .left = block, .is_distant = is_distant(to)});
  }
  Block receive(int from, std::size_t count, std::uint32_t peers, const Block& target = {}) {
    return add({.kind = Step::Kind::receive,
                .rank = from,
                .target = target,
                .is_distant = is_distant(from)},
               count, peers);
  }
  /// Receives what that rank has reduced so far, which is encoded only if `encodes_for` says so.
  Block receive_partial(int from, std::size_t count, std::uint32_t peers) {
    if (!shape.quantized || encodes_for(from)) return receive(from, count, peers);
    Block target = like_output(count);
    if (peers > 1 || shape.scaled) target.form = Form::wide;
    return receive(from, count, peers, target);
  }
  Block reduce(const Block& left, const Block& right, const Block& target = {}) {
    return add({Step::Kind::reduce, -1, target, left, right}, left.count, left.peers + right.peers);
  }
  Block copy(const Block& block, const Block& target) {
    return add({Step::Kind::copy, -1, target, block}, block.count, block.peers);
  }

  /// Whether partial results are encoded between this rank and that one.
  [[nodiscard]] bool encodes_for(int rank) const {
    return shape.quantized &&
           !(shape.only_between_sites && shape.hierarchy->in_one_site(shape.rank, rank));
  }

  /// Not a block yet, but a wish for one: as a target it makes a scratch block in the form in which
  /// it will be sent. `offset` is that of its values in the input, and so in the residual.
  [[nodiscard]] Block for_sending(std::size_t offset) const {
    return {.offset = offset, .form = shape.quantized ? Form::wire : Form::native};
  }

  /// A target with the precision of the output, for values that are not final yet.
  Block like_output(std::size_t count) {
    return {Block::Area::scratch, schedule.scratch_blocks++, count};
  }

  /// The block in the form in which it is sent.
  Block sendable(const Block& block, std::size_t offset) {
    return shape.quantized && block.form != Form::wire ? copy(block, for_sending(offset)) : block;
  }

  /// The rank that many after this one; negative counts backward.
  [[nodiscard]] int ahead(int distance) const {
    return ((shape.rank + distance) % shape.peers + shape.peers) % shape.peers;
  }

  const Shape& shape;
  Schedule schedule;

 private:
  [[nodiscard]] bool is_distant(int rank) const {
    return shape.hierarchy != nullptr && shape.hierarchy->are_distant(shape.rank, rank);
  }

  /// Appends the step and returns its target, which holds `count` elements from `peers` inputs.
  Block add(Step step, std::size_t count, std::uint32_t peers) {
    if (step.target.area == Block::Area::none) give_scratch_target(step, count);
    step.target.peers = peers;
    return schedule.steps.emplace_back(step).target;
  }

  /// The step's target is either empty or a wish from `for_sending`.
  void give_scratch_target(Step& step, std::size_t count) {
    const bool encodes = step.target.form == Form::wire;
    if (encodes) step.position = step.target.offset;
    // Only the rank that encodes a value knows its rounding error, so that step updates the
    // residual.
    if (encodes && shape.error_feedback) {
      step.residual = {Block::Area::residual, step.target.offset, count, 1, Form::wide};
    }
    // In a quantised call, what crosses the network is encoded, and all other scratch is float32.
    const bool crosses_network = encodes || step.kind == Step::Kind::receive;
    const Form form = !shape.quantized ? Form::native : crosses_network ? Form::wire : Form::wide;
    step.target = {Block::Area::scratch, schedule.scratch_blocks++, count, 1, form};
  }
};

/// How a hierarchical algorithm runs.
struct Arrangement {
  Algorithm inner = Algorithm::ring;    ///< The form of its trees within a host and a site.
  Algorithm outer = Algorithm::direct;  ///< Their form between domains.
  /// How many gates of each domain speak for it. An all-reduce has a share for each.
  int lanes = 1;
  bool exchanges = false;  ///< See exchange.cpp.
};

/// The algorithms that `collective` has. Uneven all-to-all has only `direct`, and `hierarchical`
/// needs a hierarchy with levels.
std::span<const Algorithm> algorithms_for(const Shape& shape);

/// `preferred` if the collective has it, else the cheapest. The same on every rank.
Algorithm choose_algorithm(const Shape& shape, Algorithm preferred);

/// The cheapest one, likewise. The shape must have `hierarchical` among its algorithms.
Arrangement arrange(const Shape& shape);

/// `algorithm` is one of `algorithms_for(shape)`.
Schedule make_schedule(const Shape& shape, Algorithm algorithm);

}  // namespace ferrule
