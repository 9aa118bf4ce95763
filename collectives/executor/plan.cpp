#include "collectives/executor/plan.h"

#include <algorithm>
#include <bit>
#include <map>

#include "collectives/executor/detaching.h"
#include "collectives/executor/staging.h"
#include "collectives/protocol/call.h"
#include "engine/base/diagnostics.h"
#include "engine/base/memory.h"

namespace ferrule {
namespace {

using Area = Block::Area;

/// With many peers a wave has many blocks, so its slices shrink to keep it near this size.
constexpr std::size_t target_wave_bytes = 2 * mib;
constexpr std::size_t min_slice_bytes = 16 * kib;
static_assert(min_slice_bytes == simd::chunk_values * sizeof(float), "no slice may split a chunk");
/// What one call may send to a peer that has not made it yet.
constexpr std::size_t eager_bytes_per_call = 256 * kib;
/// The same over a long link, where a credit takes a crossing to come. It covers the first waves.
constexpr std::size_t distant_eager_bytes_per_call = 1 * mib;
/// The streams of a long link end a call up to a slice apart, so a slice is what the link carries
/// in this many microseconds. A large call has larger ones, since its end is a small part of it.
constexpr std::size_t distant_slice_us = 6000;
constexpr std::size_t distant_slices_per_call = 128;
/// A wave lasts for about this many round trips: a credit, two crossings and an acknowledgement,
/// with their waits in queues.
constexpr std::size_t round_trips_per_wave = 4;
/// A larger output does not stay in the core's own cache. Its old contents then need not be fetched
/// for a write, least of all from the cache of a peer that has just read them.
constexpr std::size_t cached_bytes = 2 * mib;

/// A core encodes this many bytes a microsecond with ease, and a deeper pipeline only takes memory.
constexpr std::size_t most_sparse_rate = 256;

/// The bytes of the call's values that cross the link in a microsecond.
std::size_t rate_of_values(const Distance& link, simd::Sparsity sparsity) {
  if (!sparsity) return link.rate();
  return std::max(link.rate(), std::min(link.rate() * sparsity.compression(), most_sparse_rate));
}

/// The same on every rank.
std::size_t slice_bytes_for(const Schedule& schedule, std::size_t element_bytes, std::size_t rate,
                            std::size_t budget_bytes) {
  std::size_t bytes = std::min(target_wave_bytes, budget_bytes) / schedule.width;
  if (schedule.longest.is_long()) {
    const std::size_t fine_enough =
        std::max(rate * distant_slice_us, schedule.count * element_bytes / distant_slices_per_call);
    bytes = std::min({bytes, distant_eager_bytes_per_call / schedule.width, fine_enough});
  }
  return std::max(std::bit_floor(bytes), min_slice_bytes);
}

const Block& payload_of(const Step& step) {
  return step.kind == Step::Kind::send ? step.left : step.target;
}

}  // namespace

Reach reach_of(const Epoch& epoch) {
  const Member& first = epoch.members.front();
  const auto all = [&](const auto& holds) {
    return std::all_of(epoch.members.begin(), epoch.members.end(), holds);
  };
  if (all([&](const Member& one) { return one.host == first.host && one.shared_memory; })) {
    return Reach::shared_memory;
  }
  return all([&](const Member& one) { return one.machine == first.machine; }) ? Reach::one_machine
                                                                              : Reach::network;
}

bool Layout::on_device(Area area) const {
  return (area == Area::input && input_on_device) || (area == Area::output && output_on_device) ||
         (area == Area::residual && residual_on_device);
}

Location Layout::locate(const Block& block) const {
  const auto offset = static_cast<std::ptrdiff_t>(block.offset);
  if (block.area == Area::output && output_shift) {
    return {Area::input, offset + *output_shift, block.count};
  }
  return {block.area, offset, block.count};
}

bool Layout::is_idle(const Step& step) const {
  return step.kind == Step::Kind::copy && locate(step.left) == locate(step.target);
}

bool Layout::must_restore(const Location& location) const {
  const auto& [area, offset, count] = location;
  if (count == 0 || area == Area::residual) return count > 0;
  return restore && area == Area::input && offset >= 0 &&
         static_cast<std::size_t>(offset) < input_count;
}

Plan::Plan(const Schedule& unstaged, const Layout& layout, std::size_t slice_limit,
           std::size_t budget_bytes)
    : type(layout.type),
      codec(layout.codec),
      sparsity(layout.sparsity),
      compare_extents(layout.compare_extents),
      resumable(layout.resumable) {
  const Schedule schedule =
      detach_distant_sends(stage_device_blocks(unstaged, layout), size_of(type));
  const Distance& longest = schedule.longest;
  long_link_bytes = round_trips_per_wave * longest.round_trip_us * longest.rate();
  const std::size_t rate = rate_of_values(longest, sparsity);
  depth_bytes = round_trips_per_wave * longest.round_trip_us * rate;
  scratch_readers.resize(schedule.scratch_blocks);
  const std::size_t element_bytes =
      codec != Codec::none || sparsity ? sizeof(float) : size_of(type);
  const std::size_t slice_bytes =
      std::min(slice_limit, slice_bytes_for(schedule, element_bytes, rate, budget_bytes));
  slice_count = slice_bytes / element_bytes;
  for (const Step& step : schedule.steps) {
    nodes.push_back({step});
    waves = std::max(waves, waves_of(payload_of(step)));
    wave_bytes =
        std::max(wave_bytes, slice_of(payload_of(step), 0) * element_bytes * schedule.width);
  }
  const auto share_of = [&](std::size_t bytes_per_call) {
    return std::min(bytes_per_call, budget_bytes / call_window) / schedule.width;
  };
  if (longest.is_long()) {
    eager_waves = static_cast<std::uint32_t>(share_of(distant_eager_bytes_per_call) / slice_bytes);
  }
  add_messages(share_of(eager_bytes_per_call));
  add_dependencies(layout);
}

std::uint32_t Plan::waves_of(const Block& block) const {
  return static_cast<std::uint32_t>((block.count + slice_count - 1) / slice_count);
}

const Plan::Partner* Plan::partner_of(int rank) const {
  const auto found = std::partition_point(partners.begin(), partners.end(),
                                          [&](const Partner& other) { return other.rank < rank; });
  return found != partners.end() && found->rank == rank ? &*found : nullptr;
}

void Plan::add_messages(std::size_t eager_bytes) {
  std::map<int, std::uint32_t> indices;
  for (const Node& node : nodes) {
    if (node.step.rank >= 0) indices.emplace(node.step.rank, 0);
  }
  for (auto& [rank, index] : indices) {
    index = static_cast<std::uint32_t>(partners.size());
    partners.push_back({rank});
  }
  for (std::uint32_t index = 0; index < nodes.size(); ++index) {
    Node& node = nodes[index];
    if (node.step.rank < 0) continue;
    const Block& payload = payload_of(node.step);
    const std::size_t bytes = bytes_of(payload, payload.count);
    node.partner = indices[node.step.rank];
    // A schedule's width counts many sparse blocks as one, so each weighs as its values do.
    const std::size_t weight =
        sparsity ? std::max(payload.count, simd::chunk_values) * sizeof(float) : bytes;
    const bool is_small = weight <= eager_bytes && payload.count <= slice_count;
    node.eager_waves = std::max(node.step.is_distant ? eager_waves : 0, is_small ? 1U : 0U);
    Partner& partner = partners[node.partner];
    if (node.step.kind == Step::Kind::send) {
      node.tag = partner.sends++;
      partner.bytes_sent += bytes;
      bytes_sent += bytes;
      continue;
    }
    node.tag = static_cast<std::uint32_t>(partner.receives.size());
    partner.receives.push_back(index);
    partner.bytes_received += bytes;
    bytes_received += bytes;
    if (waves_of(payload) > node.eager_waves) {
      partner.first_credited_wave = node.eager_waves;
      partner.credited_waves = std::max(partner.credited_waves, waves_of(payload));
    }
  }
}

/// A step waits for the last writer of what it touches, and a writer also for the readers since.
void Plan::add_dependencies(const Layout& layout) {
  struct History {
    std::uint32_t first;
    Block first_block;
    std::optional<std::uint32_t> writer{};
    std::vector<std::uint32_t> readers{};
  };
  std::map<Location, History> histories;
  for (std::uint32_t index = 0; index < nodes.size(); ++index) {
    const auto wait_for = [&](std::uint32_t earlier) {
      std::vector<std::uint32_t>& next = nodes[earlier].next;
      if (earlier == index || (!next.empty() && next.back() == index)) return;
      next.push_back(index);
      ++nodes[index].waits;
    };
    const auto touch = [&](const Block& block) -> History& {
      History& history =
          histories.try_emplace(layout.locate(block), History{index, block}).first->second;
      if (history.writer) wait_for(*history.writer);
      return history;
    };
    const Step& step = nodes[index].step;
    // No other step touches that part of a residual on the host, so the step saves it itself.
    if (step.residual.area == Area::residual)
      undo_bytes += bytes_of(step.residual, step.residual.count);
    if (step.residual.area == Area::scratch) touch(step.residual).writer = index;
    for (const Block& block : {step.left, step.right}) {
      if (block.area != Area::none) touch(block).readers.push_back(index);
      if (block.area == Area::scratch) ++scratch_readers[block.offset];
    }
    if (step.target.area == Area::none) continue;
    History& history = touch(step.target);
    for (const std::uint32_t reader : std::exchange(history.readers, {})) wait_for(reader);
    history.writer = index;
  }

  for (const auto& [location, history] : histories) {
    Node& first = nodes[history.first];
    if (!history.writer) continue;
    if (layout.must_restore(location)) {
      FERRULE_ASSERT(first.saved.area == Area::none);
      first.saved = history.first_block;
      undo_bytes += bytes_of(first.saved, first.saved.count);
    } else {
      Node& writer = nodes[*history.writer];
      writer.past_cache = history.first_block.area != Area::scratch && history.readers.empty() &&
                          waves * wave_bytes > cached_bytes;
    }
  }
}

}  // namespace ferrule
