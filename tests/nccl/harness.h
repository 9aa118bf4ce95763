// What the cases share. They use only nccl.h and the driver's API, so they run on a GPU as well.
#pragma once

#include <cuda.h>
#include <nccl.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>

#include "tests/cuda/mock/controls.h"

enum { max_ranks = 4 };

#define CHECK(condition) ((condition) ? (void)0 : fail(__FILE__, __LINE__, "not true: " #condition))
#define EXPECT(code, call) expect_code(__FILE__, __LINE__, #call, code, call)
#define NCCL(call) expect_code(__FILE__, __LINE__, #call, ncclSuccess, call)
#define CUDA(call) expect_cuda(__FILE__, __LINE__, #call, call)
/// The call fails with that code, and its message has those words.
#define REFUSED(code, words, call) \
  (expect_code(__FILE__, __LINE__, #call, code, call), CHECK(last_error_says(words)))
/// The case's alarm ends a wait that is never over.
#define AWAIT(condition) \
  while (!(condition)) pause_briefly()

_Noreturn void fail(const char* file, int line, const char* what);
void expect_code(const char* file, int line, const char* call, ncclResult_t code, ncclResult_t got);
void expect_cuda(const char* file, int line, const char* call, CUresult got);
bool last_error_says(const char* words);
void pause_briefly(void);
/// It is null on a real driver.
struct CudaMockControls* mock(void);

/// What this process is doing, for the message of a failure.
extern char activity[200];

/// Memory that the processes of a case share. It starts as zeros.
struct Shared {
  ncclUniqueId id;
  atomic_int has_id;
  atomic_int arrivals;
  atomic_int has_exited[max_ranks];
  atomic_int victim;  ///< One more than the rank that is to be killed.
  atomic_int flag;
};
extern struct Shared* shared;

/// Runs the body in that many processes, which must all exit with 0, except for a victim.
void run_processes(int ranks, void (*body)(int rank, int ranks));
/// Waits until all of them have called it as often.
void meet_others(int ranks);
/// Rank 0 makes it.
ncclUniqueId shared_id(int rank);

struct Rank {
  int rank;
  int ranks;
  int device;
  CUcontext context;
  CUstream stream;
  ncclComm_t comm;
};

int count_devices(void);
/// Makes the device current, with a new stream and no communicator yet.
struct Rank open_device(int rank, int ranks, int device);
/// The usual beginning of a rank in a process of its own.
struct Rank join(int rank, int ranks);
/// The same rank in a communicator that was derived from its own.
struct Rank within(const struct Rank* self, ncclComm_t comm);
ncclResult_t state_of(ncclComm_t comm);

// These make the rank's device current.

void* allocate(const struct Rank* self, size_t bytes);
void release(const struct Rank* self, void* memory);
void upload(const struct Rank* self, void* target, const void* source, size_t bytes);
/// Behind the work on the rank's stream.
void download(const struct Rank* self, void* target, const void* source, size_t bytes);
int* device_int(const struct Rank* self, int value);
int read_int(const struct Rank* self, const int* source);

/// An all-reduce, which must succeed.
int sum_of(const struct Rank* self, int value);
