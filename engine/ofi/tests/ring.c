// An MPI program that knows nothing of spinwire. `ring ROUNDS` passes short and long messages round
// a ring, adds to a counter in a window, and checks every byte.
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>

enum { LONG = 100000 };
static int sent[LONG], received[LONG];

int main(int argc, char **argv) {
  int rank, size, rounds = atoi(argv[1]), wrong = 0, *counter;
  MPI_Win window;
  MPI_Init(&argc, &argv);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_size(MPI_COMM_WORLD, &size);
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
  if (rank == 0 && !wrong) printf("%d rounds among %d ranks\n", rounds, size);
  MPI_Win_free(&window);
  MPI_Finalize();
  return wrong != 0;
}
