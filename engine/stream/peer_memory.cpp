#include "engine/stream/peer_memory.h"

#include <sys/mman.h>
#include <sys/uio.h>

#include <algorithm>
#include <array>
#include <cerrno>

#include "engine/base/diagnostics.h"
#include "engine/net/socket.h"

namespace ferrule {
namespace {

constexpr std::size_t max_mappings = 256;
/// A sender that rings without end must not keep the reactor here.
constexpr int max_reads_per_drain = 64;

iovec remote_range(std::uint64_t address, std::size_t bytes) {
  return {std::bit_cast<void*>(address), bytes};
}

}  // namespace

// Another user gets neither: the file of a buffer would let it write there, and it could have a
// privileged reader read what it may not read itself.
PeerMemory::PeerMemory(const Descriptor& socket)
    : socket_(socket),
      process_(is_same_user(socket) ? process_behind(socket) : 0),
      offers_buffers_(is_same_user(socket)) {}

std::optional<Whereabouts> PeerMemory::offer(std::span<const std::byte> payload,
                                             bool needs_mapping) {
  const auto address = reinterpret_cast<std::uintptr_t>(payload.data());
  if (const auto place = offers_buffers_ ? find_shared(payload) : std::nullopt) {
    const Whereabouts mapped{address, place->file_id, place->offset};
    if (std::find(passed_.rbegin(), passed_.rend(), place->file_id) != passed_.rend())
      return mapped;
    if (send_with_descriptor(socket_, place->descriptor, std::array<std::byte, 1>{})) {
      if (passed_.size() == max_mappings) passed_.pop_front();
      passed_.push_back(place->file_id);
      return mapped;
    }
  }
  return offers_addresses_ && !needs_mapping ? std::optional(Whereabouts{address}) : std::nullopt;
}

void PeerMemory::on_refused(const Whereabouts& where) {
  if (std::exchange(offers_addresses_, false)) {
    log_debug("a peer of this host cannot read our memory, so slices go through the shared ring");
  }
  if (where.file_id != 0) offers_buffers_ = false;
}

bool PeerMemory::drain_socket() {
  for (int reads = 0; reads < max_reads_per_drain; ++reads) {
    std::array<std::byte, 64> rings;
    Descriptor file;
    const ssize_t result = receive_with_descriptor(socket_, file, rings);
    if (result <= 0) return result == -EAGAIN || result == -EINTR;
    if (!file) continue;
    if (mappings_.size() == max_mappings) mappings_.pop_front();
    auto mapping = SharedMapping::map(file, PROT_READ);
    if (mapping) ::madvise(mapping->bytes().data(), mapping->bytes().size(), MADV_DONTFORK);
    mappings_.push_back(mapping ? std::move(*mapping) : SharedMapping());
  }
  return true;
}

std::span<const std::byte> PeerMemory::find(const Whereabouts& where, std::size_t bytes) {
  if (where.file_id == 0) return {};
  const auto look = [&] {
    return std::find_if(mappings_.rbegin(), mappings_.rend(), [&](const SharedMapping& mapping) {
      return mapping.file_id() == where.file_id;
    });
  };
  if (look() == mappings_.rend()) drain_socket();
  const auto found = look();
  if (found == mappings_.rend()) return {};
  const std::span<const std::byte> whole = found->bytes();
  if (where.offset > whole.size() || bytes > whole.size() - where.offset) return {};
  return whole.subspan(where.offset, bytes);
}

std::size_t PeerMemory::copy(const Whereabouts& where, std::span<std::byte> place,
                             std::uint64_t zero_address, void* reading) const {
  // A process closes its sockets before another can get its id.
  if (process_ == 0 || has_hung_up(socket_)) return 0;
  const std::array local{iovec{place.data(), place.size()}, iovec{reading, sizeof(std::uint32_t)}};
  const std::array remote{remote_range(where.address, place.size()),
                          remote_range(zero_address, sizeof(std::uint32_t))};
  const ssize_t result =
      ::process_vm_readv(process_, local.data(), local.size(), remote.data(), remote.size(), 0);
  return std::clamp<ssize_t>(result, 0, std::ssize(place));
}

}  // namespace ferrule
