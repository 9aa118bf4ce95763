#include <ferrule/c.h>
#include <stdio.h>

int main(void) {
  static float values[1000] = {2};
  const ferrule_buffer buffer = {values, 1000, FERRULE_FLOAT32, FERRULE_MEMORY_HOST};
  ferrule_join_options options;
  ferrule_join_options_init(&options, sizeof options);
  options.min_peers = 2;
  options.port = 0;

  ferrule_communicator* comm = NULL;
  if (ferrule_join(&options, &comm) != FERRULE_OK ||
      ferrule_wait(ferrule_all_reduce(comm, buffer, buffer, FERRULE_SUM, NULL), NULL) !=
          FERRULE_OK) {
    fprintf(stderr, "%s\n", ferrule_last_error());
    return 1;
  }
  printf("%g\n", values[0]);
  ferrule_communicator_destroy(comm);
  return 0;
}
