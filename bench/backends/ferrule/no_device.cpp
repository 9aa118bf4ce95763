// Takes the place of device.cpp in a build without the CUDA toolkit.
#include <stdexcept>

#include "bench/backends/ferrule/device.h"

void ferrule::bench::run_cases_on_device(Communicator&, const Options&) {
  throw std::runtime_error("this benchmark was built without CUDA (FERRULE_CUDA)");
}
