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

Result<std::size_t> Passage::enqueue_part(Copy copy) const {
  const bool to_host = copy.direction == Direction::to_host;
  const std::size_t direct =
      holds_stream() ? arena_->direct_bytes({to_host ? copy.target : copy.source, copy.bytes})
                     : copy.bytes;
  copy.bytes = direct > 0 ? direct : std::min(copy.bytes, room_.window.size());
  std::byte* const window = room_.window.data();
  Result<void> outcome;
  if (direct > 0) {
    outcome = enqueue_copy(queue_, copy);
  } else if (to_host) {
    outcome = enqueue_copy(queue_, {copy.direction, window, copy.source, copy.bytes});
    if (outcome) outcome = enqueue_host_copy(queue_, copy.target, {window, copy.bytes});
  } else {
    outcome = enqueue_host_copy(queue_, window, {copy.source, copy.bytes});
    if (outcome) outcome = enqueue_copy(queue_, {copy.direction, copy.target, window, copy.bytes});
  }
  if (!outcome) return outcome.error();
  return copy.bytes;
}

Result<void> Passage::enqueue_copies(Direction direction) const {
  for (Copy rest : copies_) {
    while (rest.direction == direction && rest.bytes > 0) {
      const auto bytes = enqueue_part(rest);
      if (!bytes) return bytes.error();
      rest = {direction, rest.target + *bytes, rest.source + *bytes, rest.bytes - *bytes};
    }
  }
  return {};
}

Result<void> Passage::conclude(Flag flag) const {
  return holds_stream() ? enqueue_raise(queue_, flag) : synchronize(queue_);
}

Result<void> Passage::load(std::vector<Copy> copies) {
  copies_ = std::move(copies);
  Result<void> outcome;
  if (!room_.previous.is_raised()) outcome = enqueue_wait(queue_, room_.previous);
  if (outcome) outcome = enqueue_copies(Direction::to_host);
  if (outcome) outcome = conclude(room_.loaded);
  if (!outcome) {
    room_.released.raise();
    std::ignore = leave_room();
  }
  return outcome;
}

Result<void> Passage::store() {
  if (holds_stream()) {
    arena_->begin_wait(room_);
    outcome_ = enqueue_wait(queue_, room_.released);
  }
  if (outcome_) {
    outcome_ = enqueue_copies(Direction::to_device);
    if (auto left = leave_room(); outcome_) outcome_ = std::move(left);
  }
  stored_ = true;
  return outcome_;
}

/// If this fails, nobody knows when the stream lets go of the room, so it is never used again.
Result<void> Passage::leave_room() {
  auto concluded = conclude(room_.finished);
  if (concluded && holds_stream()) arena_->pass_on(room_);
  return concluded;
}

bool Passage::has_ended() const { return stored_ && (!outcome_ || room_.finished.is_raised()); }

}  // namespace ferrule::cuda
