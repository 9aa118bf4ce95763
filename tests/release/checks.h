/* What the C programs share. They are compiled with the c.h of every release, so they use only what
 * the first one had. */
#pragma once

#include <ferrule/c.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#define CHECK(condition) ((condition) ? (void)0 : fail(__FILE__, __LINE__, #condition))
#define OK(status) CHECK((status) == FERRULE_OK)
#define DONE(pending) OK(ferrule_wait(pending, NULL))

static inline void fail(const char* file, int line, const char* condition) {
  fprintf(stderr, "%s:%d: %s\nlast error: %s\n", file, line, condition, ferrule_last_error());
  _exit(1);
}

static inline bool says(const char* words) { return strstr(ferrule_last_error(), words) != NULL; }

static inline ferrule_buffer floats(float* data, size_t count) {
  return (ferrule_buffer){data, count, FERRULE_FLOAT32, FERRULE_MEMORY_HOST};
}

/* For rank 0 or 1 of a pair. The deadlines end a peer whose partner has failed a check. */
static inline ferrule_join_options pair_options(const char* master, int rank) {
  ferrule_join_options options;
  ferrule_join_options_init(&options, sizeof options);
  options.master = master;
  options.min_peers = 2;
  options.rank_key = rank;
  options.port = 0;
  options.join_timeout = 60000;
  options.call_timeout = 60000;
  return options;
}

/* Runs `peer` in two processes. They are forked before the master has a thread, and are then told
 * its address. */
static inline void run_pair(const ferrule_master_options* options,
                            void (*peer)(const char* master, int rank)) {
  char address[64] = {0};
  int ends[2];
  CHECK(pipe(ends) == 0);
  for (int rank = 0; rank < 2; ++rank) {
    if (fork() != 0) continue;
    close(ends[1]);
    CHECK(read(ends[0], address, sizeof address) == sizeof address);
    peer(address, rank);
    _exit(0);
  }
  ferrule_master* master = NULL;
  OK(ferrule_master_start(options, &master));
  snprintf(address, sizeof address, "%s", ferrule_master_address(master));
  for (int rank = 0; rank < 2; ++rank) {
    CHECK(write(ends[1], address, sizeof address) == sizeof address);
  }
  for (int status = 0; wait(&status) > 0;) CHECK(status == 0);
  ferrule_master_destroy(master);
}
