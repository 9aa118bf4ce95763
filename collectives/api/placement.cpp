#include "collectives/api/placement.h"

#include <sys/syscall.h>
#include <unistd.h>

#include <cerrno>
#include <utility>

#include "collectives/calls/request.h"
#include "cuda/runtime.h"
#include "engine/base/diagnostics.h"

namespace ferrule {
namespace {

/// Device memory has addresses that the host may not touch. Asking CUDA would start it in programs
/// that have no use for it, so ask the kernel: this call reads a mask before it refuses the
/// command.
bool host_can_read(const std::byte* address) {
  constexpr std::size_t mask_bytes = 8;
  const std::byte* mask = address - reinterpret_cast<std::uintptr_t>(address) % mask_bytes;
  return ::syscall(SYS_rt_sigprocmask, -1, mask, nullptr, mask_bytes) == 0 || errno != EFAULT;
}

}  // namespace

Result<void> Placement::add(const Borrow& borrow, std::string_view role) {
  const auto bytes = bytes_of(borrow);
  if (bytes.empty()) return {};
  if (borrow.memory == MemoryKind::host) {
    // In place, the input and the output are one question.
    if (std::exchange(last_host_, bytes.data()) == bytes.data() || host_can_read(bytes.data()))
      return {};
    return invalid("the {} is lent as host memory, and is device memory or none at all", role);
  }
  for (const std::byte* address : {&bytes.front(), &bytes.back()}) {
    const auto device = cuda::device_of(address);
    if (!device) return device.error();
    if (!*device)
      return invalid("the {} is lent as device memory, and is not all on a device", role);
    if (device_ && *device_ != **device) {
      return invalid("the {} is on device {}, and other memory of this call on device {}", role,
                     **device, *device_);
    }
    device_ = *device;
  }
  return {};
}

}  // namespace ferrule
