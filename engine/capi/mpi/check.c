// Comparing results with MPI's own.
//
// Integers and broadcast bytes must be the same. Floats may differ by as much as the order of the
// operands can explain, which MPI leaves open.
#include "layer.h"

#include <fenv.h>
#include <float.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

// The others are left in MPI's own collective, as when MPI itself runs out on one rank.
static enum outcome no_memory(enum call call) { return fail(call, "out of memory for the check"); }

// The first element in which the two differ, or `count`.
static size_t first_difference(const char *one, const char *other, size_t count, size_t width) {
  if (memcmp(one, other, count * width) == 0) return count;
  size_t at = 0;
  while (one[at] == other[at]) at++;
  return at / width;
}

enum outcome check_bcast(const void *bytes, int len, int root, MPI_Comm comm) {
  char *theirs = malloc((size_t)len);
  if (!theirs) return no_memory(CALL_Bcast);
  REAL(Bcast)(memcpy(theirs, bytes, (size_t)len), len, MPI_BYTE, root, comm);
  size_t at = first_difference(bytes, theirs, (size_t)len, 1);
  free(theirs);
  if (at == (size_t)len) return DONE;
  return fail(CALL_Bcast, "the check has failed: byte %zu of %d differs from MPI's", at, len);
}

static double real_at(const void *values, size_t at, const struct reduction *it) {
  return it->type == SPINWIRE_F32 ? ((const float *)values)[at] : ((const double *)values)[at];
}

// Summed over the ranks, this bounds every partial result: its size, or for a product its exponent.
static double weight_of(double value, const struct reduction *it) {
  if (it->op != SPINWIRE_PRODUCT || !isfinite(value)) return fabs(value);
  int exponent;
  frexp(value, &exponent);
  return abs(exponent) + 1;
}

static bool is_explained(double ours, double theirs, double weight, int ranks,
                         const struct reduction *it) {
  bool is_single = it->type == SPINWIRE_F32;
  double rounding = ranks * (is_single ? FLT_EPSILON : DBL_EPSILON), gap = fabs(ours - theirs);
  // MPI does not say what MPI_MIN and MPI_MAX make of a NaN.
  if (ours == theirs || isnan(weight) || (isnan(ours) && isnan(theirs))) return true;
  if (it->op == SPINWIRE_SUM)
    return weight >= (is_single ? FLT_MAX : DBL_MAX) || gap <= rounding * weight;
  if (it->op == SPINWIRE_PRODUCT)
    return weight >= -(is_single ? FLT_MIN_EXP : DBL_MIN_EXP) || gap <= rounding * fabs(theirs);
  return false;
}

static enum outcome compare_reals(const void *ours, const void *theirs, double *weights,
                                  MPI_Comm comm, const struct reduction *it) {
  int ranks;
  PMPI_Comm_size(comm, &ranks);
  // A complex count may be twice what an int holds.
  int half = (int)(it->count / 2), rest = (int)(it->count - it->count / 2);
  REAL(Allreduce)(MPI_IN_PLACE, weights, rest, MPI_DOUBLE, MPI_SUM, comm);
  REAL(Allreduce)(MPI_IN_PLACE, weights + rest, half, MPI_DOUBLE, MPI_SUM, comm);
  for (size_t at = 0; at < it->count; at++) {
    double one = real_at(ours, at, it), other = real_at(theirs, at, it);
    if (!is_explained(one, other, weights[at], ranks, it))
      return fail(CALL_Allreduce,
                  "the check has failed: number %zu of %zu is %.17g, and MPI's %.17g", at,
                  it->count, one, other);
  }
  return DONE;
}

static enum outcome compare_integers(const void *ours, const void *theirs,
                                     const struct reduction *it) {
  size_t at = first_difference(ours, theirs, it->count, it->width);
  if (at == it->count) return DONE;
  return fail(CALL_Allreduce, "the check has failed: number %zu of %zu differs from MPI's", at,
              it->count);
}

// It is a call of its own, so that the compiler keeps its arithmetic between the changes of mode.
__attribute__((noinline)) static enum outcome repeat(void *input, const void *result, int count,
                                                     MPI_Datatype type, MPI_Op op, MPI_Comm comm,
                                                     const struct reduction *it) {
  double *weights = NULL;
  if (it->type == SPINWIRE_F32 || it->type == SPINWIRE_F64) {
    if (!(weights = calloc(it->count, sizeof *weights))) return no_memory(CALL_Allreduce);
    for (size_t at = 0; at < it->count; at++) weights[at] = weight_of(real_at(input, at, it), it);
  }
  REAL(Allreduce)(MPI_IN_PLACE, input, count, type, op, comm);
  enum outcome outcome = weights ? compare_reals(result, input, weights, comm, it)
                                 : compare_integers(result, input, it);
  free(weights);
  return outcome;
}

// The weights, or MPI's order of operands, may overflow where the program's own sum did not. So the
// check has the default floating-point mode, as spinwire has, and leaves no flag behind.
enum outcome check_allreduce(void *input, const void *result, int count, MPI_Datatype type,
                             MPI_Op op, MPI_Comm comm, const struct reduction *it) {
  fenv_t programs;
  fegetenv(&programs);
  fesetenv(FE_DFL_ENV);
  enum outcome outcome = repeat(input, result, count, type, op, comm, it);
  fesetenv(&programs);
  return outcome;
}
