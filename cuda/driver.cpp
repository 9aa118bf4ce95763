#include "cuda/driver.h"

#include <dlfcn.h>

#include "engine/base/diagnostics.h"

namespace ferrule::cuda {
namespace {

Error failure(const Driver& loaded, Status status, std::string_view action) {
  const char* words = nullptr;
  loaded.describe_error(status, &words);
  return make_error(ErrorCode::system, "CUDA cannot {}: {}", action,
                    words != nullptr ? words : fmt::format("error {}", status));
}

Result<Driver> load() {
  void* library = ::dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) {
    return make_error(ErrorCode::system, "CUDA cannot be used without its driver: {}", ::dlerror());
  }
  Driver loaded;
  const char* missing = nullptr;
  const auto find = [&]<class Function>(Function& function, const char* symbol) {
    function = reinterpret_cast<Function>(::dlsym(library, symbol));
    if (function == nullptr) missing = symbol;
  };
#define FERRULE_CUDA_FIND(name, symbol, ...) find(loaded.name, #symbol);
  FERRULE_CUDA_FUNCTIONS(FERRULE_CUDA_FIND)
#undef FERRULE_CUDA_FIND
  if (missing != nullptr) {
    return make_error(ErrorCode::system,
                      "CUDA cannot be used with a driver older than CUDA 11.7: it lacks {}",
                      missing);
  }
  if (const Status status = loaded.init(0)) return failure(loaded, status, "start");
  return loaded;
}

}  // namespace

const Result<Driver>& driver() {
  // Never destroyed, since a user's static DeviceBuffer may be destroyed later.
  static const auto* const loaded = new Result<Driver>(load());
  return *loaded;
}

Result<void> check(Status status, std::string_view action) {
  if (status == 0) return {};
  return failure(*driver(), status, action);
}

}  // namespace ferrule::cuda
