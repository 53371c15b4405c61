// Counting and timing the calls, for SPINWIRE_MPI_SUMMARY.
#define _DEFAULT_SOURCE
#include "layer.h"

#include <inttypes.h>
#include <stdio.h>
#include <time.h>

const char *const CALL_NAMES[CALLS] = {
#define BOTH(blocking, nonblocking) "MPI_" #blocking, "MPI_" #nonblocking,
    COLLECTIVES(BOTH)};

static const char *const REASON_WORDS[REASONS] = {
    [NOT_STARTED] = "since spinwire had not started",
    [OTHER_COMMUNICATOR] = "for their communicator or its network",
    [NEW_COMMUNICATOR] = "as the first on a communicator, up to a blocking one",
    [GPU_BUFFERS] = "since buffers may be on a GPU",
    [TYPE_OR_OPERATION] = "for their type or operation",
    [SIZE] = "for their size",
    [NO_GAIN] = "since it is as fast at their size",
    [BAD_ROOT] = "for their root",
    [NO_PROGRESS] = "since there is no progress thread",
};

// For each call, a count for each reason and then the nanoseconds. The last row has the run's.
enum { TIME = REASONS, COLUMNS };
static _Atomic uint64_t counts[CALLS + 1][COLUMNS];
// 0 if there is to be no summary.
static uint64_t started_at;

// MPI_Wtime would take floating-point arithmetic, which the program may trap.
uint64_t nanoseconds(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return (uint64_t)now.tv_sec * 1000000000 + (uint64_t)now.tv_nsec;
}

void start_summary(void) { started_at = nanoseconds(); }

uint64_t time_call(void) { return started_at ? nanoseconds() : 0; }

void count_call(enum call call, enum reason reason, uint64_t start) {
  if (!start) return;
  counts[call][reason]++;
  counts[call][TIME] += nanoseconds() - start;
}

static void print_call(enum call call, const uint64_t *row, uint64_t run, uint64_t ranks) {
  uint64_t total = 0, micros = row[TIME] / ranks / 1000, permille = row[TIME] / (run / 1000 + 1);
  for (int reason = 0; reason < REASONS; reason++) total += row[reason];
  if (total == 0) return;
  char line[1024];
  int len = sprintf(line,
                    "spinwire: %s: took %" PRIu64 " of %" PRIu64
                    " calls, over all ranks. They lasted %" PRIu64 ".%06" PRIu64
                    " s a rank, which is %" PRIu64 ".%" PRIu64 "%% of the run.",
                    CALL_NAMES[call], row[TAKEN], total, micros / 1000000, micros % 1000000,
                    permille / 10, permille % 10);
  for (int reason = TAKEN + 1; reason < REASONS; reason++)
    if (row[reason])
      len += sprintf(line + len, " MPI kept %" PRIu64 " %s.", row[reason], REASON_WORDS[reason]);
  fprintf(stderr, "%s\n", line);
}

void print_summary(void) {
  if (!started_at) return;
  uint64_t own[CALLS + 1][COLUMNS], all[CALLS + 1][COLUMNS];
  counts[CALLS][TIME] = nanoseconds() - started_at;
  for (int row = 0; row <= CALLS; row++)
    for (int column = 0; column < COLUMNS; column++) own[row][column] = counts[row][column];
  REAL(Reduce)(own, all, (CALLS + 1) * COLUMNS, MPI_UINT64_T, MPI_SUM, 0, layer.world);
  int ranks;
  PMPI_Comm_size(layer.world, &ranks);
  for (int call = 0; call < CALLS && layer.rank == 0; call++)
    print_call((enum call)call, all[call], all[CALLS][TIME], (uint64_t)ranks);
}
