// A schedule made ready to run: what each step waits for, and how its blocks are cut into slices.
//
// Wave w is the whole schedule applied to slice w of every block. Waves are independent of one
// another, so several in flight overlap the network with the reductions.
#pragma once

#include <optional>
#include <tuple>
#include <vector>

#include "collectives/schedules/schedule.h"
#include "engine/base/slot_pool.h"

namespace ferrule {

struct Epoch;

/// How far apart the members are at most. All of them find the same.
enum class Reach : std::uint8_t { shared_memory, one_machine, network };

Reach reach_of(const Epoch& epoch);

/// Equal for blocks that are the same memory.
using Location = std::tuple<Block::Area, std::ptrdiff_t, std::size_t>;

/// How the caller's buffers lie. Sizes are in elements.
struct Layout {
  DataType type = DataType::uint8;
  Codec codec = Codec::none;
  std::size_t input_count = 0;
  /// The output's start minus the input's, if they overlap.
  std::optional<std::ptrdiff_t> output_shift;
  bool restore = true;
  /// The call may resume, so a slice of its output is written all at once, or not at all.
  bool resumable = false;
  /// Each pair of ranks compares its sizes first, since the call's digest does not cover them.
  bool compare_extents = false;
  bool input_on_device = false;
  bool output_on_device = false;
  bool residual_on_device = false;
  simd::Sparsity sparsity{};  ///< In place of a codec.

  [[nodiscard]] bool on_device(Block::Area area) const;
  [[nodiscard]] Location locate(const Block& block) const;
  /// Whether the step copies a block onto itself.
  [[nodiscard]] bool is_idle(const Step& step) const;
  /// Whether a failure must undo a write there.
  [[nodiscard]] bool must_restore(const Location& location) const;
};

/// How `max_in_flight_bytes` is shared out. Collectives can wait for a peer that first waits for a
/// message, so neither may use up the other's part.
struct Budget {
  static Budget of(std::size_t max_in_flight_bytes, std::uint32_t channels) {
    return {max_in_flight_bytes / 4 * 3 / channels, max_in_flight_bytes / 4};
  }

  std::size_t collective_bytes = SIZE_MAX;  ///< For each channel.
  std::size_t message_bytes = SIZE_MAX;     ///< Of those being received, all on the first channel.
};

struct Plan {
  struct Node {
    Step step;
    std::uint32_t waits = 0;
    std::vector<std::uint32_t> next;
    /// Input or residual that this step is the first to touch, and that it or a later one
    /// overwrites.
    Block saved;
    /// Its target is part of a large output, and no later step reads it.
    bool past_cache = false;
    // For a send or a receive:
    std::uint32_t partner = 0;
    std::uint32_t tag = 0;          ///< Its place among the messages in that direction.
    std::uint32_t eager_waves = 0;  ///< Its slices of the waves below this go without credit.

    /// Whether it is a send that the job's result need not wait for.
    [[nodiscard]] bool is_detached() const {
      return step.is_distant && step.left.area == Block::Area::scratch;
    }
  };

  struct Partner {
    int rank = 0;
    std::vector<std::uint32_t> receives;  ///< Nodes, by tag.
    std::uint32_t sends = 0;
    std::uint32_t credited_waves = 0;       ///< It needs our credit for the waves below this,
    std::uint32_t first_credited_wave = 0;  ///< from this one on.
    std::uint64_t bytes_sent = 0;
    std::uint64_t bytes_received = 0;
  };

  /// A wave stays within `budget_bytes`, down to slices of 16 KiB.
  Plan(const Schedule& unstaged, const Layout& layout, std::size_t slice_limit = max_slot_bytes,
       std::size_t budget_bytes = SIZE_MAX);

  /// Null if the plan has nothing to do with that rank.
  [[nodiscard]] const Partner* partner_of(int rank) const;

  /// Whether a slice of that wave may arrive before the wave has begun.
  [[nodiscard]] bool may_come_early(std::uint32_t wave) const {
    return wave == 0 || wave < eager_waves;
  }

  /// The elements of the block in that wave.
  [[nodiscard]] std::size_t slice_of(const Block& block, std::uint32_t wave) const {
    const std::size_t start = wave * slice_count;
    return start < block.count ? std::min(slice_count, block.count - start) : 0;
  }

  /// The size of that many elements of the block.
  [[nodiscard]] std::size_t bytes_of(const Block& block, std::size_t count) const {
    return sparsity && block.form == Form::wire
               ? sparsity.bytes_of(count)
               : simd::bytes_in_form(block.form, type, codec, count);
  }

  std::vector<Node> nodes;
  std::vector<Partner> partners;  ///< By rank.
  std::vector<std::uint32_t> scratch_readers;
  DataType type;
  Codec codec;
  simd::Sparsity sparsity;
  std::size_t slice_count;
  std::uint32_t waves = 1;
  std::uint32_t eager_waves = 0;  ///< Of every distant message.
  std::size_t wave_bytes = 0;     ///< What one wave may hold in slots.
  /// What must be in flight to fill the epoch's longest link, or 0 on a LAN.
  std::size_t long_link_bytes = 0;
  /// The same in the bytes of its waves, of which a sparse call sends only a small part.
  std::size_t depth_bytes = 0;
  std::size_t undo_bytes = 0;
  bool compare_extents;
  bool resumable;
  std::uint64_t bytes_sent = 0;
  std::uint64_t bytes_received = 0;

 private:
  void add_messages(std::size_t eager_bytes);
  void add_dependencies(const Layout& layout);
  [[nodiscard]] std::uint32_t waves_of(const Block& block) const;
};

}  // namespace ferrule
