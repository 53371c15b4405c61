// An MPI program that knows nothing of spinwire. `ring ROUNDS` passes short and long messages round
// a ring, adds to a counter in a window, and checks every byte. `ring ROUNDS SECONDS` repeats that
// for so long, and checks that the process does not grow after the first quarter.
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/resource.h>

enum { LONG = 100000, MOST_GROWTH_KIB = 24 << 10 };
static int sent[LONG], received[LONG], rank, size;

// Returns how much was wrong, on all ranks.
static int pass_round_the_ring(int rounds) {
  int wrong = 0, *counter;
  MPI_Win window;
  MPI_Win_allocate(sizeof *counter, 1, MPI_INFO_NULL, MPI_COMM_WORLD, &counter, &window);
  *counter = 0;
  MPI_Win_fence(0, window);
  for (int round = 0; round < rounds; round++) {
    int len = round % 5 ? 1 + round : LONG, left = (rank + size - 1) % size;
    for (int at = 0; at < len; at++) sent[at] = at * round + rank;
    MPI_Sendrecv(sent, len, MPI_INT, (rank + 1) % size, round, received, LONG, MPI_INT,
                 MPI_ANY_SOURCE, round, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    for (int at = 0; at < len; at++) wrong += received[at] != at * round + left;
    MPI_Accumulate(&(int){1}, 1, MPI_INT, left, 0, 1, MPI_INT, MPI_SUM, window);
    MPI_Win_fence(0, window);
  }
  wrong += *counter != rounds;
  MPI_Allreduce(MPI_IN_PLACE, &wrong, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
  MPI_Win_free(&window);
  return wrong;
}

static long peak_kib(void) {
  struct rusage usage;
  getrusage(RUSAGE_SELF, &usage);
  return usage.ru_maxrss;
}

int main(int argc, char **argv) {
  int rounds = atoi(argv[1]), seconds = argc > 2 ? atoi(argv[2]) : 0, wrong = 0;
  long total = 0, early = 0;
  MPI_Init(&argc, &argv);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_size(MPI_COMM_WORLD, &size);
  double start = MPI_Wtime(), elapsed = 0;
  do {
    wrong += pass_round_the_ring(rounds);
    total += rounds;
    if (elapsed <= seconds / 4.0) early = peak_kib();
    elapsed = MPI_Wtime() - start;
    MPI_Bcast(&elapsed, 1, MPI_DOUBLE, 0, MPI_COMM_WORLD);
  } while (elapsed < seconds);
  if (rank == 0 && !wrong) printf("%ld rounds among %d ranks\n", total, size);
  if (seconds) printf("rank %d: KiB went from %ld to %ld\n", rank, early, peak_kib());
  MPI_Finalize();
  return wrong != 0 || peak_kib() > early + MOST_GROWTH_KIB;
}
