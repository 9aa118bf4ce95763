#include "collectives/api/placement.h"

#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <utility>

#include "collectives/calls/request.h"
#include "engine/base/diagnostics.h"

namespace ferrule {
namespace {

/// Whether the CPU may read that address. It may not read device memory, and would crash if it
/// tried.
///
/// Asking CUDA would start it in programs that have no use for it, so this asks the kernel, with a
/// call that is sure to change nothing. `rt_sigprocmask` first copies the signal mask from the
/// address, and fails with EFAULT if it cannot. Only then does it look at the command, and -1 is
/// none. Any other error counts as readable, so a sandbox that forbids the call refuses no buffer.
/// The C library's wrapper would read the mask itself, which is why this is a raw system call.
bool host_can_read(const std::byte* address) {
  constexpr int no_such_command = -1;
  constexpr std::size_t mask_bytes = 8;  // The kernel refuses any other size before it reads.
  // Aligned, the mask lies in the same page as the address, however short the buffer is.
  const std::byte* mask = address - reinterpret_cast<std::uintptr_t>(address) % mask_bytes;
  return ::syscall(SYS_rt_sigprocmask, no_such_command, mask, nullptr, mask_bytes) == 0 ||
         errno != EFAULT;
}

/// For a small call the kernel's answer would cost a tenth of its time, so each thread remembers
/// the last few pages that passed. A page that was unmapped since then passes too.
bool is_host_memory(std::span<const std::byte> bytes) {
  constexpr std::size_t small_bytes = 64 * kib;
  constexpr std::size_t page_bytes = 4 * kib;
  static thread_local std::array<std::uintptr_t, 8> passed{};
  static thread_local std::size_t oldest = 0;
  if (bytes.size() > small_bytes) return host_can_read(bytes.data());
  // Never 0, which marks an empty place.
  const std::uintptr_t page = reinterpret_cast<std::uintptr_t>(bytes.data()) / page_bytes + 1;
  if (std::find(passed.begin(), passed.end(), page) != passed.end()) return true;
  if (!host_can_read(bytes.data())) return false;
  passed[oldest++ % passed.size()] = page;
  return true;
}

}  // namespace

Result<void> Placement::add(const Borrow& borrow, std::string_view role) {
  const auto bytes = bytes_of(borrow);
  if (bytes.empty()) return {};
  if (borrow.memory == MemoryKind::host) {
    // In place, the input and the output are one question.
    if (std::exchange(last_host_, bytes.data()) == bytes.data() || is_host_memory(bytes)) return {};
    return invalid("the {} is lent as host memory, and is device memory or none at all", role);
  }
  for (const std::byte* address : {&bytes.front(), &bytes.back()}) {
    const auto device = cuda::device_of(address);
    if (!device) return device.error();
    if (!*device)
      return invalid("the {} is lent as device memory, and is not all on a device", role);
    if (device_ && device_->ordinal != (*device)->ordinal) {
      return invalid("the {} is on device {}, and other memory of this call on device {}", role,
                     (*device)->ordinal, device_->ordinal);
    }
    device_ = *device;
  }
  return {};
}

}  // namespace ferrule
