#include "cuda/passage.h"

#include "engine/base/diagnostics.h"

namespace ferrule::cuda {

Result<std::shared_ptr<Passage>> Passage::open(PinnedArena& arena, Queue queue, std::size_t bytes) {
  if (const auto usable = check_not_captured(queue); !usable) return usable.error();
  std::shared_ptr<Passage> passage(new Passage(queue));
  const auto room = arena.take(queue, bytes);
  if (room) {
    passage->arena_ = &arena;
    passage->room_ = *room;
    return passage;
  }
  log_debug("a stream-ordered call blocks its thread: {}", room.error().message);
  auto memory = Memory::allocate(bytes);
  if (!memory) return memory.error();
  passage->pageable_ = std::move(*memory);
  passage->room_.memory = passage->pageable_.bytes();
  return passage;
}

Result<void> Passage::enqueue_copies(Direction direction) const {
  for (Copy rest : copies_) {
    while (rest.direction == direction && rest.bytes > 0) {
      const std::byte* host = direction == Direction::to_host ? rest.target : rest.source;
      Copy part = rest;
      if (is_pinned()) part.bytes = arena_->contiguous_bytes({host, rest.bytes});
      if (auto enqueued = enqueue_copy(queue_, part); !enqueued) return enqueued;
      rest = {direction, rest.target + part.bytes, rest.source + part.bytes,
              rest.bytes - part.bytes};
    }
  }
  return {};
}

Result<void> Passage::conclude(Flag flag) const {
  return is_pinned() ? enqueue_raise(queue_, flag) : synchronize(queue_);
}

Result<void> Passage::load(std::vector<Copy> copies) {
  copies_ = std::move(copies);
  Result<void> outcome;
  if (!room_.previous.is_raised()) outcome = enqueue_wait(queue_, room_.previous);
  if (outcome) outcome = enqueue_copies(Direction::to_host);
  if (outcome) outcome = conclude(room_.loaded);
  return outcome;
}

Result<void> Passage::store() {
  if (is_pinned()) outcome_ = enqueue_wait(queue_, room_.released);
  if (outcome_) outcome_ = enqueue_copies(Direction::to_device);
  if (outcome_) outcome_ = conclude(room_.finished);
  // After a failure nobody knows when the stream lets go of the room, so it is never used again.
  if (outcome_ && is_pinned()) arena_->pass_on(room_);
  stored_ = true;
  return outcome_;
}

bool Passage::has_ended() const { return stored_ && (!outcome_ || room_.finished.is_raised()); }

}  // namespace ferrule::cuda
