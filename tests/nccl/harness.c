#include "harness.h"

#include <dlfcn.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

enum { seconds_for_a_process = 200 };

char activity[200];
struct Shared* shared;

void fail(const char* file, int line, const char* what) {
  fprintf(stderr, "%s:%d: %s\n  during: %s\n  last error: %s\n", file, line, what, activity,
          ncclGetLastError(NULL));
  _exit(1);
}

void expect_code(const char* file, int line, const char* call, ncclResult_t code,
                 ncclResult_t got) {
  if (got == code) return;
  fprintf(stderr, "expected %d, and got %d: %s\n", code, got, ncclGetErrorString(got));
  fail(file, line, call);
}

void expect_cuda(const char* file, int line, const char* call, CUresult got) {
  if (got == CUDA_SUCCESS) return;
  fprintf(stderr, "CUDA error %d\n", got);
  fail(file, line, call);
}

bool last_error_says(const char* words) { return strstr(ncclGetLastError(NULL), words) != NULL; }

struct CudaMockControls* mock(void) {
  struct CudaMockControls* (*controls)(void);
  *(void**)&controls = dlsym(RTLD_DEFAULT, "cuda_mock_controls");
  return controls != NULL ? controls() : NULL;
}

void pause_briefly(void) { usleep(500); }

// This process never starts CUDA, since a child could not use it then.
void run_processes(int ranks, void (*body)(int rank, int ranks)) {
  shared = mmap(NULL, sizeof(*shared), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  CHECK(shared != MAP_FAILED);
  pid_t children[max_ranks];
  fflush(NULL);
  for (int rank = 0; rank < ranks; ++rank) {
    children[rank] = fork();
    CHECK(children[rank] >= 0);
    if (children[rank] > 0) continue;
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    alarm(seconds_for_a_process);
    body(rank, ranks);
    exit(0);
  }
  for (int left = ranks; left > 0; --left) {
    int status = 0;
    const pid_t child = wait(&status);
    int rank = 0;
    while (rank < ranks && children[rank] != child) ++rank;
    CHECK(rank < ranks);
    snprintf(activity, sizeof(activity), "rank %d of %d ended with status %#x", rank, ranks,
             status);
    CHECK(shared->victim == rank + 1 ? WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL
                                     : status == 0);
    shared->has_exited[rank] = 1;
  }
  activity[0] = 0;
  munmap(shared, sizeof(*shared));
}

void meet_others(int ranks) {
  const int goal = (atomic_fetch_add(&shared->arrivals, 1) / ranks + 1) * ranks;
  AWAIT(shared->arrivals >= goal);
}

ncclUniqueId shared_id(int rank) {
  if (rank == 0) {
    NCCL(ncclGetUniqueId(&shared->id));
    shared->has_id = 1;
  }
  AWAIT(shared->has_id);
  return shared->id;
}

int count_devices(void) {
  int count = 0;
  CUDA(cuInit(0));
  CUDA(cuDeviceGetCount(&count));
  CHECK(count > 0);
  return count;
}

struct Rank open_device(int rank, int ranks, int device) {
  struct Rank self = {.rank = rank, .ranks = ranks, .device = device % count_devices()};
  CUdevice handle;
  CUDA(cuDeviceGet(&handle, self.device));
  CUDA(cuDevicePrimaryCtxRetain(&self.context, handle));
  CUDA(cuCtxSetCurrent(self.context));
  CUDA(cuStreamCreate(&self.stream, CU_STREAM_NON_BLOCKING));
  return self;
}

struct Rank join(int rank, int ranks) {
  struct Rank self = open_device(rank, ranks, rank);
  NCCL(ncclCommInitRank(&self.comm, ranks, shared_id(rank), rank));
  return self;
}

struct Rank within(const struct Rank* self, ncclComm_t comm) {
  struct Rank derived = *self;
  derived.comm = comm;
  NCCL(ncclCommUserRank(comm, &derived.rank));
  NCCL(ncclCommCount(comm, &derived.ranks));
  NCCL(ncclCommCuDevice(comm, &derived.device));
  CHECK(derived.device == self->device);
  return derived;
}

ncclResult_t state_of(ncclComm_t comm) {
  ncclResult_t state = ncclInternalError;
  NCCL(ncclCommGetAsyncError(comm, &state));
  return state;
}

void* allocate(const struct Rank* self, size_t bytes) {
  void* memory = NULL;
  CUDA(cuCtxSetCurrent(self->context));
  NCCL(ncclMemAlloc(&memory, bytes));
  return memory;
}

void release(const struct Rank* self, void* memory) {
  CUDA(cuCtxSetCurrent(self->context));
  NCCL(ncclMemFree(memory));
}

void upload(const struct Rank* self, void* target, const void* source, size_t bytes) {
  CUDA(cuCtxSetCurrent(self->context));
  CUDA(cuMemcpyHtoDAsync((CUdeviceptr)target, source, bytes, self->stream));
  CUDA(cuStreamSynchronize(self->stream));
}

void download(const struct Rank* self, void* target, const void* source, size_t bytes) {
  CUDA(cuCtxSetCurrent(self->context));
  CUDA(cuMemcpyDtoHAsync(target, (CUdeviceptr)source, bytes, self->stream));
  CUDA(cuStreamSynchronize(self->stream));
}

int* device_int(const struct Rank* self, int value) {
  int* memory = allocate(self, sizeof(int));
  upload(self, memory, &value, sizeof(int));
  return memory;
}

int read_int(const struct Rank* self, const int* source) {
  int value = 0;
  download(self, &value, source, sizeof(int));
  return value;
}

int sum_of(const struct Rank* self, int value) {
  int* data = device_int(self, value);
  NCCL(ncclAllReduce(data, data, 1, ncclInt, ncclSum, self->comm, self->stream));
  const int sum = read_int(self, data);
  NCCL(state_of(self->comm));
  release(self, data);
  return sum;
}
