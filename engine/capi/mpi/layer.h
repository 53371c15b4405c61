// libspinwire_mpi: an MPI program's collectives, run on spinwire.
//
// A collective works only if all its ranks take it the same way. So each choice here rests on what
// MPI requires to be equal on all of them, or on what they have agreed on through MPI.
#ifndef SPINWIRE_MPI_LAYER_H
#define SPINWIRE_MPI_LAYER_H

#include <mpi.h>
#include <spinwire.h>
#include <stdatomic.h>

#pragma GCC visibility push(hidden)

// clang-format off
#define COLLECTIVES(X) \
  X(Allreduce, Iallreduce) X(Barrier, Ibarrier) X(Bcast, Ibcast) X(Reduce, Ireduce) \
  X(Gather, Igather) X(Gatherv, Igatherv) X(Scatter, Iscatter) X(Scatterv, Iscatterv) \
  X(Allgather, Iallgather) X(Allgatherv, Iallgatherv) X(Alltoall, Ialltoall) \
  X(Alltoallv, Ialltoallv) X(Reduce_scatter, Ireduce_scatter) \
  X(Reduce_scatter_block, Ireduce_scatter_block)
// clang-format on

enum call {
#define BOTH(blocking, nonblocking) CALL_##blocking, CALL_##nonblocking,
  COLLECTIVES(BOTH)
#undef BOTH
      CALLS
};

// Why a call was left to MPI, if it was.
enum reason {
  TAKEN,
  NOT_STARTED,
  OTHER_COMMUNICATOR,
  NEW_COMMUNICATOR,
  GPU_BUFFERS,
  TYPE_OR_OPERATION,
  SIZE,
  NO_GAIN,
  BAD_ROOT,
  NO_PROGRESS,
  REASONS
};

// Fortran's bindings call PMPI's names, so the layer has those too. REAL finds MPI's own function.
#define ALSO_PMPI(name)                                                                            \
  extern __typeof__(MPI_##name) PMPI_##name __attribute__((alias("MPI_" #name)))
#define REAL(name)                                                                                 \
  __extension__({                                                                                  \
    static _Atomic(void *) found;                                                                  \
    (__typeof__(&MPI_##name))(found ? found : (found = next_function("PMPI_" #name)));             \
  })

// With PASS, the call is left to MPI.
enum outcome { DONE, PASS, FAILED };

// library.c

// clang-format off
#define LIBRARY_CALLS(X) \
  X(allreduce) X(barrier) X(broadcast) X(close) X(config_exchange) \
  X(config_free) X(config_get) X(config_new) X(config_set) X(error_message) \
  X(fabric_to) X(group_free) X(group_member) X(group_of) X(group_revoke) X(open) \
  X(take_over) X(while_waiting) X(test) X(wait) X(reduce) X(gather) X(gatherv) X(scatter) \
  X(scatterv) X(allgather) X(allgatherv) X(alltoall) X(alltoallv) X(reduce_scatter) \
  X(reduce_scatterv)
// clang-format on

extern struct library {
#define FIELD(name) __typeof__(spinwire_##name) *name;
  LIBRARY_CALLS(FIELD)
#undef FIELD
} spinwire;

// Fills in `spinwire`, or says why it cannot.
const char *load_library(void);

// That of the next library which has one with this name.
void *next_function(const char *name);

// setup.c

extern struct layer {
  spinwire_core *core; // NULL while MPI keeps every call
  MPI_Comm world;      // a copy that carries none of the program's messages
  MPI_Comm self;       // likewise
  int rank;
  bool checks;
  bool is_multiple;  // several threads may be in the layer at once
  bool has_progress; // every rank has a progress thread
  bool has_gpus;     // some rank's buffers may be in GPU memory
  bool any_fabric;   // calls are taken even if MPI may have a faster network
} layer;

// This thread has the core between these two.
void lock_core(void);
void unlock_core(void);

// Lets MPI move its own traffic along.
void progress(void *unused);

// Prints the reason, and returns FAILED.
enum outcome fail(enum call call, const char *format, ...) __attribute__((format(printf, 2, 3)));

// summary.c

extern const char *const CALL_NAMES[CALLS];

uint64_t nanoseconds(void);
void start_summary(void);

// What goes into `count_call`, from before a call.
uint64_t time_call(void);
void count_call(enum call call, enum reason reason, uint64_t start);

// A collective, if a summary was started.
void print_summary(void);

// hardware.c

// What shows that this rank may give GPU memory to MPI, or NULL.
const char *sign_of_gpus(void);

// A network is SLOW if MPI may have a faster one.
enum fabric { SHARED_MEMORY, FAST_NETWORK, SLOW_NETWORK };

// The slowest of this rank's fabrics to so many ranks, which are the first if `ranks` is NULL.
enum fabric slowest_fabric(const int *ranks, int count);

// lineage.c

void start_lineage(void);

// Whether a communicator was derived from those of MPI_Init. Any thread may ask.
bool is_world_model(MPI_Comm comm);

// routes.c

// The group that stands for a communicator.
struct route {
  spinwire_group group;
  int size, index;
  bool has_network; // between this rank and some member
  int calls;        // until it has a group
  struct route *next_freed;
};

// MPI_COMM_WORLD has a route only `with_world`.
void start_routes(int size, bool with_world, bool has_network);

// Says why MPI keeps a call on this communicator, if it does. For a blocking call, this may be a
// collective.
enum reason find_route(MPI_Comm comm, bool is_blocking, const struct route **route);

// datatypes.c

// An allreduce in spinwire's terms.
struct reduction {
  spinwire_type type;
  spinwire_op op;
  size_t count;
  size_t width; // of an element
};

void start_datatypes(void);

// The bytes in an element, or a negative number if that makes no sense.
MPI_Count size_of(MPI_Datatype type);

// False if spinwire has no such type or operation.
bool translate(MPI_Datatype type, MPI_Op op, size_t count, struct reduction *reduction);

// Whether a buffer of this type is just its values' bytes, in order.
bool is_plain(MPI_Datatype type);

// staging.c

// An array of MPI's counts or displacements, in either width.
struct numbers {
  const void *values;
  size_t width;
};

#define NUMBERS(array) ((struct numbers){array, sizeof *array})
MPI_Count number_at(struct numbers numbers, int at);

// One side of a collective as MPI describes it: `count` elements, or with `counts` a block for each
// member.
struct buffer {
  const void *base;
  MPI_Count count;
  MPI_Datatype type;
  struct numbers counts, displacements;
};

static inline bool has_blocks(const struct buffer *buffer) { return buffer->counts.width != 0; }

// The same as bytes without gaps.
struct staged {
  char *bytes;
  size_t len;
  size_t *lens; // of its blocks, if it has several
  MPI_Aint *offsets;
  char *base, *copy;
  MPI_Datatype type; // a duplicate, unless it is plain
  MPI_Count size;
  MPI_Aint extent;
  int blocks;
  bool is_packed;
};

enum staging { TO_WRITE, TO_READ, TO_COPY };

// The bytes in so many elements, or -1 if that makes no sense.
MPI_Count bytes_in(MPI_Count count, MPI_Datatype type);

// These return what has gone wrong, or NULL. `staged` starts as zeroes.
const char *stage(const struct buffer *buffer, int members, enum staging staging,
                  struct staged *staged);
// A copy of one member's block, of a buffer that has one for each.
const char *stage_block(const struct buffer *buffer, int member, struct staged *staged);
const char *stage_scratch(MPI_Count len, struct staged *staged);
const char *unstage(const struct staged *output);
void release_staged(struct staged *staged);

// running.c

// They lie outside the task, so that a barrier or an allreduce need not clear them.
struct buffers {
  struct staged input, output;
};

// One call, from its wrapper until it has ended.
struct task {
  enum call call;
  MPI_Comm comm;
  MPI_Request *request; // NULL for a blocking call
  enum reason reason;
  const struct route *route;
  struct buffers *buffers; // NULL if the call uses the program's buffers as they are
  spinwire_request started;
};

// Takes the core, and returns where a collective is to leave its request, if anywhere.
spinwire_request *begin_task(struct task *task);

// Takes the result of starting that, and waits for it or makes MPI's request for it.
enum outcome end_task(struct task *task, spinwire_result result);

// This rank cannot make the call, and the others must not wait for it.
enum outcome give_up(struct task *task, const char *why);

// Completes the requests whose collectives have ended. False if there were none to wait for.
bool poll_requests(void);

// collectives.c

enum outcome barrier(struct task *task);
enum outcome bcast(struct task *task, const struct buffer *data, int root);
enum outcome allreduce(struct task *task, const void *input, void *result, MPI_Count count,
                       MPI_Datatype type, MPI_Op op);
enum outcome reduce(struct task *task, const void *input, const struct buffer *output, MPI_Op op,
                    int root);
enum outcome reduce_scatter(struct task *task, const void *input, const struct buffer *output,
                            MPI_Op op);
enum outcome gather(struct task *task, const struct buffer *input, const struct buffer *output,
                    int root);
enum outcome scatter(struct task *task, const struct buffer *input, const struct buffer *output,
                     int root);
enum outcome allgather(struct task *task, const struct buffer *input, const struct buffer *output);
enum outcome alltoall(struct task *task, const struct buffer *input, const struct buffer *output);

// check.c

// `input` is a copy of this rank's, and is overwritten.
enum outcome check_allreduce(void *input, const void *result, int count, MPI_Datatype type,
                             MPI_Op op, MPI_Comm comm, const struct reduction *reduction);
enum outcome check_bcast(const void *bytes, int len, int root, MPI_Comm comm);

#pragma GCC visibility pop

#endif
