// What a reactor needs from the kernel: io_uring or epoll.
#pragma once

#include <ferrule/result.h>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "engine/base/clock.h"
#include "engine/base/counters.h"

namespace ferrule {

/// `events` are those of poll(2).
struct Readiness {
  std::uint64_t watch;
  unsigned events;
};

struct Transfer;

class TransferOwner {
 public:
  /// `result` is the bytes moved, or minus errno. If `pinned`, the kernel still reads them, and
  /// `on_unpinned` follows; that can be so after a failure too.
  virtual void on_transferred(const Transfer& transfer, int result, bool pinned) = 0;
  virtual void on_unpinned(const Transfer& transfer, bool kernel_copied) = 0;

 protected:
  ~TransferOwner() = default;
};

struct Transfer {
  enum class Kind : std::uint8_t { receive, send, send_zero_copy };

  TransferOwner* owner = nullptr;
  Kind kind = Kind::receive;
  int socket = -1;
  std::byte* data = nullptr;
  std::size_t size = 0;
  std::uint64_t cookie = 0;
};

/// Moves bytes in the background. Only the reactor's own thread may call it.
class Offload {
 public:
  /// Transfers within `memory` use it as a registered buffer, if the memlock limit allows.
  virtual void register_memory(std::span<std::byte> memory) = 0;
  [[nodiscard]] virtual bool supports_zero_copy() const = 0;
  virtual void submit(const Transfer& transfer) = 0;
  /// Ends the owner's transfers, with no more calls to it. The connection must have been reset.
  /// Afterwards the kernel writes none of its memory. But a zero-copy packet in a transmit queue
  /// outlives the reset, and keeps its pages until it leaves: such a transfer is an *orphan*.
  virtual void abandon(const TransferOwner* owner) = 0;
  [[nodiscard]] virtual bool has_orphans() const = 0;
  /// Whether an orphan may still read that memory.
  [[nodiscard]] virtual bool pins(std::span<const std::byte> memory) const = 0;
  /// Any holder of the reactor's lock may ask this.
  [[nodiscard]] virtual bool busy() const = 0;

 protected:
  ~Offload() = default;
};

/// All calls but `wait` are made under the reactor's lock, and all but `forget` on its thread.
class Backend {
 public:
  virtual ~Backend() = default;

  /// Sets what a watch waits for, level-triggered. `events` may be none.
  virtual void watch(std::uint64_t watch, int descriptor, unsigned events) = 0;
  /// Called before the descriptor is closed. It allocates nothing.
  virtual void forget(std::uint64_t watch) = 0;
  /// Hands the kernel what has changed since the last `wait`.
  virtual void prepare() = 0;
  virtual void wait(Duration timeout) = 0;
  /// Completes transfers, and appends the watches that `wait` found ready.
  virtual void collect(std::vector<Readiness>& ready) = 0;
  /// Null where streams move their bytes themselves.
  virtual Offload* offload() = 0;
};

Result<std::unique_ptr<Backend>> make_epoll_backend();
Result<std::unique_ptr<Backend>> make_uring_backend(Counters& counters);

}  // namespace ferrule
