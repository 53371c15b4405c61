// Every collective that the layer takes, in each of its forms, beside MPI's own.
#define _GNU_SOURCE
#include "support.h"

#include <pthread.h>
#include <stdint.h>
#include <string.h>

enum { MOST_RANKS = 4, LONG = 20000, ROOM = 2 * MOST_RANKS * (LONG + MOST_RANKS + 1), THREADS = 3 };
enum { SHORT = 3 };
enum form { BLOCKING, STARTED, FORMS };

static int input[ROOM], ours[ROOM], theirs[ROOM];
static size_t used;

static void refill(void) {
  for (size_t at = 0; at < used; at++)
    input[at] = (int)at * 7 + rank, ours[at] = theirs[at] = (int)at * 3 - rank;
}

// Each way of waiting or testing has its turn.
static void finish(MPI_Request *request) {
  static int turn;
  MPI_Status status;
  for (int way = turn++ % 8, flag, index; *request != MPI_REQUEST_NULL;) {
    if (way == 0) MPI_Wait(request, &status);
    if (way == 1) MPI_Waitall(1, request, &status);
    if (way == 2) MPI_Waitany(1, request, &index, &status);
    if (way == 3) MPI_Waitsome(1, request, &flag, &index, &status);
    if (way == 4) MPI_Test(request, &flag, &status);
    if (way == 5) MPI_Testall(1, request, &flag, &status);
    if (way == 6) MPI_Testany(1, request, &index, &flag, &status);
    if (way == 7) MPI_Testsome(1, request, &flag, &index, &status);
  }
}

// The arguments write to `out`. So many ints of it must come out the same.
#define COMPARE_FIRST(len, name, started, ...)                                                     \
  for (int form = 0; form < FORMS; form++) {                                                       \
    MPI_Request request;                                                                           \
    int *out = theirs;                                                                             \
    refill();                                                                                      \
    OWN(name)(__VA_ARGS__, WORLD);                                                                 \
    out = ours;                                                                                    \
    if (form == BLOCKING) MPI_##name(__VA_ARGS__, WORLD);                                          \
    else MPI_##started(__VA_ARGS__, WORLD, &request), finish(&request);                            \
    ASSERT(!memcmp(ours, theirs, (size_t)(len) * sizeof *ours));                                   \
  }
#define COMPARE(...) COMPARE_FIRST(used, __VA_ARGS__)

// `type` is that of the side which has a block for each rank. The last rank's uneven block is
// empty.
static void compare_all(int count, MPI_Datatype type, int in_place, int has_gaps) {
  int counts[MOST_RANKS], places[MOST_RANKS], pairs[MOST_RANKS], pair_places[MOST_RANKS];
  int root = (count + in_place + has_gaps) % size, at_root = in_place && rank == root;
  used = (size_t)(2 * size * (count + size + 1));
  for (int step = 0, place = 0, pair_place = 0; step < size; step++) {
    int at = has_gaps ? size - 1 - step : step;
    counts[at] = at == size - 1 ? 0 : count + at;
    pairs[at] = (rank + at) % 3 ? count + (rank + at) % size : 0;
    places[at] = place, place += counts[at] + has_gaps;
    pair_places[at] = pair_place, pair_place += pairs[at] + has_gaps;
  }
  const void *in = in_place ? MPI_IN_PLACE : input, *to_root = at_root ? MPI_IN_PLACE : input;
  int own = counts[rank];
  COMPARE(Bcast, Ibcast, out, count, type, root)
  COMPARE(Allreduce, Iallreduce, in, out, count, MPI_INT, MPI_SUM)
  // MPICH 4.0 crashes in place at any other root.
  COMPARE(Reduce, Ireduce, rank ? input : in, out, count, MPI_INT, MPI_MAX, 0)
  COMPARE_FIRST(count, Reduce_scatter_block, Ireduce_scatter_block, in, out, count, MPI_INT,
                MPI_SUM)
  COMPARE_FIRST(own, Reduce_scatter, Ireduce_scatter, in, out, counts, MPI_INT, MPI_BXOR)
  COMPARE(Gather, Igather, to_root, count, MPI_INT, out, count, type, root)
  COMPARE(Gatherv, Igatherv, to_root, own, MPI_INT, out, counts, places, type, root)
  COMPARE(Scatter, Iscatter, input, count, type, at_root ? MPI_IN_PLACE : out, count, MPI_INT, root)
  COMPARE(Scatterv, Iscatterv, input, counts, places, type, at_root ? MPI_IN_PLACE : out, own,
          MPI_INT, root)
  COMPARE(Allgather, Iallgather, in, count, MPI_INT, out, count, type)
  COMPARE(Allgatherv, Iallgatherv, in, own, MPI_INT, out, counts, places, type)
  COMPARE(Alltoall, Ialltoall, in, count, MPI_INT, out, count, type)
  COMPARE(Alltoallv, Ialltoallv, in, pairs, pair_places, MPI_INT, out, pairs, pair_places, type)
}

// Rank 0 is in one of MPI's own calls until rank 1's collective has ended.
static void progress_behind_mpi(void) {
  MPI_Request request;
  MPI_Iallreduce(input, ours, LONG, MPI_INT, MPI_SUM, WORLD, &request);
  if (rank == 0) MPI_Recv(NULL, 0, MPI_INT, 1, 0, WORLD, MPI_STATUS_IGNORE);
  finish(&request);
  if (rank == 1) MPI_Send(NULL, 0, MPI_INT, 0, 0, WORLD);
  MPI_Ibarrier(WORLD, &request);
  finish(&request);
}

static MPI_Comm copies[THREADS];

static void *sum_often(void *thread) {
  for (int round = 0; round < 2 * FIRST_CALLS; round++) {
    int sum = round + (int)(intptr_t)thread;
    MPI_Allreduce(MPI_IN_PLACE, &sum, 1, MPI_INT, MPI_SUM, copies[(intptr_t)thread]);
    ASSERT(sum == size * (round + (intptr_t)thread));
  }
  return NULL;
}

static void threads_at_once(void) {
  pthread_t threads[THREADS];
  for (int at = 0; at < THREADS; at++) MPI_Comm_dup(WORLD, &copies[at]);
  for (intptr_t at = 0; at < THREADS; at++)
    ASSERT(!pthread_create(&threads[at], NULL, sum_often, (void *)at));
  for (int at = 0; at < THREADS; at++) ASSERT(!pthread_join(threads[at], NULL));
  for (int at = 0; at < THREADS; at++) MPI_Comm_free(&copies[at]);
}

int main(int argc, char **argv) {
  int has_threads = !strcmp(argv[1], "threads"), provided;
  MPI_Init_thread(&argc, &argv, has_threads ? MPI_THREAD_MULTIPLE : MPI_THREAD_SINGLE, &provided);
  MPI_Comm_rank(WORLD, &rank);
  MPI_Comm_size(WORLD, &size);
  ASSERT(size <= MOST_RANKS);
  MPI_Datatype spaced;
  MPI_Type_create_resized(MPI_INT, 0, 2 * sizeof(int), &spaced);
  MPI_Type_commit(&spaced);
  for (int way = 0; way < 8; way++)
    compare_all(way & 1 ? LONG : SHORT, way == 2 || way == 5 ? spaced : MPI_INT, way >> 1 & 1,
                way >> 2);
  MPI_Type_free(&spaced);
  progress_behind_mpi();
  if (has_threads) threads_at_once();
  MPI_Finalize();
}
