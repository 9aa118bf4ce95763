#include "bench/backends/ferrule/device_backend.h"

#include <dlfcn.h>
#include <fmt/format.h>

#include <algorithm>

namespace ferrule::bench {
namespace {

void check_cuda(cuda::Status status, std::string_view action) {
  cuda::check(status, action).value();
}

cuda::DeviceAddress address_of(const std::byte* data) {
  return reinterpret_cast<cuda::DeviceAddress>(data);
}

/// A range of the benchmark's memory, and its twin on the device. The range is pinned, as a user
/// who copies everything would have it.
class Twin {
 public:
  Twin(std::byte* host, std::size_t bytes, const Device& device)
      : driver_(device.driver),
        host_(host),
        buffer_(DeviceBuffer<std::uint8_t>::allocate(bytes, device.ordinal).value()) {
    if (bytes > 0) check_cuda(driver_.pin(host, bytes, 0), "pin the benchmark's buffers");
  }
  Twin(const Twin&) = delete;
  Twin& operator=(const Twin&) = delete;
  ~Twin() {
    if (buffer_.size() > 0) driver_.unpin(host_);
  }

  std::byte* on_device(const std::byte* host) {
    return reinterpret_cast<std::byte*>(buffer_.device_data()) + (host - host_);
  }

 private:
  const cuda::Driver& driver_;
  std::byte* host_;
  DeviceBuffer<std::uint8_t> buffer_;
};

}  // namespace

Device::Device(int rank) : driver(cuda::driver().value()) {
  check_cuda(driver.count_devices(&count), "count the devices");
  ordinal = rank % count;
  int handle = 0;
  CUctx_st* context = nullptr;
  check_cuda(driver.get_device(&handle, ordinal), "find the device");
  check_cuda(driver.retain_primary_context(&context, handle), "use the device");
  check_cuda(driver.push_context(context), "use the device");
  check_cuda(driver.create_stream(&stream, cuda::non_blocking_stream), "create a stream");
}

Device::~Device() {
  driver.destroy_stream(stream);
  CUctx_st* context = nullptr;
  driver.pop_context(&context);
}

void Device::synchronize() const {
  check_cuda(driver.synchronize_stream(stream), "finish the work on a stream");
}

void Device::upload(std::byte* target, const std::byte* source, std::size_t bytes) const {
  if (bytes == 0) return;
  check_cuda(driver.copy_to_device(address_of(target), source, bytes, stream),
             "copy to the device");
  synchronize();
}

void Device::download(std::byte* target, const std::byte* source, std::size_t bytes) const {
  if (bytes == 0) return;
  check_cuda(driver.copy_to_host(target, address_of(source), bytes, stream),
             "copy from the device");
  synchronize();
}

void Device::print() const {
  // The library has no use for this function, so its table lacks it.
  const auto get_name = reinterpret_cast<cuda::Status (*)(char*, int, int)>(
      ::dlsym(::dlopen("libcuda.so.1", RTLD_NOW), "cuDeviceGetName"));
  int handle = 0;
  char name[256] = {};
  check_cuda(driver.get_device(&handle, ordinal), "find the device");
  check_cuda(get_name(name, sizeof name, handle), "name the device");
  fmt::print("# Devices              : {} x {}\n", count, static_cast<const char*>(name));
  std::fflush(stdout);
}

Operation DeviceBackend::prepare(const Call& call) {
  const auto output =
      call.in_place
          ? std::make_shared<Twin>(std::min(call.input, call.output), call.bytes(), device_)
          : std::make_shared<Twin>(call.output, call.output_bytes(), device_);
  const auto input =
      call.in_place ? output : std::make_shared<Twin>(call.input, call.input_bytes(), device_);
  Call on_device = call;
  on_device.input = input->on_device(call.input);
  on_device.output = output->on_device(call.output);
  const auto put = [=, this] {
    device_.upload(output->on_device(call.output), call.output, call.output_bytes());
    device_.upload(input->on_device(call.input), call.input, call.input_bytes());
  };
  const auto fetch = [=, this] {
    device_.download(call.input, on_device.input, call.input_bytes());
    device_.download(call.output, on_device.output, call.output_bytes());
  };
  return {[=, this] { way_(on_device, call); }, call.output, put, fetch};
}

}  // namespace ferrule::bench
