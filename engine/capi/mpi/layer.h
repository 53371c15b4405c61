// libspinwire_mpi: an MPI program's MPI_Allreduce, MPI_Barrier and MPI_Bcast, run on spinwire.
//
// A collective works only if all its ranks take it the same way. So each choice here rests on what
// MPI requires to be equal on all of them, or on what they have agreed on through MPI.
#ifndef SPINWIRE_MPI_LAYER_H
#define SPINWIRE_MPI_LAYER_H

#include <mpi.h>
#include <spinwire.h>
#include <stdatomic.h>

#pragma GCC visibility push(hidden)

enum call { ALLREDUCE, BARRIER, BCAST, CALLS };

// With PASS, the call is left to MPI.
enum outcome { DONE, PASS, FAILED };

// library.c

// clang-format off
#define LIBRARY_CALLS(X) \
  X(allreduce) X(barrier) X(broadcast) X(close) X(config_exchange) \
  X(config_free) X(config_get) X(config_new) X(config_set) X(error_message) \
  X(fabric_to) X(group_free) X(group_member) X(group_of) X(group_revoke) X(open) \
  X(take_over) X(while_waiting)
// clang-format on

extern struct library {
#define FIELD(name) __typeof__(spinwire_##name) *name;
  LIBRARY_CALLS(FIELD)
#undef FIELD
} spinwire;

// Fills in `spinwire`, or says why it cannot.
const char *load_library(void);

// setup.c

extern struct layer {
  spinwire_core *core; // NULL while MPI keeps every call
  MPI_Comm world;      // a copy that carries none of the program's messages
  MPI_Comm self;       // likewise
  int rank;
  bool checks;
  bool is_multiple; // MPI lets several threads in at once
  bool has_gpus;    // some rank's buffers may be in GPU memory
  bool any_fabric;  // calls are taken even if MPI may have a faster network
  uint64_t taken[CALLS];
  _Atomic uint64_t passed[CALLS];
} layer;

extern const char *const CALL_NAMES[CALLS];

// Lets MPI move its own traffic along.
void progress(void *unused);

// Prints the reason, and returns FAILED.
enum outcome fail(enum call call, const char *format, ...) __attribute__((format(printf, 2, 3)));

// hardware.c

// What shows that this rank may give GPU memory to MPI, or NULL.
const char *sign_of_gpus(void);

// Whether this rank's fabric to another is one that MPI has nothing faster than.
bool is_fabric_fast(int rank);

// lineage.c

void start_lineage(void);

// Whether a communicator was derived from those of MPI_Init. Any thread may ask.
bool is_world_model(MPI_Comm comm);

// routes.c

// The group that stands for a communicator.
struct route {
  spinwire_group group;
  int size;
  struct route *next_freed;
};

// MPI_COMM_WORLD has a route only `with_world`.
void start_routes(int size, bool with_world);

// NULL if MPI keeps the communicator's calls. The first time, this is a collective.
const struct route *find_route(MPI_Comm comm);

// datatypes.c

// An allreduce in spinwire's terms.
struct reduction {
  spinwire_type type;
  spinwire_op op;
  size_t count;
  size_t width; // of an element
};

void start_datatypes(void);

// False if spinwire has no such type or operation.
bool translate(MPI_Datatype type, MPI_Op op, size_t count, struct reduction *reduction);

// Whether a buffer of this type is just its values' bytes, in order.
bool is_plain(MPI_Datatype type);

// check.c

// `input` is a copy of this rank's, and is overwritten.
enum outcome check_allreduce(void *input, const void *result, int count, MPI_Datatype type,
                             MPI_Op op, MPI_Comm comm, const struct reduction *reduction);
enum outcome check_bcast(const void *bytes, int len, int root, MPI_Comm comm);

#pragma GCC visibility pop

#endif
