#include "engine/base/thread.h"

#include <dlfcn.h>
#include <pthread.h>
#include <sched.h>

#include <cerrno>
#include <csignal>
#include <cstdlib>
#include <cstring>
#include <optional>
#include <vector>

#include "engine/base/diagnostics.h"

namespace ferrule {
namespace {

template <class Function>
Function* find_function(const char* name) {
  return reinterpret_cast<Function*>(::dlsym(RTLD_DEFAULT, name));
}

/// All places of the process's OpenMP runtime if `cpus` is one of them, and otherwise `cpus`. The
/// runtime makes its places from the CPUs that the process began with, so they keep to a `taskset`.
cpu_set_t with_other_places(const cpu_set_t& cpus) {
  // Asking may start the runtime, so we ask only where it has been told to bind.
  if (std::getenv("OMP_PROC_BIND") == nullptr && std::getenv("OMP_PLACES") == nullptr) return cpus;
  const auto count_places = find_function<int()>("omp_get_num_places");
  const auto count_cpus = find_function<int(int)>("omp_get_place_num_procs");
  const auto list_cpus = find_function<void(int, int*)>("omp_get_place_proc_ids");
  if (count_places == nullptr || count_cpus == nullptr || list_cpus == nullptr) return cpus;
  cpu_set_t all{};
  bool is_place = false;
  for (int index = 0; index < count_places(); ++index) {
    std::vector<int> numbers(count_cpus(index));
    list_cpus(index, numbers.data());
    cpu_set_t place{};
    for (const int number : numbers) CPU_SET(number, &place);
    is_place = is_place || CPU_EQUAL(&place, &cpus);
    CPU_OR(&all, &all, &place);
  }
  return is_place ? all : cpus;
}

/// Empty if a new thread shall keep the CPUs of its caller.
std::optional<cpu_set_t> wider_cpus() {
  cpu_set_t own{};
  if (::sched_getaffinity(0, sizeof(own), &own) != 0) return std::nullopt;
  cpu_set_t cpus = with_other_places(own);
  // The kernel cuts this down to the cpuset.
  if (CPU_COUNT(&cpus) == 1) std::memset(&cpus, 0xff, sizeof(cpus));
  return CPU_EQUAL(&cpus, &own) ? std::nullopt : std::optional(cpus);
}

}  // namespace

Result<std::thread> start_thread(std::function<void()> task) {
  sigset_t all;
  sigset_t previous;
  ::sigfillset(&all);
  ::pthread_sigmask(SIG_SETMASK, &all, &previous);
  std::thread thread;
  int fault = 0;
  try {
    thread = std::thread([task = std::move(task), cpus = wider_cpus()] {
      if (cpus) ::sched_setaffinity(0, sizeof(*cpus), &*cpus);
      prepare_to_throw();
      task();
    });
  } catch (const std::system_error& error) {
    fault = error.code().value();
  } catch (const std::bad_alloc&) {
    fault = ENOMEM;
  }
  ::pthread_sigmask(SIG_SETMASK, &previous, nullptr);
  if (!thread.joinable()) return system_error("cannot start a thread", fault);
  return thread;
}

}  // namespace ferrule
