// The environment variables.
#include <dlfcn.h>
#include <netinet/in.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include "cases.h"
#include "harness.h"

/// Each rank makes the id by itself, and rank 0, which has the master, comes last.
static void meet_at_a_fixed_address(int rank, int ranks) {
  struct Rank copies[2];
  for (int turn = 0; turn < 2; ++turn) {
    ncclUniqueId id;
    NCCL(ncclGetUniqueId(&id));
    copies[turn] = open_device(rank, ranks, rank);
    if (rank == 0) AWAIT(shared->flag > 0);
    ++shared->flag;
    NCCL(ncclCommInitRank(&copies[turn].comm, ranks, id, rank));
  }
  for (int turn = 0; turn < 2; ++turn) {
    CHECK(sum_of(&copies[turn], rank + turn) == 3 + 3 * turn);
    NCCL(ncclCommDestroy(copies[turn].comm));
  }
}

void test_fixed_address(void) {
  // A socket that is bound and does not listen keeps the port from anyone but the master.
  struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
  socklen_t length = sizeof(address);
  const int holder = socket(AF_INET, SOCK_STREAM, 0);
  const int yes = 1;
  CHECK(setsockopt(holder, SOL_SOCKET, SO_REUSEADDR, &yes, sizeof(yes)) == 0);
  CHECK(bind(holder, (struct sockaddr*)&address, length) == 0);
  CHECK(getsockname(holder, (struct sockaddr*)&address, &length) == 0);
  char text[32];
  snprintf(text, sizeof(text), " 127.0.0.1:%d ", ntohs(address.sin_port));
  setenv("NCCL_COMM_ID", text, 1);
  run_processes(3, meet_at_a_fixed_address);
  unsetenv("NCCL_COMM_ID");
  close(holder);
}

/// Joins, and says whether the log of that has those words.
static bool joins_with_log(struct Rank* self, const char* words) {
  char text[4096] = "";
  FILE* log = tmpfile();
  const int saved = dup(STDERR_FILENO);
  CHECK(log != NULL && dup2(fileno(log), STDERR_FILENO) >= 0);
  const ncclResult_t joined = ncclCommInitRank(&self->comm, self->ranks, shared->id, self->rank);
  dup2(saved, STDERR_FILENO);
  NCCL(joined);
  CHECK(pread(fileno(log), text, sizeof(text) - 1, 0) > 0);
  fclose(log);
  return strstr(text, words) != NULL;
}

static void set_debug(const char* level) {
  setenv("NCCL_DEBUG", level, 1);
  // Some releases of nccl.h make this call an empty macro.
  void (*reset)(void);
  *(void**)&reset = dlsym(RTLD_DEFAULT, "ncclResetDebugInit");
  reset();
}

static void check_encryption(int rank, int ranks, const char* words) {
  struct Rank self = open_device(rank, ranks, rank);
  shared_id(rank);
  set_debug(" Info ");
  CHECK(joins_with_log(&self, words));
  set_debug("");
  CHECK(sum_of(&self, 21) == 42);
  NCCL(ncclCommDestroy(self.comm));
}

static void join_with_the_ids_secret(int rank, int ranks) {
  if (rank == 1) {
    // The secret follows a mark of 8 bytes and the 32 of the group's name.
    ncclUniqueId forged = shared_id(rank);
    forged.internal[40] ^= 1;
    struct Rank stranger = open_device(rank, ranks, rank);
    setenv("FERRULE_NCCL_OPTIONS", "join_timeout=0.3", 1);
    REFUSED(ncclRemoteError, "secret", ncclCommInitRank(&stranger.comm, 1, forged, 0));
    unsetenv("FERRULE_NCCL_OPTIONS");
  }
  check_encryption(rank, ranks, "with data in the clear");
}

static void join_with_the_users_secret(int rank, int ranks) {
  const char* secret = "a secret that only this test uses";
  setenv("FERRULE_TRANSPORT", "tcp", 1);
  if (rank == 1) {
    ncclComm_t comm;
    const ncclUniqueId id = shared_id(rank);
    CHECK(memmem(&id, sizeof(id), secret, 8) == NULL);
    REFUSED(ncclInvalidUsage, "FERRULE_SECRET is set where", ncclCommInitRank(&comm, 2, id, 1));
  }
  setenv("FERRULE_SECRET", secret, 1);
  check_encryption(rank, ranks, ", encrypted");
}

/// An older nccl.h has neither this call nor its struct. abi_test.py checks them in a newer one.
static void join_with_the_programs_key(int rank, int ranks) {
  struct {
    size_t size;
    unsigned magic, version;
    int mode;
    const char* key;
  } config = {sizeof(config), 0xcafebeef, 23203, 1, "too short"};
  ncclResult_t (*set_encryption)(const void*);
  *(void**)&set_encryption = dlsym(RTLD_DEFAULT, "ncclSetEncryption");
  REFUSED(ncclInvalidArgument, "32 bytes", set_encryption(&config));
  config.key = "a key of more than 32 bytes that only this test uses";
  NCCL(set_encryption(&config));
  check_encryption(rank, ranks, ", encrypted");
}

static void join_with_options(int rank, int ranks) {
  setenv("FERRULE_TRANSPORT", "tcp", 1);
  setenv("FERRULE_NCCL_OPTIONS",
         " Encrypt = ON, site=a, backup=127.0.0.2,streams=2,reactors=2,checksums=1,"
         "peer_timeout=20.5,call_timeout=600,",
         1);
  check_encryption(rank, ranks, ", encrypted");
}

void test_secret(void) {
  run_processes(2, join_with_the_ids_secret);
  run_processes(2, join_with_the_users_secret);
  run_processes(2, join_with_the_programs_key);
  run_processes(2, join_with_options);
}

static void refuse_setting(const char* name, const char* value, ncclResult_t code,
                           const char* words) {
  ncclUniqueId id;
  snprintf(activity, sizeof(activity), "%s=%s", name, value);
  setenv(name, value, 1);
  REFUSED(code, words, ncclGetUniqueId(&id));
  unsetenv(name);
}

static void accept_loopback(const char* name, const char* value) {
  ncclUniqueId id;
  snprintf(activity, sizeof(activity), "%s=%s", name, value);
  setenv(name, value, 1);
  NCCL(ncclGetUniqueId(&id));
  CHECK(memmem(&id, sizeof(id), "127.0.0.1:", 10) != NULL);
}

static void read_settings(int rank, int ranks) {
  const char* options = "FERRULE_NCCL_OPTIONS";
  refuse_setting(options, "stripes=2", ncclInvalidUsage, "\"stripes\" is none of");
  refuse_setting(options, "streams", ncclInvalidUsage, "name=value");
  refuse_setting(options, "streams=-1", ncclInvalidUsage, "whole number");
  refuse_setting(options, "port=70000", ncclInvalidUsage, "65535");
  refuse_setting(options, "peer_timeout=nan", ncclInvalidUsage, "seconds");
  refuse_setting(options, "encrypt=maybe", ncclInvalidUsage, "1 or 0");
  refuse_setting("NCCL_COMM_ID", "127.0.0.1", ncclInvalidArgument, "host:port");
  refuse_setting("FERRULE_SECRET", "short", ncclInvalidArgument, "16");

  // Values that only Ferrule can judge are refused when the rank joins.
  struct Rank self = open_device(rank, ranks, 0);
  setenv(options, "streams=1000", 1);
  REFUSED(ncclInvalidArgument, "`streams` is 1000",
          ncclCommInitRank(&self.comm, 1, shared_id(0), 0));
  unsetenv(options);

  const char* pattern = "NCCL_SOCKET_IFNAME";
  accept_loopback(pattern, "lo");
  accept_loopback(pattern, " none-such, LO ");
  accept_loopback(pattern, "=none-such,lo");
  refuse_setting(pattern, "=l", ncclInvalidUsage, "selects no interface");
  // This leaves out every name that begins with a letter or a digit, and loopback's with them.
  refuse_setting(pattern,
                 "^a,b,c,d,e,f,g,h,i,j,k,l,m,n,o,p,q,r,s,t,u,v,w,x,y,z,0,1,2,3,4,5,6,7,8,9",
                 ncclInvalidUsage, "selects no interface");
  setenv(pattern, "none-such", 1);
  accept_loopback("FERRULE_SOCKET_IFNAME", "lo");
}

void test_settings(void) { run_processes(1, read_settings); }
