// `api [PART OF A NAME]` runs the tests, and prints their number.
#include "harness.h"

enum { MOST = 64 };

static struct test {
  const char *name;
  void (*run)(void);
} tests[MOST];
static int count;

void assert_at(bool holds, const char *what, const char *file, int line) {
  if (holds) return;
  fprintf(stderr, "%s:%d: %s\nlast error: %s\n", file, line, what, spinwire_error_message());
  _Exit(1);
}

void add_test(const char *name, void (*test)(void)) {
  ASSERT(count < MOST);
  tests[count++] = (struct test){name, test};
}

struct seat {
  pthread_t thread;
  spinwire_job *job;
  uint32_t index;
  void (*program)(spinwire_core *, uint32_t);
};

static void *sit(void *arg) {
  struct seat *seat = arg;
  spinwire_core *core;
  OK(spinwire_job_open(seat->job, seat->index, &core));
  ASSERT(spinwire_rank(core) == seat->index);
  seat->program(core, seat->index);
  OK(spinwire_close(core));
  return NULL;
}

static spinwire_config *config_with(const char *name, const char *value) {
  spinwire_config *config;
  OK(spinwire_config_new(&config));
  OK(spinwire_config_set(config, name, value));
  return config;
}

void run_job(uint32_t ranks, void (*program)(spinwire_core *, uint32_t)) {
  spinwire_config *config = config_with("cores", (char[]){(char)('0' + ranks), 0});
  spinwire_job *job;
  uint32_t cores;
  OK(spinwire_join(config, &job, &cores));
  spinwire_config_free(config);
  ASSERT(cores == ranks);
  struct seat seats[9];
  for (uint32_t at = 0; at < ranks; at++) {
    seats[at] = (struct seat){.job = job, .index = at, .program = program};
    ASSERT(pthread_create(&seats[at].thread, NULL, sit, &seats[at]) == 0);
  }
  for (uint32_t at = 0; at < ranks; at++) pthread_join(seats[at].thread, NULL);
  spinwire_job_free(job);
}

void on_another_thread(void *(*work)(void *), void *arg) {
  pthread_t thread;
  ASSERT(pthread_create(&thread, NULL, work, arg) == 0 && pthread_join(thread, NULL) == 0);
}

spinwire_core *open_with(const char *name, const char *value) {
  spinwire_config *config = config_with(name, value);
  spinwire_core *core;
  OK(spinwire_open(config, &core));
  spinwire_config_free(config);
  return core;
}

uint64_t counter(spinwire_core *core, const char *name) {
  uint64_t value;
  OK(spinwire_counter(core, name, &value));
  return value;
}

int main(int argc, char **argv) {
  int passed = 0;
  for (struct test *test = tests; test < tests + count; test++) {
    if (argc > 1 && !strstr(test->name, argv[1])) continue;
    fprintf(stderr, "%s\n", test->name);
    test->run();
    passed++;
  }
  printf("%d tests have passed\n", passed);
  return passed == 0;
}
