// The calls that are taken.
#include "layer.h"

#include <limits.h>
#include <stdlib.h>
#include <string.h>

enum {
  // Calls that never have to wait would otherwise starve MPI's traffic for as long as they go on.
  PROGRESS_EVERY = 64,
  // A longer broadcast takes far more time than a malloc.
  PACKED_ON_STACK = 2048,
};

static atomic_flag is_busy = ATOMIC_FLAG_INIT;

static enum outcome leave(enum outcome outcome) {
  if (layer.is_multiple) atomic_flag_clear(&is_busy);
  return outcome;
}

// With DONE, this thread has the core and the communicator's route until `leave`.
static enum outcome enter(enum call call, MPI_Comm comm, const struct route **route) {
  if (!is_world_model(comm) || (layer.has_gpus && call != BARRIER)) return PASS;
  if (layer.is_multiple && atomic_flag_test_and_set(&is_busy))
    return fail(call, "two threads are in collectives at once; unset SPINWIRE_MPI_SERIALIZED");
  spinwire.take_over(layer.core);
  *route = find_route(comm);
  return *route ? DONE : leave(PASS);
}

// This rank cannot make the call, and the others must not wait for it.
static enum outcome give_up(enum call call, const struct route *route, const char *why) {
  spinwire.group_revoke(layer.core, route->group);
  return fail(call, "%s", why);
}

static enum outcome taken(enum call call, spinwire_result result) {
  if (result != SPINWIRE_OK) return fail(call, "%s", spinwire.error_message());
  if (++layer.taken[call] % PROGRESS_EVERY == 0) progress(NULL);
  return DONE;
}

static enum outcome barrier(MPI_Comm comm) {
  const struct route *route;
  enum outcome outcome = layer.core ? enter(BARRIER, comm, &route) : PASS;
  if (outcome != DONE) return outcome;
  return leave(taken(BARRIER, spinwire.barrier(layer.core, route->group, NULL)));
}

// The count, the type and the operation are the same on every rank.
static enum outcome allreduce(const void *input, void *output, MPI_Count count, MPI_Datatype type,
                              MPI_Op op, MPI_Comm comm) {
  const struct route *route;
  struct reduction it;
  if (!layer.core || count <= 0 || count > INT_MAX || !translate(type, op, (size_t)count, &it))
    return PASS;
  enum outcome outcome = enter(ALLREDUCE, comm, &route);
  if (outcome != DONE) return outcome;
  if (input == MPI_IN_PLACE) input = output;
  if (output == MPI_IN_PLACE) return leave(give_up(ALLREDUCE, route, "recvbuf is MPI_IN_PLACE"));

  void *copy = NULL;
  if (layer.checks && input) {
    if (!(copy = malloc(it.count * it.width)))
      return leave(give_up(ALLREDUCE, route, "out of memory"));
    memcpy(copy, input, it.count * it.width);
  }
  outcome = taken(ALLREDUCE, spinwire.allreduce(layer.core, route->group, input, output, it.count,
                                                it.type, it.op, NULL));
  if (copy) {
    if (outcome == DONE) outcome = check_allreduce(copy, output, (int)count, type, op, comm, &it);
    free(copy);
  }
  return leave(outcome);
}

static enum outcome bcast_bytes(void *bytes, int len, int root, MPI_Comm comm,
                                const struct route *route) {
  uint32_t rank;
  spinwire.group_member(layer.core, route->group, (size_t)root, &rank);
  enum outcome outcome = taken(BCAST, spinwire.broadcast(layer.core, route->group, bytes,
                                                         (size_t)len, SPINWIRE_U8, rank, NULL));
  return outcome == DONE && layer.checks ? check_bcast(bytes, len, root, comm) : outcome;
}

// A message to self packs and unpacks any type, also at MPI_BOTTOM.
static enum outcome convert(const void *from, int from_count, MPI_Datatype from_type, void *to,
                            int to_count, MPI_Datatype to_type, const struct route *route) {
  int result = PMPI_Sendrecv(from, from_count, from_type, 0, 0, to, to_count, to_type, 0, 0,
                             layer.self, MPI_STATUS_IGNORE);
  return result == MPI_SUCCESS
             ? DONE
             : give_up(BCAST, route, "MPI cannot use the datatype; is it committed?");
}

static enum outcome bcast_packed(void *buffer, int count, MPI_Datatype type, int len, int root,
                                 MPI_Comm comm, const struct route *route) {
  char few[PACKED_ON_STACK], *bytes = len <= PACKED_ON_STACK ? few : malloc((size_t)len);
  if (!bytes) return give_up(BCAST, route, "out of memory");
  int rank;
  PMPI_Comm_rank(comm, &rank);
  enum outcome outcome =
      rank == root ? convert(buffer, count, type, bytes, len, MPI_PACKED, route) : DONE;
  if (outcome == DONE) outcome = bcast_bytes(bytes, len, root, comm, route);
  if (outcome == DONE && rank != root)
    outcome = convert(bytes, len, MPI_PACKED, buffer, count, type, route);
  if (bytes != few) free(bytes);
  return outcome;
}

// Ranks may give different types and counts. Only the root and the number of bytes are the same.
static enum outcome bcast(void *buffer, MPI_Count count, MPI_Datatype type, int root,
                          MPI_Comm comm) {
  const struct route *route;
  MPI_Count size;
  if (!layer.core || count <= 0 || type == MPI_DATATYPE_NULL ||
      PMPI_Type_size_x(type, &size) != MPI_SUCCESS || size <= 0 || count > INT_MAX / size)
    return PASS;
  enum outcome outcome = enter(BCAST, comm, &route);
  if (outcome != DONE) return outcome;
  if (root < 0 || root >= route->size) return leave(PASS);
  int len = (int)(count * size);
  return leave(is_plain(type) ? bcast_bytes(buffer, len, root, comm, route)
                              : bcast_packed(buffer, (int)count, type, len, root, comm, route));
}

static bool passes(enum call call, enum outcome outcome) {
  if (outcome == PASS) atomic_fetch_add_explicit(&layer.passed[call], 1, memory_order_relaxed);
  return outcome == PASS;
}

// The handler runs last, since it may make collectives itself.
static int code_of(enum outcome outcome, MPI_Comm comm) {
  if (outcome == DONE) return MPI_SUCCESS;
  PMPI_Comm_call_errhandler(comm, MPI_ERR_OTHER);
  return MPI_ERR_OTHER;
}

int MPI_Barrier(MPI_Comm comm) {
  enum outcome outcome = barrier(comm);
  return passes(BARRIER, outcome) ? PMPI_Barrier(comm) : code_of(outcome, comm);
}

int MPI_Allreduce(const void *input, void *output, int count, MPI_Datatype type, MPI_Op op,
                  MPI_Comm comm) {
  enum outcome outcome = allreduce(input, output, count, type, op, comm);
  return passes(ALLREDUCE, outcome) ? PMPI_Allreduce(input, output, count, type, op, comm)
                                    : code_of(outcome, comm);
}

int MPI_Bcast(void *buffer, int count, MPI_Datatype type, int root, MPI_Comm comm) {
  enum outcome outcome = bcast(buffer, count, type, root, comm);
  return passes(BCAST, outcome) ? PMPI_Bcast(buffer, count, type, root, comm)
                                : code_of(outcome, comm);
}

// One rank may use these where another uses those above.
#if MPI_VERSION >= 4
int MPI_Allreduce_c(const void *input, void *output, MPI_Count count, MPI_Datatype type, MPI_Op op,
                    MPI_Comm comm) {
  enum outcome outcome = allreduce(input, output, count, type, op, comm);
  return passes(ALLREDUCE, outcome) ? PMPI_Allreduce_c(input, output, count, type, op, comm)
                                    : code_of(outcome, comm);
}

int MPI_Bcast_c(void *buffer, MPI_Count count, MPI_Datatype type, int root, MPI_Comm comm) {
  enum outcome outcome = bcast(buffer, count, type, root, comm);
  return passes(BCAST, outcome) ? PMPI_Bcast_c(buffer, count, type, root, comm)
                                : code_of(outcome, comm);
}
#endif
