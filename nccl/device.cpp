#include "nccl/device.h"

#include "cuda/driver.h"
#include "nccl/failure.h"

namespace ferrule::nccl {
namespace {

/// The answer for the default stream, while a stream that it would wait for is being captured.
constexpr cuda::Status implicit_capture = 906;

const cuda::Driver& driver() {
  const auto& loaded = cuda::driver();
  if (!loaded) throw Failure(ncclUnhandledCudaError, "{}", loaded.error().message);
  return *loaded;
}

void check_cuda(cuda::Status status, std::string_view action) {
  const auto outcome = cuda::check(status, action);
  if (!outcome) throw Failure(ncclUnhandledCudaError, "{}", outcome.error().message);
}

class ContextScope {
 public:
  explicit ContextScope(CUctx_st* context) {
    check_cuda(driver().push_context(context), "enter the device's context");
  }
  ContextScope(const ContextScope&) = delete;
  ContextScope& operator=(const ContextScope&) = delete;
  ~ContextScope() {
    CUctx_st* left = nullptr;
    cuda::driver()->pop_context(&left);
  }
};

/// All of it stays zero for memory that the driver does not know.
struct Residence {
  CUctx_st* context = nullptr;
  int memory_type = 0;
  int is_managed = 0;
  int ordinal = 0;

  explicit Residence(const void* address) {
    int questions[] = {cuda::context_attribute, cuda::memory_type_attribute,
                       cuda::managed_attribute, cuda::ordinal_attribute};
    void* answers[] = {&context, &memory_type, &is_managed, &ordinal};
    check_cuda(driver().get_pointer_attributes(std::size(questions), questions, answers,
                                               reinterpret_cast<cuda::DeviceAddress>(address)),
               "tell where a buffer lies");
  }

  [[nodiscard]] bool is_on_a_device() const {
    return is_managed != 0 || memory_type == cuda::device_memory_type;
  }
};

}  // namespace

Device Device::current() {
  CUctx_st* context = nullptr;
  check_cuda(driver().get_current_context(&context), "tell the current context");
  if (context == nullptr) return numbered(0);
  int ordinal = 0;
  check_cuda(driver().get_current_device(&ordinal), "tell the current device");
  return {ordinal, context};
}

Device Device::numbered(int ordinal) {
  int count = 0;
  check_cuda(driver().count_devices(&count), "count the devices");
  require(ordinal >= 0 && ordinal < count, "there is no device {}, only {} in all", ordinal, count);
  int device = 0;
  CUctx_st* context = nullptr;
  check_cuda(driver().get_device(&device, ordinal), "find the device");
  check_cuda(driver().retain_primary_context(&context, device), "open the device");
  return {ordinal, context};
}

void Device::check_holds(const void* data, std::size_t bytes, const char* role) const {
  const char* first = &required(static_cast<const char*>(data), role);
  for (const char* address : {first, first + bytes - 1}) {
    const Residence residence(address);
    require(residence.is_on_a_device(), "the {} is not all device or managed memory", role);
    require(residence.is_managed != 0 || residence.ordinal == ordinal_,
            "the {} is on device {}, and the communicator on device {}", role, residence.ordinal,
            ordinal_);
  }
}

void Device::check_not_captured(cudaStream_t stream) const {
  // A default stream belongs to whichever context is current.
  const ContextScope scope(context_);
  int capture = cuda::not_capturing;
  const cuda::Status status = driver().get_capture_status(stream, &capture);
  if (status == implicit_capture || capture != cuda::not_capturing) {
    throw Failure(ncclInvalidUsage,
                  "the stream is being captured into a CUDA graph, which Ferrule does not support; "
                  "make this call outside the capture");
  }
  check_cuda(status, "use the stream");
}

void* Device::allocate(std::size_t bytes) const {
  const ContextScope scope(context_);
  cuda::DeviceAddress address = 0;
  check_cuda(driver().allocate(&address, bytes), "allocate memory");
  return reinterpret_cast<void*>(address);  // NOLINT(performance-no-int-to-ptr): it is an address.
}

void Device::deallocate(void* memory) {
  const Residence residence(memory);
  require(residence.context != nullptr && residence.is_on_a_device(),
          "the memory does not come from ncclMemAlloc");
  const ContextScope scope(residence.context);
  check_cuda(driver().deallocate(reinterpret_cast<cuda::DeviceAddress>(memory)), "free memory");
}

}  // namespace ferrule::nccl
