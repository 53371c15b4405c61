// Settings, joining, threads, the log and counters.
#include "harness.h"

#include <sched.h>

TEST(settings_are_read_as_people_type_them) {
  spinwire_config *config;
  spinwire_core *core;
  uint64_t value;
  OK(spinwire_config_new(&config));
  OK(spinwire_config_set(config, " SPINWIRE_Peer-Timeout", " 1.5s\n"));
  OK(spinwire_config_get(config, "peer_timeout", &value));
  ASSERT(value == 1500 * MILLISECOND);
  OK(spinwire_config_set(config, "peer_timeout", ""));
  OK(spinwire_config_get(config, "peer_timeout", &value));
  ASSERT(value == 10000ull * MILLISECOND);
  FAILS(ERR_SETTING, "did you mean cores?", spinwire_config_set(config, "coers", "2"));
  FAILS(ERR_SETTING, "SPINWIRE_CORES: \"two\"", spinwire_config_set(config, "cores", "two"));
  FAILS(ERR_SETTING, "holds no number", spinwire_config_get(config, "key", &value));
  OK(spinwire_config_set(config, "idle", "slep"));
  FAILS(ERR_SETTING, "did you mean sleep?", spinwire_open(config, &core));
  OK(spinwire_config_set(config, "idle", ""));
  OK(spinwire_config_set(config, "cores", "2"));
  FAILS(ERR_ARGUMENT, "spinwire_join()", spinwire_open(config, &core));
  unsigned major, minor, patch;
  ASSERT(core == NULL && sscanf(spinwire_version(), "%u.%u.%u", &major, &minor, &patch) == 3);
  ASSERT(SPINWIRE_RELEASE == major * 1000000 + minor * 1000 + patch);
  spinwire_config_free(config);
}

static cpu_set_t affinity(void) {
  cpu_set_t set;
  ASSERT(sched_getaffinity(0, sizeof set, &set) == 0);
  return set;
}

TEST(affinity_is_left_alone_unless_pinning_is_asked_for) {
  cpu_set_t before = affinity();
  spinwire_core *core;
  OK(spinwire_open(NULL, &core));
  cpu_set_t open = affinity();
  OK(spinwire_close(core));
  core = open_with("pin", "true");
  cpu_set_t pinned = affinity();
  OK(spinwire_close(core));
  cpu_set_t after = affinity();
  ASSERT(CPU_EQUAL(&before, &open) && CPU_COUNT(&pinned) == 1 && CPU_EQUAL(&before, &after));
}

TEST(cores_open_and_close_independently) {
  spinwire_config *config;
  spinwire_job *job;
  spinwire_core *cores[3], *again;
  uint32_t count;
  char byte;
  OK(spinwire_config_new(&config));
  OK(spinwire_config_set(config, "cores", "3"));
  OK(spinwire_join(config, &job, &count));
  spinwire_config_free(config);

  OK(spinwire_job_open(job, 2, &cores[2]));
  FAILS(ERR_ARGUMENT, "opened already", spinwire_job_open(job, 2, &again));
  FAILS(ERR_ARGUMENT, "no such core", spinwire_job_open(job, 3, &again));
  OK(spinwire_send(cores[2], 0, 1, "x", 1));
  OK(spinwire_close(cores[2]));
  OK(spinwire_job_open(job, 0, &cores[0]));
  OK(spinwire_job_open(job, 1, &cores[1]));
  spinwire_job_free(job);
  OK(spinwire_recv(cores[0], 2, 1, &byte, 1, NULL));
  FAILS(ERR_CLOSED, "rank 2 has closed", spinwire_recv(cores[0], 2, 1, &byte, 1, NULL));
  ASSERT(byte == 'x' && spinwire_error_rank() == 2);
  OK(spinwire_send(cores[0], 1, 1, "y", 1));
  OK(spinwire_close(cores[0]));
  OK(spinwire_recv(cores[1], 0, 1, &byte, 1, NULL));
  ASSERT(byte == 'y');
  OK(spinwire_close(cores[1]));
}

static pthread_barrier_t meeting;
static const void *offers[2];

static int allgather(void *process, const void *own, size_t len, void *all) {
  offers[process != NULL] = own;
  pthread_barrier_wait(&meeting);
  memcpy(mempcpy(all, offers[0], len), offers[1], len);
  pthread_barrier_wait(&meeting);
  return 0;
}

static int broken(void *arg, const void *own, size_t len, void *all) {
  (void)arg, (void)own, (void)len, (void)all;
  return 42;
}

static void *join_by_exchange(void *process) {
  spinwire_config *config;
  spinwire_core *core;
  OK(spinwire_config_new(&config));
  OK(spinwire_config_exchange(config, process != NULL, 2, broken, NULL));
  FAILS(ERR_SETUP, "returned 42", spinwire_open(config, &core));
  OK(spinwire_config_exchange(config, process != NULL, 2, allgather, process));
  OK(spinwire_config_set(config, "cores", process ? "2" : "1"));
  ASSERT(spinwire_open(config, &core) == (process ? SPINWIRE_ERR_ARGUMENT : SPINWIRE_OK));
  if (core) OK(spinwire_close(core));
  OK(spinwire_config_set(config, "cores", "1"));
  OK(spinwire_open(config, &core));
  spinwire_config_free(config);
  uint32_t sum = 1 + spinwire_rank(core);
  OK(spinwire_allreduce(core, SPINWIRE_WORLD, &sum, &sum, 1, SPINWIRE_U32, SPINWIRE_SUM, NULL));
  ASSERT(sum == 3 && spinwire_rank(core) == (process != NULL));
  OK(spinwire_close(core));
  return NULL;
}

TEST(the_program_can_supply_the_exchange) {
  pthread_t second;
  pthread_barrier_init(&meeting, NULL, 2);
  ASSERT(pthread_create(&second, NULL, join_by_exchange, "second") == 0);
  join_by_exchange(NULL);
  pthread_join(second, NULL);
}

static void count_joins(void *joins, spinwire_level level, const char *line) {
  FAILS(ERR_IN_CALLBACK, "logger", spinwire_set_logger(NULL, NULL));
  if (level == SPINWIRE_LOG_INFO && strstr(line, "rank 0 of 1 has joined")) ++*(int *)joins;
}

TEST(the_logger_gets_as_much_as_the_setting_says) {
  int joins = 0;
  OK(spinwire_set_logger(count_joins, &joins));
  OK(spinwire_close(open_with("log", "warn")));
  OK(spinwire_close(open_with("log", "info")));
  OK(spinwire_close(open_with("log", "off")));
  OK(spinwire_set_logger(NULL, NULL));
  ASSERT(joins == 1);
}

TEST(every_counter_that_is_named_can_be_read) {
  spinwire_core *core = open_with("cores", "1");
  OK(spinwire_barrier(core, SPINWIRE_WORLD, NULL));
  uint64_t collectives = 0;
  const char *name;
  for (size_t at = 0; (name = spinwire_counter_name(at)); at++)
    collectives += counter(core, name) * !strcmp(name, "collectives");
  ASSERT(collectives == 1);

  char *text;
  OK(spinwire_send(core, 0, 0, NULL, 0));
  OK(spinwire_update_levels(core));
  OK(spinwire_prometheus(&text));
  ASSERT(counter(core, "waiting_messages") == 1 && strstr(text, "spinwire_collectives_total{pid="));
  spinwire_text_free(text);
  OK(spinwire_close(core));
}
