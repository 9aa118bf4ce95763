// ferrule_nccl_tests [--master ADDRESS] [CASE...]
//
// A program as NCCL's users write them. Without names it runs every case that the driver allows.
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "cases.h"
#include "harness.h"

static const struct Case {
  const char* name;
  void (*run)(void);
  bool needs_mock;
} cases[] = {
    {"processes", test_processes},
    {"one_thread", test_one_thread},
    {"one_device", test_one_device},
    {"queued", test_queued},
    {"messages", test_messages},
    {"many_sends", test_many_sends, true},
    {"no_pinning", test_no_pinning, true},
    {"capture", test_capture},
    {"arguments", test_arguments},
    {"configured", test_configured},
    {"split", test_split},
    {"shrink", test_shrink},
    {"nonblocking", test_nonblocking},
    {"leaving", test_leaving},
    {"resources", test_resources},
    {"killed", test_killed},
    {"abort", test_abort},
    {"mismatch", test_mismatch},
    {"stuck_driver", test_stuck_driver, true},
    {"fixed_address", test_fixed_address},
    {"secret", test_secret},
    {"settings", test_settings},
};
static const struct Case* const end_of_cases = cases + sizeof(cases) / sizeof(*cases);

/// Whatever the shell has set, no test may listen or dial beyond loopback.
static void keep_to_loopback(void) {
  const char* names[] = {"FERRULE_MASTER",      "FERRULE_NCCL_OPTIONS",  "FERRULE_SECRET",
                         "FERRULE_SECRET_FILE", "FERRULE_SOCKET_IFNAME", "NCCL_COMM_BLOCKING",
                         "NCCL_COMM_ID",        "NCCL_SOCKET_FAMILY"};
  for (size_t index = 0; index < sizeof(names) / sizeof(*names); ++index) unsetenv(names[index]);
  setenv("NCCL_SOCKET_IFNAME", "=lo", 1);
}

static void run(const struct Case* one) {
  printf("%-14s ", one->name);
  if (one->needs_mock && dlsym(RTLD_DEFAULT, "cuda_mock_controls") == NULL) {
    puts("skipped, since it needs the mock of the driver");
    return;
  }
  one->run();
  puts("passed");
}

int main(int count, char** arguments) {
  if (strstr(ncclGetErrorString(ncclInvalidUsage), "Ferrule") == NULL) {
    fputs("the loader has found another libnccl.so.2; name Ferrule's in LD_PRELOAD\n", stderr);
    return 2;
  }
  keep_to_loopback();
  int next = 1;
  if (count > 2 && strcmp(arguments[1], "--master") == 0) {
    setenv("FERRULE_MASTER", arguments[2], 1);
    next = 3;
  }
  if (next == count) {
    for (const struct Case* one = cases; one != end_of_cases; ++one) run(one);
  }
  for (; next < count; ++next) {
    const struct Case* one = cases;
    while (one != end_of_cases && strcmp(one->name, arguments[next]) != 0) ++one;
    if (one == end_of_cases) {
      fprintf(stderr, "there is no case \"%s\"\n", arguments[next]);
      return 2;
    }
    run(one);
  }
  return 0;
}
