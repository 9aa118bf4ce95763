// How the two ends of a shared stream reach each other's payloads without a ring: through a mapping
// where they lie in a shared buffer, and by `process_vm_readv` otherwise. Both only read.
#pragma once

#include <sys/types.h>

#include <deque>

#include "engine/base/shared_memory.h"

namespace ferrule {

/// Where a lent payload lies in its sender.
struct Whereabouts {
  std::uint64_t address = 0;
  std::uint64_t file_id = 0;  ///< 0 unless the reader has been given that shared buffer.
  std::uint64_t offset = 0;
};

class PeerMemory {
 public:
  /// The Unix socket leads to the other end, and must outlive all calls.
  explicit PeerMemory(const Descriptor& socket);

  // As the sender.

  /// Empty if the other end has no way to read it, or if it is in no shared buffer and
  /// `needs_mapping` is set. It passes a shared buffer on when that is new.
  std::optional<Whereabouts> offer(std::span<const std::byte> payload, bool needs_mapping);
  /// The other end could not read it, so nothing of that kind is offered again.
  void on_refused(const Whereabouts& where);

  // As the reader.

  /// Reads what has come over the socket, and maps the buffers among it. False once the other end
  /// is gone.
  bool drain_socket();
  /// Empty unless it lies in a buffer that could be mapped.
  std::span<const std::byte> find(const Whereabouts& where, std::size_t bytes);
  /// Returns how many bytes it copied. If that is all of them, the same system call then sets
  /// `reading` to 0, so that a reader that is stopped right after it is not waited for.
  std::size_t copy(const Whereabouts& where, std::span<std::byte> place, std::uint64_t zero_address,
                   void* reading) const;

 private:
  const Descriptor& socket_;
  pid_t process_;  // 0 if it is not to be read.
  bool offers_addresses_ = true;
  bool offers_buffers_;
  // Both ends forget the oldest beyond the same number, so the sender knows what the reader has.
  std::deque<std::uint64_t> passed_;
  std::deque<SharedMapping> mappings_;
};

}  // namespace ferrule
