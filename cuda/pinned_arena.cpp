#include "cuda/pinned_arena.h"

#include <sys/mman.h>

#include <algorithm>
#include <cerrno>

#include "cuda/driver.h"
#include "engine/base/diagnostics.h"

namespace ferrule::cuda {
namespace {

constexpr std::size_t growth_bytes = 16 * mib;
constexpr std::size_t room_alignment = 256;
/// Calls that their streams have not passed. A driver's launch queue holds far fewer.
constexpr std::size_t max_rooms = 16384;

constexpr std::size_t aligned(std::size_t bytes, std::size_t unit) {
  return (bytes + unit - 1) / unit * unit;
}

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
  const std::lock_guard lock(mutex_);
  return grow(context, bytes);
}

Result<void> PinnedArena::grow(Context context, std::size_t bytes) {
  if (bytes > max_arena_bytes) {
    return invalid("{} bytes cannot be pinned, since the limit is {} GiB", bytes,
                   max_arena_bytes >> 30);
  }
  if (auto pinned = pin_words(context); !pinned) return pinned;
  if (bytes <= pinned_bytes_) return {};
  if (base_ == nullptr) base_ = map_aligned(max_arena_bytes, PROT_NONE);
  if (base_ == nullptr) return system_error("cannot reserve addresses for pinned memory", errno);
  const std::span more(base_ + pinned_bytes_, aligned(bytes, growth_bytes) - pinned_bytes_);
  if (::mprotect(more.data(), more.size(), PROT_READ | PROT_WRITE) != 0) {
    return system_error("cannot allocate memory to pin", errno);
  }
  pins_.reserve(pins_.size() + 1);
  auto pinned = pin(context, more);
  if (!pinned) {
    ::madvise(more.data(), more.size(), MADV_DONTNEED);
    return pinned.error();
  }
  pins_.push_back(std::move(*pinned));
  pinned_bytes_ += more.size();
  return {};
}

Result<void> PinnedArena::pin_words(Context context) {
  if (words_pin_) return {};
  static_assert(max_rooms * sizeof(Words) <= huge_page_bytes);
  free_words_.reserve(max_rooms);
  // Only from this size on does it have pages of its own.
  auto memory = Memory::allocate(huge_page_bytes);
  if (!memory) return memory.error();
  auto pinned = pin(context, memory->bytes());
  if (!pinned) return pinned.error();
  words_ = std::move(*memory);
  words_pin_ = std::move(*pinned);
  for (std::size_t index = 0; index < max_rooms; ++index) {
    free_words_.push_back(new (words_.data() + index * sizeof(Words)) Words());
  }
  return {};
}

void PinnedArena::forget_finished() {
  holds_.remove_if([&](const Hold& hold) {
    const bool is_over = hold.passed_on && hold.finished.is_raised();
    if (is_over) free_words_.push_back(hold.words);
    return is_over;
  });
}

Result<PinnedArena::Room> PinnedArena::take(Queue queue, std::size_t bytes) {
  const bool is_per_thread = reinterpret_cast<std::uintptr_t>(queue.stream) == per_thread_stream;
  const std::thread::id owner = is_per_thread ? std::this_thread::get_id() : std::thread::id();
  const std::lock_guard lock(mutex_);
  forget_finished();

  Flag previous;
  std::vector<std::pair<std::size_t, std::size_t>> busy;
  for (const Hold& hold : holds_) {
    if (hold.passed_on && hold.queue == queue && hold.owner == owner) {
      previous = hold.finished;
    } else {
      busy.emplace_back(hold.start, hold.end);
    }
  }
  std::sort(busy.begin(), busy.end());
  std::size_t start = 0;
  for (const auto& [from, to] : busy) {
    if (start + bytes <= from) break;
    start = std::max(start, aligned(to, room_alignment));
  }

  if (auto grown = grow(queue.context, start + bytes); !grown) return grown.error();
  if (free_words_.empty()) return invalid("{} stream-ordered calls are queued", max_rooms);
  Words& words = *free_words_.back();
  const std::uint32_t ticket = words.finished + 1;
  holds_.push_back({queue, owner, start, start + bytes, &words, {&words.finished, ticket}});
  free_words_.pop_back();
  return Room{{base_ + start, bytes},
              {&words.loaded, ticket},
              {&words.released, ticket},
              {&words.finished, ticket},
              previous};
}

void PinnedArena::pass_on(const Room& room) {
  const std::lock_guard lock(mutex_);
  const auto hold = std::find_if(holds_.rbegin(), holds_.rend(), [&](const Hold& each) {
    return each.finished.word == room.finished.word;
  });
  hold->passed_on = true;
  holds_.splice(holds_.end(), holds_, std::prev(hold.base()));
}

std::size_t PinnedArena::contiguous_bytes(std::span<const std::byte> memory) const {
  const std::lock_guard lock(mutex_);
  const auto next = std::find_if(pins_.begin(), pins_.end(),
                                 [&](const Pin& each) { return each.get() > memory.data(); });
  if (next == pins_.end()) return memory.size();
  return std::min<std::size_t>(memory.size(), next->get() - memory.data());
}

}  // namespace ferrule::cuda
