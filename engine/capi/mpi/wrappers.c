// MPI's collectives, each as a blocking and a non-blocking call, and from MPI 4 on with large
// counts too. One rank may use either width where another uses the other.
#include "layer.h"

#define OPEN(...) __VA_ARGS__

// The error handler runs last, since it may make collectives itself.
#define WRAP(call_name, name, request_place, parameters, arguments, take)                          \
  int MPI_##name(OPEN parameters) {                                                                \
    uint64_t start = time_call();                                                                  \
    struct task task = {.call = CALL_##call_name, .comm = comm, .request = request_place};         \
    enum outcome outcome = take;                                                                   \
    int code = outcome == PASS ? REAL(name)(OPEN arguments) : MPI_SUCCESS;                         \
    count_call(task.call, task.reason, start);                                                     \
    if (outcome == FAILED) PMPI_Comm_call_errhandler(comm, code = MPI_ERR_OTHER);                  \
    return code;                                                                                   \
  }                                                                                                \
  ALSO_PMPI(name);

#define BOTH(name, iname, suffix, parameters, arguments, take)                                     \
  WRAP(name, name##suffix, NULL, (OPEN parameters, MPI_Comm comm), (OPEN arguments, comm), take)   \
  WRAP(iname, iname##suffix, request, (OPEN parameters, MPI_Comm comm, MPI_Request * request),     \
       (OPEN arguments, comm, request), take)

#define ONE(start, number, datatype)                                                               \
  (&(struct buffer){.base = start, .count = number, .type = datatype})
#define MANY(start, numbers, places, datatype)                                                     \
  (&(struct buffer){.base = start,                                                                 \
                    .count = -1,                                                                   \
                    .type = datatype,                                                              \
                    .counts = NUMBERS(numbers),                                                    \
                    .displacements = places})

// clang-format off
#define WITH_COUNTS(suffix, Count, Place) \
  BOTH(Bcast, Ibcast, suffix, \
       (void *out, Count count, MPI_Datatype type, int root), \
       (out, count, type, root), \
       bcast(&task, ONE(out, count, type), root)) \
  BOTH(Allreduce, Iallreduce, suffix, \
       (const void *in, void *out, Count count, MPI_Datatype type, MPI_Op op), \
       (in, out, count, type, op), \
       allreduce(&task, in, out, count, type, op)) \
  BOTH(Reduce, Ireduce, suffix, \
       (const void *in, void *out, Count count, MPI_Datatype type, MPI_Op op, int root), \
       (in, out, count, type, op, root), \
       reduce(&task, in, ONE(out, count, type), op, root)) \
  BOTH(Reduce_scatter_block, Ireduce_scatter_block, suffix, \
       (const void *in, void *out, Count count, MPI_Datatype type, MPI_Op op), \
       (in, out, count, type, op), \
       reduce_scatter(&task, in, ONE(out, count, type), op)) \
  BOTH(Reduce_scatter, Ireduce_scatter, suffix, \
       (const void *in, void *out, const Count counts[], MPI_Datatype type, MPI_Op op), \
       (in, out, counts, type, op), \
       reduce_scatter(&task, in, MANY(out, counts, {0}, type), op)) \
  BOTH(Gather, Igather, suffix, \
       (const void *in, Count sent, MPI_Datatype sent_type, void *out, Count count, \
       MPI_Datatype type, int root), \
       (in, sent, sent_type, out, count, type, root), \
       gather(&task, ONE(in, sent, sent_type), ONE(out, count, type), root)) \
  BOTH(Gatherv, Igatherv, suffix, \
       (const void *in, Count sent, MPI_Datatype sent_type, void *out, const Count counts[], \
       const Place to[], MPI_Datatype type, int root), \
       (in, sent, sent_type, out, counts, to, type, root), \
       gather(&task, ONE(in, sent, sent_type), MANY(out, counts, NUMBERS(to), type), root)) \
  BOTH(Scatter, Iscatter, suffix, \
       (const void *in, Count sent, MPI_Datatype sent_type, void *out, Count count, \
       MPI_Datatype type, int root), \
       (in, sent, sent_type, out, count, type, root), \
       scatter(&task, ONE(in, sent, sent_type), ONE(out, count, type), root)) \
  BOTH(Scatterv, Iscatterv, suffix, \
       (const void *in, const Count sent[], const Place from[], MPI_Datatype sent_type, void *out, \
       Count count, MPI_Datatype type, int root), \
       (in, sent, from, sent_type, out, count, type, root), \
       scatter(&task, MANY(in, sent, NUMBERS(from), sent_type), ONE(out, count, type), root)) \
  BOTH(Allgather, Iallgather, suffix, \
       (const void *in, Count sent, MPI_Datatype sent_type, void *out, Count count, \
       MPI_Datatype type), \
       (in, sent, sent_type, out, count, type), \
       allgather(&task, ONE(in, sent, sent_type), ONE(out, count, type))) \
  BOTH(Allgatherv, Iallgatherv, suffix, \
       (const void *in, Count sent, MPI_Datatype sent_type, void *out, const Count counts[], \
       const Place to[], MPI_Datatype type), \
       (in, sent, sent_type, out, counts, to, type), \
       allgather(&task, ONE(in, sent, sent_type), MANY(out, counts, NUMBERS(to), type))) \
  BOTH(Alltoall, Ialltoall, suffix, \
       (const void *in, Count sent, MPI_Datatype sent_type, void *out, Count count, \
       MPI_Datatype type), \
       (in, sent, sent_type, out, count, type), \
       alltoall(&task, ONE(in, sent, sent_type), ONE(out, count, type))) \
  BOTH(Alltoallv, Ialltoallv, suffix, \
       (const void *in, const Count sent[], const Place from[], MPI_Datatype sent_type, void *out, \
       const Count counts[], const Place to[], MPI_Datatype type), \
       (in, sent, from, sent_type, out, counts, to, type), \
       alltoall(&task, MANY(in, sent, NUMBERS(from), sent_type), MANY(out, counts, NUMBERS(to), type)))

WRAP(Barrier, Barrier, NULL, (MPI_Comm comm), (comm), barrier(&task))
WRAP(Ibarrier, Ibarrier, request, (MPI_Comm comm, MPI_Request *request), (comm, request),
     barrier(&task))
WITH_COUNTS(, int, int)
#if MPI_VERSION >= 4
WITH_COUNTS(_c, MPI_Count, MPI_Aint)
#endif
// clang-format on
