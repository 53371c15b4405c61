// Starting with MPI_Init, and ending with MPI_Finalize.
#define _DEFAULT_SOURCE
#include "layer.h"

#include <limits.h>
#include <pthread.h>
#include <sched.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

struct layer layer;

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;

void lock_core(void) {
  if (layer.is_multiple) pthread_mutex_lock(&mutex);
  spinwire.take_over(layer.core);
}

void unlock_core(void) {
  if (layer.is_multiple) pthread_mutex_unlock(&mutex);
}

static void say(const char *what, const char *why) {
  fprintf(stderr, "spinwire: rank %d: %s: %s\n", layer.rank, what, why);
}

enum outcome fail(enum call call, const char *format, ...) {
  char why[1024];
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(why, sizeof why, format, arguments);
  va_end(arguments);
  say(CALL_NAMES[call], why);
  return FAILED;
}

// A probe that finds nothing has to look at the network.
void progress(void *unused) {
  (void)unused;
  int found;
  PMPI_Iprobe(MPI_ANY_SOURCE, 0, layer.world, &found, MPI_STATUS_IGNORE);
}

static int exchange(void *unused, const void *own, size_t len, void *all) {
  (void)unused;
  return REAL(Allgather)(own, (int)len, MPI_BYTE, all, (int)len, MPI_BYTE, layer.world);
}

static uint64_t setting(const spinwire_config *config, const char *name, uint64_t otherwise) {
  uint64_t value;
  return config && spinwire.config_get(config, name, &value) == SPINWIRE_OK ? value : otherwise;
}

static bool on_any_rank(bool holds) {
  int any = holds;
  REAL(Allreduce)(MPI_IN_PLACE, &any, 1, MPI_INT, MPI_MAX, layer.world);
  return any;
}

// Whether any rank has a `problem`. If so, the lowest tells of it and of its `consequence`.
static bool any_rank_has(const char *problem, const char *consequence) {
  int lowest = problem ? layer.rank : INT_MAX;
  REAL(Allreduce)(MPI_IN_PLACE, &lowest, 1, MPI_INT, MPI_MIN, layer.world);
  if (lowest == layer.rank) say(consequence, problem);
  return lowest != INT_MAX;
}

static bool all_can_go_on(const char *problem) {
  return !any_rank_has(problem, "MPI keeps all its collectives");
}

static const char *problem_of(spinwire_result result) {
  return result == SPINWIRE_OK ? NULL : spinwire.error_message();
}

// A rank without this library takes part in nothing that follows.
static bool all_arrive(uint64_t timeout) {
  MPI_Request barrier;
  REAL(Ibarrier)(MPI_COMM_WORLD, &barrier);
  uint64_t start = nanoseconds();
  for (int has_ended; nanoseconds() - start < timeout; sched_yield()) {
    REAL(Test)(&barrier, &has_ended, MPI_STATUS_IGNORE);
    if (has_ended) return true;
  }
  return false;
}

static bool close_core(void) {
  spinwire_core *core = layer.core;
  layer.core = NULL;
  if (!core || (spinwire.take_over(core) == SPINWIRE_OK && spinwire.close(core) == SPINWIRE_OK))
    return true;
  say("closing", spinwire.error_message());
  return false;
}

// MPI_Finalize, in any language, first deletes the attributes of MPI_COMM_SELF. This one was set
// first, and so goes after those of libraries that may still make collectives.
static int stop(MPI_Comm comm, int key, void *value, void *unused) {
  (void)comm, (void)key, (void)value, (void)unused;
  print_summary();
  REAL(Barrier)(layer.world);
  // Ranks that each took themselves for the root of a last broadcast learn of it only now.
  if (!close_core()) PMPI_Comm_call_errhandler(MPI_COMM_WORLD, MPI_ERR_OTHER);
  PMPI_Comm_free(&layer.world);
  PMPI_Comm_free(&layer.self);
  return MPI_SUCCESS;
}

static bool may_have_gpu_buffers(const spinwire_config *config) {
  const char *sign = setting(config, "mpi_host_buffers", false) ? NULL : sign_of_gpus();
  char problem[256];
  snprintf(problem, sizeof problem,
           "%s shows that buffers may be in GPU memory; if they never are, set "
           "SPINWIRE_MPI_HOST_BUFFERS=true",
           sign ? sign : "");
  return any_rank_has(sign ? problem : NULL, "MPI keeps all but barriers");
}

static void route_world(int size) {
  enum fabric fabric = slowest_fabric(NULL, size);
  const char *problem = "its own network may be faster than spinwire's; to take them anyway, set "
                        "SPINWIRE_MPI_ANY_FABRIC=true";
  bool is_kept =
      any_rank_has(fabric == SLOW_NETWORK ? problem : NULL, "MPI keeps collectives between hosts");
  start_routes(size, !is_kept, fabric != SHARED_MEMORY);
}

static void open_core(spinwire_config *config, int size) {
  spinwire.config_set(config, "cores", "1");
  // MPI's launcher has placed the process, and any of its threads may make the next call.
  spinwire.config_set(config, "pin", "false");
  spinwire.config_exchange(config, (uint32_t)layer.rank, (uint32_t)size, exchange, NULL);
  if (all_can_go_on(problem_of(spinwire.open(config, &layer.core)))) {
    spinwire.while_waiting(layer.core, progress, NULL);
    // A network that carries MPI need not carry spinwire.
    if (all_can_go_on(problem_of(spinwire.barrier(layer.core, SPINWIRE_WORLD, NULL)))) {
      start_datatypes();
      start_lineage();
      layer.has_gpus = may_have_gpu_buffers(config);
      layer.any_fabric = on_any_rank(setting(config, "mpi_any_fabric", false));
      layer.has_progress = !on_any_rank(!setting(config, "progress_thread", true));
      route_world(size);
      if (getenv("FI_SPINWIRE_ANNOUNCE")) fputs("spinwire: the layer is in use\n", stderr);
      return;
    }
  }
  close_core();
}

static int start(spinwire_config *config, const char *problem) {
  int size, level, key;
  PMPI_Comm_rank(MPI_COMM_WORLD, &layer.rank);
  PMPI_Comm_size(MPI_COMM_WORLD, &size);
  PMPI_Query_thread(&level);
  if (!all_arrive(setting(config, "join_timeout", 60000000000))) {
    say("MPI_Init", "not every rank has started libspinwire_mpi within SPINWIRE_JOIN_TIMEOUT; "
                    "each needs LD_PRELOAD");
    PMPI_Comm_call_errhandler(MPI_COMM_WORLD, MPI_ERR_OTHER);
    return MPI_ERR_OTHER;
  }
  PMPI_Comm_dup(MPI_COMM_WORLD, &layer.world);
  PMPI_Comm_dup(MPI_COMM_SELF, &layer.self);
  PMPI_Comm_set_errhandler(layer.self, MPI_ERRORS_RETURN);
  PMPI_Comm_create_keyval(MPI_COMM_NULL_COPY_FN, stop, &key, NULL);
  PMPI_Comm_set_attr(MPI_COMM_SELF, key, NULL);

  layer.checks = on_any_rank(setting(config, "mpi_check", false));
  if (on_any_rank(setting(config, "mpi_summary", false))) start_summary();
  layer.is_multiple = level == MPI_THREAD_MULTIPLE && !setting(config, "mpi_serialized", false);
  if (all_can_go_on(problem) && size > 1) open_core(config, size);
  return MPI_SUCCESS;
}

static int after_init(int result) {
  if (result != MPI_SUCCESS) return result;
  spinwire_config *config = NULL;
  const char *why = load_library();
  if (!why) why = problem_of(spinwire.config_new(&config));
  // MPI may load something, and so overwrite the loader's message.
  char problem[1024];
  snprintf(problem, sizeof problem, "%s", why ? why : "");
  result = start(config, why ? problem : NULL);
  if (config) spinwire.config_free(config);
  return result;
}

int MPI_Init(int *argc, char ***argv) { return after_init(REAL(Init)(argc, argv)); }

int MPI_Init_thread(int *argc, char ***argv, int required, int *provided) {
  return after_init(REAL(Init_thread)(argc, argv, required, provided));
}

ALSO_PMPI(Init);
ALSO_PMPI(Init_thread);
