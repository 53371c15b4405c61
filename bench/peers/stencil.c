// The twin of apps/stencil in MPI, with the same arithmetic in the same order.
// `stencil SIZE STEPS` prints the mean nanoseconds a step, and the checksum.
#include <math.h>
#include <mpi.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

// It has one more cell on every side: a neighbour's, or else a boundary value.
typedef struct {
  int rows, columns;
  double *cells;
} block;

typedef struct {
  uint64_t checksum;
  double residual, seconds;
} solution;

// The first of the cells that a part has along one side.
static int edge(int size, int parts, int part) {
  return size / parts * part + (part < size % parts ? part : size % parts);
}

// The two copies are half a page out of step, as in apps/stencil.
static block new_blocks(int size, const int dims[2], const int at[2], block *old) {
  enum { PAGE = 512 };
  int top = edge(size, dims[0], at[0]), left = edge(size, dims[1], at[1]);
  block b = {edge(size, dims[0], at[0] + 1) - top + 2, edge(size, dims[1], at[1] + 1) - left + 2};
  size_t len = (size_t)b.rows * b.columns, second = (len + PAGE - 1) / PAGE * PAGE + PAGE / 2;
  b.cells = malloc(sizeof(double) * (second + len));
  for (int i = 0; i < b.rows; i++)
    for (int j = 0; j < b.columns; j++)
      b.cells[(size_t)i * b.columns + j] = (31 * (top + i) + 17 * (left + j)) % 101 + 1;
  *old = b;
  b.cells = memcpy(b.cells + second, b.cells, sizeof(double) * len);
  return b;
}

// Makes a cell the mean of the four beside it. Returns the larger of its change and `largest`.
static inline double relax_cell(double *restrict to, const double *restrict line, int width, int j,
                                double largest) {
  to[j] = 0.25 * (line[j - width] + line[j + width] + line[j - 1] + line[j + 1]);
  double change = fabs(to[j] - line[j]);
  return change > largest ? change : largest;
}

// Does the rows from `top` to before `bottom`, and likewise the columns. Returns the largest
// change.
static double relax(block new, block old, int top, int bottom, int left, int right) {
  double largest = 0;
  for (size_t at = (size_t)top * old.columns; top < bottom; top++, at += old.columns)
    for (int j = left; j < right; j++)
      largest = relax_cell(new.cells + at, old.cells + at, old.columns, j, largest);
  return largest;
}

static double relax_inner(block new, block old) {
  return relax(new, old, 2, old.rows - 2, 2, old.columns - 2);
}

static double relax_rim(block new, block old) {
  int bottom = old.rows - 2, right = old.columns - 2;
  double largest =
      fmax(relax(new, old, 1, 2, 1, right + 1), relax(new, old, bottom, bottom + 1, 1, right + 1));
  for (size_t at = 2 * old.columns; at < (size_t)bottom * old.columns; at += old.columns) {
    largest = relax_cell(new.cells + at, old.cells + at, old.columns, 1, largest);
    largest = relax_cell(new.cells + at, old.cells + at, old.columns, right, largest);
  }
  return largest;
}

static uint64_t checksum(block b) {
  uint64_t sum = 0, bits;
  for (int i = 1; i < b.rows - 1; i++)
    for (int j = 1; j < b.columns - 1; j++)
      sum += (memcpy(&bits, &b.cells[(size_t)i * b.columns + j], sizeof bits), bits);
  return sum;
}

static solution solve(MPI_Comm group, int size, long steps) {
  int ranks, rank, dims[2] = {0, 0}, at[2], up, down, left, right;
  MPI_Comm grid;
  MPI_Datatype column;
  MPI_Comm_size(group, &ranks);
  MPI_Dims_create(ranks, 2, dims);
  MPI_Cart_create(group, 2, dims, (int[]){0, 0}, 0, &grid);
  MPI_Comm_rank(grid, &rank);
  MPI_Cart_coords(grid, rank, 2, at);
  MPI_Cart_shift(grid, 0, 1, &up, &down);
  MPI_Cart_shift(grid, 1, 1, &left, &right);
  block old, new = new_blocks(size, dims, at, &old), swap;
  int rows = old.rows - 2, columns = old.columns - 2, width = old.columns;
  MPI_Type_vector(rows, 1, width, MPI_DOUBLE, &column);
  MPI_Type_commit(&column);
  MPI_Barrier(grid);
  solution result = {.seconds = -MPI_Wtime()};
  for (long step = 0; step < steps; step++) {
    MPI_Request requests[8];
    double *first = old.cells + width + 1, *last = first + (size_t)(rows - 1) * width;
    MPI_Irecv(first - width, columns, MPI_DOUBLE, up, 0, grid, &requests[0]);
    MPI_Irecv(last + width, columns, MPI_DOUBLE, down, 1, grid, &requests[1]);
    MPI_Irecv(first - 1, 1, column, left, 2, grid, &requests[2]);
    MPI_Irecv(first + columns, 1, column, right, 3, grid, &requests[3]);
    MPI_Isend(last, columns, MPI_DOUBLE, down, 0, grid, &requests[4]);
    MPI_Isend(first, columns, MPI_DOUBLE, up, 1, grid, &requests[5]);
    MPI_Isend(first + columns - 1, 1, column, right, 2, grid, &requests[6]);
    MPI_Isend(first, 1, column, left, 3, grid, &requests[7]);
    double inner = relax_inner(new, old);
    MPI_Waitall(8, requests, MPI_STATUSES_IGNORE);
    result.residual = fmax(inner, relax_rim(new, old));
    MPI_Allreduce(MPI_IN_PLACE, &result.residual, 1, MPI_DOUBLE, MPI_MAX, grid);
    swap = old, old = new, new = swap;
  }
  result.seconds += MPI_Wtime(), result.checksum = checksum(old);
  MPI_Allreduce(MPI_IN_PLACE, &result.checksum, 1, MPI_UINT64_T, MPI_SUM, grid);
  return result;
}

int main(int argc, char **argv) {
  int rank;
  MPI_Init(&argc, &argv);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  if (argc != 3) return fputs("usage: stencil SIZE STEPS\n", stderr), 2;
  solution result = solve(MPI_COMM_WORLD, atoi(argv[1]), atol(argv[2]));
  if (rank == 0)
    printf("%f %llu\n", 1e9 * result.seconds / atol(argv[2]), (unsigned long long)result.checksum);
  return MPI_Finalize();
}
