// Allocations and pins.
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>

#include "tests/cuda/mock/state.h"

namespace mock {
namespace {

using Kind = Region::Kind;

constexpr std::size_t largest_allocation = std::size_t{64} << 30;

std::uintptr_t number_of(const void* address) { return reinterpret_cast<std::uintptr_t>(address); }

std::byte* map_pages(std::size_t size, int protection) {
  void* pages =
      ::mmap(nullptr, size, protection, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (pages == MAP_FAILED) std::abort();
  return static_cast<std::byte*>(pages);
}

bool is_mapped(void* start, std::size_t size) {
  const std::size_t offset = number_of(start) % ::getpagesize();
  return ::msync(static_cast<std::byte*>(start) - offset, offset + size, MS_ASYNC) == 0;
}

void add_region(const Region& region) {
  const auto shared = std::make_shared<Region>(region);
  if (region.kind != Kind::device) state().by_host_address[number_of(region.bytes)] = shared;
  if (region.device_address != 0) state().by_device_address[region.device_address] = shared;
  ++controls().live_handles;
  if (!region.is_pin()) return;
  controls().pinned_bytes += static_cast<long>(region.size);
  controls().last_pin_address = static_cast<long>(number_of(region.bytes));
  count_creation(controls().pins);
}

CUresult check_growth(Call& call, std::size_t size, bool pins) {
  if (const CUresult error = call.error()) return error;
  if (const CUresult error = refuse_if_unsafe()) return error;
  if (size == 0) return CUDA_ERROR_INVALID_VALUE;
  if (size > largest_allocation || (pins && controls().refuse_pinning != 0)) {
    return CUDA_ERROR_OUT_OF_MEMORY;
  }
  if (pins) call.block_others_until_idle();
  return CUDA_SUCCESS;
}

CUresult allocate(Kind kind, std::size_t size, CUdeviceptr* address) {
  Call call;
  if (const CUresult error = check_growth(call, size, kind == Kind::host_allocated)) return error;
  std::byte* bytes = map_pages(size, PROT_READ | PROT_WRITE);
  *address = number_of(kind == Kind::device ? map_pages(size, PROT_NONE) : bytes);
  add_region({kind, size, bytes, *address, current_context(), controls().hide_contexts != 0});
  return CUDA_SUCCESS;
}

CUresult release(Regions State::*index, std::uintptr_t start, std::initializer_list<Kind> kinds,
                 CUresult if_unknown) {
  Call call;
  if (const CUresult error = call.refusal()) return error;
  if (const CUresult error = refuse_if_unsafe()) return error;
  call.block_others_until_idle();
  const auto found = (state().*index).find(start);
  if (found == (state().*index).end() || std::ranges::count(kinds, found->second->kind) == 0) {
    return if_unknown;
  }
  const std::shared_ptr<Region> region = found->second;
  state().by_host_address.erase(number_of(region->bytes));
  state().by_device_address.erase(region->device_address);
  call.wait([&] { return region.use_count() == 1; });

  if (region->device_address != 0 && region->device_address != number_of(region->bytes)) {
    ::munmap(pointer_to(region->device_address), region->size);
  }
  if (region->kind != Kind::registered) ::munmap(region->bytes, region->size);
  if (region->is_pin()) controls().pinned_bytes -= static_cast<long>(region->size);
  --controls().live_handles;
  return call.error();
}

/// A pointer that the driver does not know gets the attributes of no memory, and no error.
CUresult describe(const Region* region, CUpointer_attribute attribute, void* value) {
  const bool known = region != nullptr;
  switch (attribute) {
    case CU_POINTER_ATTRIBUTE_CONTEXT:
      *static_cast<CUcontext*>(value) = known && !region->hides_context ? region->context : nullptr;
      return CUDA_SUCCESS;
    case CU_POINTER_ATTRIBUTE_MEMORY_TYPE:
      *static_cast<unsigned*>(value) = 0;
      if (known) {
        *static_cast<unsigned*>(value) =
            region->is_pin() ? CU_MEMORYTYPE_HOST : CU_MEMORYTYPE_DEVICE;
      }
      return CUDA_SUCCESS;
    case CU_POINTER_ATTRIBUTE_IS_MANAGED:
      *static_cast<unsigned*>(value) = known && region->kind == Kind::managed ? 1 : 0;
      return CUDA_SUCCESS;
    case CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL:
      *static_cast<int*>(value) = known ? region->context->device : CU_DEVICE_INVALID;
      return CUDA_SUCCESS;
    default:
      return CUDA_ERROR_NOT_SUPPORTED;
  }
}

}  // namespace

std::shared_ptr<Region> overlapping(const Regions& regions, std::uintptr_t start,
                                    std::size_t size) {
  const auto behind = regions.upper_bound(start);
  if (behind != regions.begin()) {
    const auto& [address, region] = *std::prev(behind);
    if (start - address < region->size) return region;
  }
  return behind != regions.end() && behind->first - start < size ? behind->second : nullptr;
}

}  // namespace mock

using namespace mock;

CUresult cuMemAlloc(CUdeviceptr* address, std::size_t size) {
  return allocate(Kind::device, size, address);
}

CUresult cuMemAllocManaged(CUdeviceptr* address, std::size_t size, unsigned flags) {
  if (flags != CU_MEM_ATTACH_GLOBAL && flags != CU_MEM_ATTACH_HOST) return CUDA_ERROR_INVALID_VALUE;
  return allocate(Kind::managed, size, address);
}

CUresult cuMemFree(CUdeviceptr address) {
  return release(&State::by_device_address, address, {Kind::device, Kind::managed},
                 address == 0 ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE);
}

CUresult cuMemHostAlloc(void** start, std::size_t size, unsigned /*flags*/) {
  CUdeviceptr address = 0;
  const CUresult outcome = allocate(Kind::host_allocated, size, &address);
  *start = pointer_to(address);
  return outcome;
}

CUresult cuMemFreeHost(void* start) {
  return release(&State::by_host_address, number_of(start), {Kind::host_allocated},
                 CUDA_ERROR_INVALID_VALUE);
}

CUresult cuMemHostRegister(void* start, std::size_t size, unsigned flags) {
  Call call;
  if (const CUresult error = check_growth(call, size, true)) return error;
  if (overlapping(state().by_host_address, number_of(start), size) != nullptr) {
    return CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED;
  }
  if (!is_mapped(start, size) || overlapping(state().by_device_address, number_of(start), size)) {
    return CUDA_ERROR_INVALID_VALUE;
  }
  // Pinned pages are resident.
  ::madvise(start, size, MADV_POPULATE_WRITE);
  // Some devices reach such memory at an address of their own, so the mock always does.
  const bool mapped = (flags & CU_MEMHOSTREGISTER_DEVICEMAP) != 0;
  const CUdeviceptr address = mapped ? number_of(map_pages(size, PROT_NONE)) : 0;
  add_region({Kind::registered, size, static_cast<std::byte*>(start), address, current_context()});
  return CUDA_SUCCESS;
}

CUresult cuMemHostUnregister(void* start) {
  return release(&State::by_host_address, number_of(start), {Kind::registered},
                 CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED);
}

CUresult cuMemHostGetDevicePointer(CUdeviceptr* address, void* host, unsigned flags) {
  const Call call;
  if (const CUresult error = call.error()) return error;
  const auto region = overlapping(state().by_host_address, number_of(host), 1);
  if (flags != 0 || region == nullptr || !region->is_pin() || region->device_address == 0) {
    return CUDA_ERROR_INVALID_VALUE;
  }
  *address = region->device_address + (number_of(host) - number_of(region->bytes));
  return CUDA_SUCCESS;
}

CUresult cuPointerGetAttributes(unsigned count, CUpointer_attribute* attributes, void** values,
                                CUdeviceptr address) {
  const Call call(Call::driver);
  if (const CUresult error = call.refusal()) return error;
  auto region = overlapping(state().by_device_address, address, 1);
  if (region == nullptr) region = overlapping(state().by_host_address, address, 1);
  for (unsigned index = 0; index < count; ++index) {
    if (const CUresult error = describe(region.get(), attributes[index], values[index]))
      return error;
  }
  return CUDA_SUCCESS;
}
