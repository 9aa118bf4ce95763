// State that belongs to the threads of one process.
#pragma once

#include <unistd.h>

#include <atomic>

namespace ferrule::nccl {

/// The process's one `T`. It is never destroyed, since threads still use it during `exit`. A forked
/// child has none of those threads, so it starts with a new one.
template <class T>
T& per_process() {
  struct Slot {
    pid_t owner;
    Slot* inherited;  // It stays reachable, or a leak checker would report it.
    T value{};
  };
  static std::atomic<Slot*> current = nullptr;
  const pid_t self = ::getpid();
  Slot* slot = current;
  if (slot != nullptr && slot->owner == self) return slot->value;
  auto* fresh = new Slot{self, slot};
  if (current.compare_exchange_strong(slot, fresh)) return fresh->value;
  delete fresh;
  return slot->value;
}

}  // namespace ferrule::nccl
