// The calls that are taken. Each returns an MPI error code, or PASS to leave the call to MPI.
#include "layer.h"

#include <limits.h>
#include <stdlib.h>
#include <string.h>

enum {
  PASS = -1,
  // Calls that never have to wait would otherwise starve MPI's traffic for as long as they go on.
  PROGRESS_EVERY = 64,
};

static atomic_flag is_busy = ATOMIC_FLAG_INIT;

static int leave(int result) {
  if (layer.is_multiple) atomic_flag_clear(&is_busy);
  return result;
}

// Gives this thread the core and the communicator's route, until `leave`, if it succeeds.
static int enter(enum call call, MPI_Comm comm, const struct route **route) {
  if (layer.is_multiple && atomic_flag_test_and_set(&is_busy))
    return fail(comm, call,
                "two threads are in collectives at once; unset SPINWIRE_MPI_SERIALIZED");
  spinwire.take_over(layer.core);
  *route = find_route(comm);
  return *route ? MPI_SUCCESS : leave(PASS);
}

static int taken(enum call call, MPI_Comm comm, spinwire_result result) {
  if (result != SPINWIRE_OK) return fail(comm, call, "%s", spinwire.error_message());
  if (++layer.taken[call] % PROGRESS_EVERY == 0) progress(NULL);
  return MPI_SUCCESS;
}

static bool passes(enum call call, int result) {
  if (result == PASS) atomic_fetch_add_explicit(&layer.passed[call], 1, memory_order_relaxed);
  return result == PASS;
}

static int barrier(MPI_Comm comm) {
  const struct route *route;
  int result = layer.core ? enter(BARRIER, comm, &route) : PASS;
  if (result != MPI_SUCCESS) return result;
  return leave(taken(BARRIER, comm, spinwire.barrier(layer.core, route->group, NULL)));
}

// The count, the type and the operation are the same on every rank.
static int allreduce(const void *input, void *output, MPI_Count count, MPI_Datatype type, MPI_Op op,
                     MPI_Comm comm) {
  const struct route *route;
  struct reduction it;
  if (!layer.core || count <= 0 || count > INT_MAX || !translate(type, op, (size_t)count, &it))
    return PASS;
  int result = enter(ALLREDUCE, comm, &route);
  if (result != MPI_SUCCESS) return result;
  if (input == MPI_IN_PLACE) input = output;
  if (output == MPI_IN_PLACE) return leave(fail(comm, ALLREDUCE, "recvbuf is MPI_IN_PLACE"));

  void *copy = NULL;
  if (layer.checks && input) {
    if (!(copy = malloc(it.count * it.width))) return leave(fail(comm, ALLREDUCE, "out of memory"));
    memcpy(copy, input, it.count * it.width);
  }
  result = taken(
      ALLREDUCE, comm,
      spinwire.allreduce(layer.core, route->group, input, output, it.count, it.type, it.op, NULL));
  if (copy) {
    if (result == MPI_SUCCESS)
      result = check_allreduce(copy, output, (int)count, type, op, comm, &it);
    free(copy);
  }
  return leave(result);
}

static int bcast_bytes(void *bytes, int len, int root, MPI_Comm comm, const struct route *route) {
  uint32_t rank;
  spinwire.group_member(layer.core, route->group, (size_t)root, &rank);
  int result = taken(
      BCAST, comm,
      spinwire.broadcast(layer.core, route->group, bytes, (size_t)len, SPINWIRE_U8, rank, NULL));
  return result == MPI_SUCCESS && layer.checks ? check_bcast(bytes, len, root, comm) : result;
}

// A message to self packs and unpacks any type, also at MPI_BOTTOM.
static int bcast_packed(void *buffer, int count, MPI_Datatype type, int len, int root,
                        MPI_Comm comm, const struct route *route) {
  void *bytes = malloc((size_t)len);
  if (!bytes) return fail(comm, BCAST, "out of memory");
  int rank, result = MPI_SUCCESS;
  PMPI_Comm_rank(comm, &rank);
  if (rank == root)
    result = PMPI_Sendrecv(buffer, count, type, 0, 0, bytes, len, MPI_PACKED, 0, 0, layer.self,
                           MPI_STATUS_IGNORE);
  if (result == MPI_SUCCESS) result = bcast_bytes(bytes, len, root, comm, route);
  if (result == MPI_SUCCESS && rank != root)
    result = PMPI_Sendrecv(bytes, len, MPI_PACKED, 0, 0, buffer, count, type, 0, 0, layer.self,
                           MPI_STATUS_IGNORE);
  free(bytes);
  return result;
}

// Ranks may give different types and counts. Only the root and the number of bytes are the same.
static int bcast(void *buffer, MPI_Count count, MPI_Datatype type, int root, MPI_Comm comm) {
  const struct route *route;
  MPI_Count size;
  if (!layer.core || count <= 0 || type == MPI_DATATYPE_NULL ||
      PMPI_Type_size_x(type, &size) != MPI_SUCCESS || size <= 0 || count > INT_MAX / size)
    return PASS;
  int len = (int)(count * size), result = enter(BCAST, comm, &route);
  if (result != MPI_SUCCESS) return result;
  if (root < 0 || root >= route->size) return leave(PASS);
  return leave(is_plain(type) ? bcast_bytes(buffer, len, root, comm, route)
                              : bcast_packed(buffer, (int)count, type, len, root, comm, route));
}

int MPI_Barrier(MPI_Comm comm) {
  int result = barrier(comm);
  return passes(BARRIER, result) ? PMPI_Barrier(comm) : result;
}

int MPI_Allreduce(const void *input, void *output, int count, MPI_Datatype type, MPI_Op op,
                  MPI_Comm comm) {
  int result = allreduce(input, output, count, type, op, comm);
  return passes(ALLREDUCE, result) ? PMPI_Allreduce(input, output, count, type, op, comm) : result;
}

int MPI_Bcast(void *buffer, int count, MPI_Datatype type, int root, MPI_Comm comm) {
  int result = bcast(buffer, count, type, root, comm);
  return passes(BCAST, result) ? PMPI_Bcast(buffer, count, type, root, comm) : result;
}

// One rank may use these where another uses those above.
#if MPI_VERSION >= 4
int MPI_Allreduce_c(const void *input, void *output, MPI_Count count, MPI_Datatype type, MPI_Op op,
                    MPI_Comm comm) {
  int result = allreduce(input, output, count, type, op, comm);
  return passes(ALLREDUCE, result) ? PMPI_Allreduce_c(input, output, count, type, op, comm)
                                   : result;
}

int MPI_Bcast_c(void *buffer, MPI_Count count, MPI_Datatype type, int root, MPI_Comm comm) {
  int result = bcast(buffer, count, type, root, comm);
  return passes(BCAST, result) ? PMPI_Bcast_c(buffer, count, type, root, comm) : result;
}
#endif
