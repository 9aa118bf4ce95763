#include "cuda/pinned_arena.h"

#include <sys/mman.h>

#include <algorithm>
#include <cerrno>

#include "cuda/driver.h"
#include "engine/base/diagnostics.h"

namespace ferrule::cuda {
namespace {

constexpr std::size_t max_arena_bytes = std::size_t{64} << 30;
constexpr std::size_t max_pinned_arena_bytes = std::size_t{8} << 30;
constexpr std::size_t window_count = 8;
constexpr std::size_t window_bytes = 4 * mib;
constexpr std::size_t growth_bytes = 16 * mib;
constexpr std::size_t room_alignment = 256;
/// Calls that their streams have not passed. A driver's launch queue holds far fewer.
constexpr std::size_t max_rooms = 16384;

}  // namespace

std::shared_ptr<PinnedArena> PinnedArena::share() {
  struct Process {
    std::mutex mutex;
    std::size_t shares = 0;
    std::unique_ptr<PinnedArena> arena;
  };
  static auto* const process = new Process();
  const auto end_share = [](PinnedArena* arena) {
    std::unique_ptr<PinnedArena> unused;  // Freed after the lock, since unpinning can block.
    const std::lock_guard lock(process->mutex);
    if (--process->shares > 0) return;
    arena->forget_finished();
    if (arena->holds_.empty()) unused = std::move(process->arena);
  };
  std::unique_lock lock(process->mutex);
  if (!process->arena) process->arena = std::make_unique<PinnedArena>();
  ++process->shares;
  PinnedArena* const arena = process->arena.get();
  lock.unlock();
  return {arena, end_share};
}

PinnedArena::~PinnedArena() {
  pins_.clear();
  if (base_ != nullptr) unmap_aligned({base_, max_arena_bytes});
}

Result<void> PinnedArena::reserve(Context context, std::size_t bytes) {
  if (bytes > max_pinned_arena_bytes) {
    return invalid("{} bytes cannot be pinned, since the limit is {} GiB", bytes,
                   max_pinned_arena_bytes >> 30);
  }
  const std::lock_guard lock(mutex_);
  if (auto pinned = pin_fixtures(context); !pinned) return pinned;
  if (auto grown = grow(bytes); !grown) return grown;
  was_refused_ = false;
  return catch_up(context);
}

/// No call has a room before these, so no stream waits.
Result<void> PinnedArena::pin_fixtures(Context context) {
  if (fixtures_.pin) return {};
  static_assert(max_rooms * sizeof(Words) <= huge_page_bytes);
  free_words_.reserve(max_rooms);
  auto memory = Memory::allocate(window_count * window_bytes + huge_page_bytes);
  if (!memory) return memory.error();
  auto pinned = pin(context, memory->bytes());
  if (!pinned) return pinned.error();
  fixtures_.memory = std::move(*memory);
  fixtures_.pin = std::move(*pinned);
  all_pinned_bytes_ += fixtures_.memory.size();
  std::byte* const words = fixtures_.memory.data() + window_count * window_bytes;
  for (std::size_t index = 0; index < max_rooms; ++index) {
    free_words_.push_back(new (words + index * sizeof(Words)) Words());
  }
  return {};
}

Result<void> PinnedArena::grow(std::size_t bytes) {
  if (bytes <= mapped_bytes_) return {};
  if (bytes > max_arena_bytes) {
    return invalid("the calls in flight need more than {} GiB", max_arena_bytes >> 30);
  }
  if (base_ == nullptr) base_ = map_aligned(max_arena_bytes, PROT_NONE);
  bytes = round_up(bytes, growth_bytes);
  if (base_ == nullptr || ::mprotect(base_, bytes, PROT_READ | PROT_WRITE) != 0) {
    return system_error(fmt::format("cannot allocate {} bytes", bytes), errno);
  }
  mapped_bytes_ = bytes;
  return {};
}

bool PinnedArena::is_safe() const {
  return std::ranges::all_of(holds_, [](const Hold& hold) {
    return hold.stage == Hold::Stage::loading || hold.room.released.is_raised();
  });
}

Result<void> PinnedArena::pin_if_safe(Context context, PinnedBlock& block) {
  const std::lock_guard lock(mutex_);
  if (!is_safe()) return {};
  auto pinned = pin(context, block.memory.bytes());
  if (!pinned) return pinned.error();
  block.pin = std::move(*pinned);
  return {};
}

void PinnedArena::retire(PinnedBlock block) noexcept try {
  const std::lock_guard lock(mutex_);
  if (is_safe()) block.pin.reset();
  if (block.pin) retired_.push_back(std::move(block));
} catch (const std::bad_alloc&) {
  // The block is unpinned here after all.
}

/// Does the pinning and unpinning that is due, if it may.
Result<void> PinnedArena::catch_up(Context context) {
  const std::size_t wanted = std::min(mapped_bytes_, max_pinned_arena_bytes);
  const bool lacks_pins = wanted > pinned_bytes_ && !was_refused_;
  if ((!lacks_pins && retired_.empty()) || !is_safe()) return {};
  retired_.clear();
  if (!lacks_pins) return {};
  pins_.reserve(pins_.size() + 1);
  auto pinned = pin(context, {base_ + pinned_bytes_, base_ + wanted});
  was_refused_ = !pinned;
  if (!pinned) return pinned.error();
  pins_.push_back(std::move(*pinned));
  all_pinned_bytes_ += wanted - std::exchange(pinned_bytes_, wanted);
  return {};
}

void PinnedArena::forget_finished() {
  holds_.remove_if([&](const Hold& hold) {
    const bool is_over = hold.stage == Hold::Stage::passed_on && hold.room.finished.is_raised();
    if (is_over) free_words_.push_back(hold.words);
    return is_over;
  });
}

bool PinnedArena::Hold::is_on(Queue other) const {
  const bool is_per_thread = reinterpret_cast<std::uintptr_t>(queue.stream) == per_thread_stream;
  return queue == other && (!is_per_thread || caller == std::this_thread::get_id());
}

/// The lowest one that no call is using when the stream gets there.
std::size_t PinnedArena::find_place(Queue queue, std::size_t bytes) const {
  std::vector<std::pair<std::size_t, std::size_t>> busy;
  for (const Hold& hold : holds_) {
    if (hold.stage == Hold::Stage::passed_on && hold.is_on(queue)) continue;
    busy.emplace_back(hold.room.memory.data() - base_, hold.room.memory.size());
  }
  std::sort(busy.begin(), busy.end());
  std::size_t place = 0;
  for (const auto& [start, size] : busy) {
    if (place + bytes <= start) break;
    place = std::max(place, round_up(start + size, room_alignment));
  }
  return place;
}

/// A window is in use only during a copy, so the calls of one stream can share it. They cannot if
/// two threads enqueue them at the same time.
std::span<std::byte> PinnedArena::find_window(Queue queue) const {
  for (std::size_t index = 0; index < window_count; ++index) {
    const auto window = fixtures_.memory.bytes().subspan(index * window_bytes, window_bytes);
    const auto is_in_the_way = [&](const Hold& hold) {
      const bool is_in_turn =
          hold.stage == Hold::Stage::passed_on || hold.caller == std::this_thread::get_id();
      return hold.room.window.data() == window.data() && !(hold.is_on(queue) && is_in_turn);
    };
    if (std::ranges::none_of(holds_, is_in_the_way)) return window;
  }
  return {};
}

Result<PinnedArena::Room> PinnedArena::take(Queue queue, std::size_t bytes) {
  const std::lock_guard lock(mutex_);
  if (const auto pinned = pin_fixtures(queue.context); !pinned) return pinned.error();
  forget_finished();
  if (free_words_.empty()) return invalid("{} stream-ordered calls are queued", max_rooms);
  const std::size_t place = find_place(queue, bytes);
  if (const auto grown = grow(place + bytes); !grown) return grown.error();
  if (const auto pinned = catch_up(queue.context); !pinned) {
    log_debug("large stream-ordered calls make one more copy: {}", pinned.error().message);
  }

  Words& words = *free_words_.back();
  const std::uint32_t ticket = words.finished + 1;
  Room room{.memory = {base_ + place, bytes},
            .loaded = {&words.loaded, ticket},
            .released = {&words.released, ticket},
            .finished = {&words.finished, ticket}};
  if (place + bytes > pinned_bytes_) {
    room.window = find_window(queue);
    if (room.window.empty()) return invalid("{} streams lack pinned memory", window_count);
  }
  for (const Hold& hold : holds_) {
    if (hold.stage == Hold::Stage::passed_on && hold.is_on(queue))
      room.previous = hold.room.finished;
  }
  holds_.push_back({room, &words, queue, std::this_thread::get_id()});
  free_words_.pop_back();
  return room;
}

std::list<PinnedArena::Hold>::iterator PinnedArena::hold_of(const Room& room) {
  const auto found = std::find_if(holds_.rbegin(), holds_.rend(), [&](const Hold& hold) {
    return hold.room.finished.word == room.finished.word;
  });
  return std::prev(found.base());
}

void PinnedArena::begin_wait(const Room& room) {
  const std::lock_guard lock(mutex_);
  hold_of(room)->stage = Hold::Stage::waiting;
}

void PinnedArena::pass_on(const Room& room) {
  const std::lock_guard lock(mutex_);
  const auto hold = hold_of(room);
  hold->stage = Hold::Stage::passed_on;
  holds_.splice(holds_.end(), holds_, hold);
}

std::size_t PinnedArena::direct_bytes(std::span<const std::byte> memory) const {
  const std::lock_guard lock(mutex_);
  const auto next = std::find_if(pins_.begin(), pins_.end(),
                                 [&](const Pin& each) { return each.get() > memory.data(); });
  const std::byte* end = next != pins_.end() ? next->get() : base_ + pinned_bytes_;
  return std::clamp<std::ptrdiff_t>(end - memory.data(), 0, std::ssize(memory));
}

}  // namespace ferrule::cuda
