// An MPI program that knows nothing of spinwire. `program SCENE` prints, over all ranks, how many
// of its calls the layer should take, in the words of the layer's summary.
#define _GNU_SOURCE
#include "support.h"

#include <fenv.h>
#include <math.h>
#include <pthread.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#define TAKEN(name, ...) (calls[name][0]++, PASSED(name, __VA_ARGS__))
#define PASSED(name, ...) (calls[name][1]++, MPI_##name(__VA_ARGS__))

enum { Allreduce, Barrier, Bcast };
static long calls[3][2];

// Makes the calls that MPI keeps on a new communicator.
static MPI_Comm past_first_calls(MPI_Comm comm) {
  for (int call = 0; call < FIRST_CALLS; call++) PASSED(Barrier, comm);
  return comm;
}

// Small values are exact in every type, and bytes with the top bit set tell signed from unsigned.
static void types(void) {
  MPI_Datatype integers[] = {MPI_INT,     MPI_UNSIGNED,      MPI_LONG,        MPI_UNSIGNED_LONG,
                             MPI_SHORT,   MPI_LONG_LONG,     MPI_SIGNED_CHAR, MPI_UNSIGNED_CHAR,
                             MPI_INT8_T,  MPI_UINT8_T,       MPI_INT16_T,     MPI_UINT16_T,
                             MPI_INT32_T, MPI_UINT32_T,      MPI_INT64_T,     MPI_UINT64_T,
                             MPI_INTEGER, MPI_UNSIGNED_SHORT};
  MPI_Op ops[] = {MPI_SUM, MPI_PROD, MPI_MIN, MPI_MAX, MPI_BAND, MPI_BOR, MPI_BXOR};
  for (size_t type = 0; type < sizeof integers / sizeof *integers; type++)
    for (size_t op = 0; op < sizeof ops / sizeof *ops; op++) {
      uint64_t own = 0x0102010201020102u + (uint64_t)rank * 0x0101010101010101u, ours = 0,
               theirs = 0;
      TAKEN(Allreduce, &own, &ours, 1, integers[type], ops[op], WORLD);
      OWN(Allreduce)(&own, &theirs, 1, integers[type], ops[op], WORLD);
      ASSERT(ours == theirs);
    }
  int least = 1 - rank;
  TAKEN(Allreduce, MPI_IN_PLACE, &least, 1, MPI_INT, MPI_MIN, WORLD);
  double complex_sum[] = {1, rank}, most;
  TAKEN(Allreduce, MPI_IN_PLACE, complex_sum, 1, MPI_C_DOUBLE_COMPLEX, MPI_SUM, WORLD);
  TAKEN(Allreduce, &(double){rank - 0.5}, &most, 1, MPI_DOUBLE, MPI_MAX, WORLD);
  ASSERT(least == 2 - size && complex_sum[1] == size * (size - 1) / 2 && most == size - 1.5);

  // These cancel, so their sums depend on the order.
  enum { MANY = 100003 };
  static float values[MANY], sums[MANY];
  for (int at = 0; at < MANY; at++)
    values[at] = sinf((float)(at * size + rank)) * (rank % 2 ? 1e6f : 1);
  TAKEN(Allreduce, values, sums, MANY, MPI_FLOAT, MPI_SUM, WORLD);
  TAKEN(Allreduce, MPI_IN_PLACE, values, MANY, MPI_FLOAT, MPI_PROD, WORLD);
}

static void keep_lower(void *in, void *inout, int *count, MPI_Datatype *type) {
  (void)type;
  memcpy(inout, in, (size_t)*count * sizeof(int));
}

static void left_to_mpi(void) {
  int value = rank + 1, pair[] = {-rank, rank};
  long double wide = 1;
  MPI_Op op;
  MPI_Op_create(keep_lower, 0, &op);
  PASSED(Allreduce, MPI_IN_PLACE, &value, 1, MPI_INT, op, WORLD);
  PASSED(Allreduce, MPI_IN_PLACE, pair, 1, MPI_2INT, MPI_MINLOC, WORLD);
  PASSED(Allreduce, MPI_IN_PLACE, &wide, 1, MPI_LONG_DOUBLE, MPI_SUM, WORLD);
  PASSED(Allreduce, MPI_IN_PLACE, &value, 0, MPI_INT, MPI_SUM, WORLD);
  PASSED(Barrier, MPI_COMM_SELF);
  ASSERT(value == 1 && pair[1] == size - 1 && wide == size);
  MPI_Op_free(&op);

  MPI_Comm copy;
  MPI_Comm_dup(WORLD, &copy);
  MPI_Comm_set_errhandler(past_first_calls(copy), MPI_ERRORS_RETURN);
  ASSERT(PASSED(Bcast, &value, 1, MPI_INT, size, copy) != MPI_SUCCESS);
  MPI_Comm_free(&copy);
}

// Three ints, which each rank describes in another way.
static void layouts(void) {
  int data[5];
  MPI_Datatype types[6] = {MPI_INT};
  MPI_Aint address;
  MPI_Type_vector(3, 1, 2, MPI_INT, &types[1]);
  MPI_Type_create_indexed_block(3, 1, (int[]){2, 1, 0}, MPI_INT, &types[2]);
  MPI_Get_address(data + 1, &address);
  MPI_Type_create_hindexed(1, (int[]){3}, &address, MPI_INT, &types[3]);
  MPI_Type_contiguous(3, MPI_INT, &types[4]);
  MPI_Type_contiguous(1, types[2], &types[5]);
  const int laid_out[][5] = {{1, 2, 3, 0, 0}, {1, 0, 2, 0, 3}, {3, 2, 1, 0, 0},
                             {0, 1, 2, 3, 0}, {1, 2, 3, 0, 0}, {3, 2, 1, 0, 0}};
  for (int way = 1; way < 6; way++) MPI_Type_commit(&types[way]);
  for (int round = 0; round < 6 * size; round++) {
    int root = round / 6, way = (rank + round) % 6;
    for (int at = 0; at < 5; at++) data[at] = rank == root ? laid_out[way][at] : 0;
    TAKEN(Bcast, way == 3 ? MPI_BOTTOM : data, way ? 1 : 3, types[way], root, WORLD);
    ASSERT(!memcmp(data, laid_out[way], sizeof data));
  }
  for (int way = 1; way < 6; way++) MPI_Type_free(&types[way]);

  struct {
    double value;
    int index;
  } gaps[1000] = {{rank, rank + 1}, {rank + 2, rank + 3}};
  TAKEN(Bcast, gaps, 1000, MPI_DOUBLE_INT, 1, WORLD);
  ASSERT(gaps[0].index == 2 && gaps[1].value == 3 && gaps[1].index == 4);
#if MPI_VERSION >= 4
  calls[Bcast][0]++, calls[Bcast][1]++;
  ASSERT((rank ? MPI_Bcast(data, 1, MPI_INT, 0, WORLD) : MPI_Bcast_c(data, 1, MPI_INT, 0, WORLD)) ==
         MPI_SUCCESS);
#endif
}

// MPI gives a freed communicator's handle to the next, which here has other members.
static void communicators(void) {
  for (int round = 0; round < 4; round++) {
    MPI_Comm part, other;
    int colour = round % 2 ? rank % 2 : rank / 2, sum = 0, expected = 0, last = 0, word = rank;
    MPI_Comm_split(WORLD, colour, -rank, &part);
    for (int member = 0; member < size; member++)
      if ((round % 2 ? member % 2 : member / 2) == colour) expected += last = member;
    TAKEN(Allreduce, &rank, &sum, 1, MPI_INT, MPI_SUM, past_first_calls(part));
    MPI_Comm_dup(part, &other);
    TAKEN(Barrier, past_first_calls(other));
    TAKEN(Bcast, &word, 1, MPI_INT, 0, part);
    ASSERT(sum == expected && word == last);
    MPI_Comm_free(&other);
    if (round == 1) {
      MPI_Intercomm_create(part, 0, WORLD, size - 1 - colour, 0, &other);
      PASSED(Allreduce, &rank, &sum, 1, MPI_INT, MPI_SUM, past_first_calls(other));
      ASSERT(sum == size * (size - 1) / 2 - expected);
      MPI_Comm_free(&other);
    }
    MPI_Comm_free(&part);
  }
}

static void constructors(void) {
  MPI_Comm made[11], half, bridge;
  MPI_Group all;
  int none[1] = {0}, *index = calloc((size_t)size, sizeof *index);
  MPI_Comm_group(WORLD, &all);
  MPI_Comm_create(WORLD, all, &made[0]);
  MPI_Comm_create_group(WORLD, all, 0, &made[1]);
  MPI_Comm_split_type(WORLD, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &made[2]);
  MPI_Cart_create(WORLD, 1, &size, none, 0, &made[3]);
  MPI_Cart_sub(made[3], (int[]){1}, &made[4]);
  MPI_Graph_create(WORLD, size, index, none, 0, &made[5]);
  MPI_Dist_graph_create(WORLD, 0, none, none, none, none, MPI_INFO_NULL, 0, &made[6]);
  MPI_Dist_graph_create_adjacent(WORLD, 0, none, none, 0, none, none, MPI_INFO_NULL, 0, &made[7]);
  MPI_Comm_split(WORLD, rank % 2, 0, &half);
  MPI_Intercomm_create(half, 0, WORLD, 1 - rank % 2, 0, &bridge);
  MPI_Intercomm_merge(bridge, rank % 2, &made[8]);
  MPI_Comm_dup_with_info(made[8], MPI_INFO_NULL, &made[9]);
  MPI_Request request;
  MPI_Comm_idup(WORLD, &made[10], &request);
  MPI_Wait(&request, MPI_STATUS_IGNORE);
  for (int way = 0; way < 11; way++)
    TAKEN(Barrier, past_first_calls(made[way])), MPI_Comm_free(&made[way]);
  MPI_Comm_free(&bridge);
  MPI_Comm_free(&half);
  MPI_Group_free(&all);
  free(index);
}

// A session's communicator gets the handle of a freed one whose calls were taken.
static void sessions(void) {
#if MPI_VERSION >= 4
  MPI_Session session;
  MPI_Group all;
  MPI_Comm comm, part;
  MPI_Comm_dup(WORLD, &comm);
  TAKEN(Barrier, past_first_calls(comm));
  MPI_Comm_free(&comm);
  MPI_Session_init(MPI_INFO_NULL, MPI_ERRORS_ARE_FATAL, &session);
  MPI_Group_from_session_pset(session, "mpi://WORLD", &all);
  MPI_Comm_create_from_group(all, "test", MPI_INFO_NULL, MPI_ERRORS_ARE_FATAL, &comm);
  int sum = 1;
  PASSED(Allreduce, MPI_IN_PLACE, &sum, 1, MPI_INT, MPI_SUM, past_first_calls(comm));
  ASSERT(sum == size);
  MPI_Comm_split(comm, 0, 0, &part);
  PASSED(Barrier, past_first_calls(part));
  TAKEN(Barrier, WORLD);
  MPI_Comm_free(&part);
  MPI_Comm_free(&comm);
  MPI_Group_free(&all);
  MPI_Session_finalize(&session);
#endif
}

// Rank 1's buffer cannot be touched from the host, and gpu_aware.c stands in for the MPI that can.
static void gpu_buffers(void) {
  int access = rank == 1 ? PROT_NONE : PROT_READ | PROT_WRITE;
  int *buffer = mmap(NULL, sizeof *buffer, access, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  PASSED(Allreduce, MPI_IN_PLACE, buffer, 1, MPI_INT, MPI_BXOR, WORLD);
  PASSED(Bcast, buffer, 1, MPI_INT, 1, WORLD);
  TAKEN(Barrier, WORLD);
}

// Only ranks 0 and 1 share memory.
static void two_hosts(void) {
  MPI_Comm host, all;
  int sum = 1;
  MPI_Comm_split(WORLD, rank < 2 ? 0 : MPI_UNDEFINED, 0, &host);
  MPI_Comm_dup(WORLD, &all);
  if (rank < 2) TAKEN(Allreduce, MPI_IN_PLACE, &sum, 1, MPI_INT, MPI_SUM, past_first_calls(host));
  PASSED(Allreduce, MPI_IN_PLACE, &sum, 1, MPI_INT, MPI_SUM, WORLD);
  PASSED(Barrier, past_first_calls(all));
  ASSERT(sum == size + 2);
  if (rank < 2) MPI_Comm_free(&host);
  MPI_Comm_free(&all);
}

static void *barrier_elsewhere(void *unused) {
  TAKEN(Barrier, WORLD);
  return unused;
}

static void threads(void) {
  pthread_t thread;
  if (rank % 2) barrier_elsewhere(NULL);
  else
    ASSERT(!pthread_create(&thread, NULL, barrier_elsewhere, NULL) && !pthread_join(thread, NULL));
  TAKEN(Barrier, WORLD);
}

// Rank 1's synchronous send ends only if rank 0's MPI moves while rank 0 is in a collective. And
// rank 1 leaves each collective for a receive of MPI's, where it does nothing for spinwire.
static void pending_traffic(void) {
  enum { LONG = 1 << 20 };
  static char bytes[LONG];
  for (int round = 1; round <= 100; round++) {
    int len = round % 10 ? 8 : LONG, sum = round;
    MPI_Request receive = MPI_REQUEST_NULL;
    bytes[len - 1] = (char)(rank == 1 ? round : 0);
    if (rank == 0) MPI_Irecv(bytes, len, MPI_CHAR, 1, 0, WORLD, &receive);
    if (rank == 1) MPI_Ssend(bytes, len, MPI_CHAR, 0, 0, WORLD);
    if (round % 3 == 0) TAKEN(Barrier, WORLD);
    if (round % 3 == 1) TAKEN(Bcast, &sum, 1, MPI_INT, 1, WORLD);
    if (round % 3 == 2) TAKEN(Allreduce, MPI_IN_PLACE, &sum, 1, MPI_INT, MPI_SUM, WORLD);
    MPI_Wait(&receive, MPI_STATUS_IGNORE);
    ASSERT(sum == (round % 3 == 2 ? size * round : round) && (rank > 1 || bytes[len - 1] == round));
    if (rank == 0) MPI_Send(NULL, 0, MPI_CHAR, 1, 1, WORLD);
    if (rank == 1) MPI_Recv(NULL, 0, MPI_CHAR, 0, 1, WORLD, MPI_STATUS_IGNORE);
  }

  // Here no collective need wait, and they go on until the send has ended.
  MPI_Request request = MPI_REQUEST_NULL;
  if (rank == 0) MPI_Irecv(bytes, 1, MPI_CHAR, 1, 2, WORLD, &request);
  TAKEN(Barrier, WORLD);
  if (rank == 1) MPI_Issend(bytes, 1, MPI_CHAR, 0, 2, WORLD, &request);
  for (int has_ended = 0; !has_ended;) {
    if (rank == 1) MPI_Test(&request, &has_ended, MPI_STATUS_IGNORE);
    TAKEN(Allreduce, MPI_IN_PLACE, &has_ended, 1, MPI_INT, MPI_MAX, WORLD);
  }
  MPI_Wait(&request, MPI_STATUS_IGNORE);
}

// With a handler that returns, each rank prints whether each call has failed.
static void errors(int is_mismatch) {
  int whole[2] = {1, 1};
  double real = 1;
  MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
  int first =
      MPI_Allreduce(MPI_IN_PLACE, whole, 1 + (is_mismatch && rank), MPI_INT, MPI_BXOR, WORLD);
  int second = MPI_Allreduce(MPI_IN_PLACE, &real, 1, MPI_DOUBLE, MPI_MAX, WORLD);
  int third = MPI_Bcast(whole, 2, MPI_INT, 0, WORLD);
  printf("failed: %d %d %d\n", !!first, !!second, !!third);
}

// Each rank has its own count.
static void counts_far_apart(const char *call, int count) {
  static int in[80000], out[80000];
  if (!strcmp(call, "reduce")) MPI_Reduce(in, out, count, MPI_INT, MPI_SUM, 0, WORLD);
  if (!strcmp(call, "gather")) MPI_Gather(in, count, MPI_INT, out, count, MPI_INT, 0, WORLD);
  if (!strcmp(call, "scatter")) MPI_Scatter(in, count, MPI_INT, out, count, MPI_INT, 0, WORLD);
  if (!strcmp(call, "allgather")) MPI_Allgather(in, count, MPI_INT, out, count, MPI_INT, WORLD);
  if (!strcmp(call, "alltoall")) MPI_Alltoall(in, count, MPI_INT, out, count, MPI_INT, WORLD);
}

// The layer takes the first, and on shared memory leaves the second to MPI.
static void long_alltoalls(void) {
  enum { LEFT = 32768 };
  static int in[2 * LEFT], out[2 * LEFT];
  for (int count = LEFT - 1; count <= LEFT; count++) {
    for (int at = 0; at < 2 * count; at++) in[at] = 2 * at + rank;
    MPI_Alltoall(in, count, MPI_INT, out, count, MPI_INT, WORLD);
    for (int at = 0; at < 2 * count; at++)
      ASSERT(out[at] == 2 * (rank * count + at % count) + at / count);
  }
}

// Only the root has a bad argument.
static void bad_root(void) {
  MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
  printf("failed: %d\n", !!MPI_Bcast(rank ? (int[1]){0} : MPI_IN_PLACE, 1, MPI_INT, 0, WORLD));
}

// Neither the results nor the way to them has anything to trap.
static void traps(void) {
  enum { TRAPS = FE_INVALID | FE_DIVBYZERO | FE_OVERFLOW | FE_UNDERFLOW };
  double sums[] = {rank ? -1e308 : 1e308, rank ? 1 : INFINITY}, least = rank ? NAN : 1;
  feclearexcept(FE_ALL_EXCEPT);
  int has_traps = feenableexcept(TRAPS) != -1;
  TAKEN(Allreduce, MPI_IN_PLACE, sums, 2, MPI_DOUBLE, MPI_SUM, WORLD);
  ASSERT(!fetestexcept(TRAPS));
  TAKEN(Allreduce, MPI_IN_PLACE, &least, 1, MPI_DOUBLE, MPI_MIN, WORLD);
  ASSERT(!has_traps || fedisableexcept(TRAPS) == TRAPS);
  ASSERT(sums[0] == 0 && isinf(sums[1]) && isnan(least));
}

int main(int argc, char **argv) {
  const char *scene = argv[1];
  int provided;
  if (!strcmp(scene, "traffic")) MPI_Init(&argc, &argv);
  else
    MPI_Init_thread(&argc, &argv,
                    strcmp(scene, "multiple") ? MPI_THREAD_SERIALIZED : MPI_THREAD_MULTIPLE,
                    &provided);
  MPI_Comm_rank(WORLD, &rank);
  MPI_Comm_size(WORLD, &size);
  if (!strcmp(scene, "all")) types(), left_to_mpi(), layouts(), communicators(), threads();
  if (!strcmp(scene, "lineage")) constructors(), sessions();
  if (!strcmp(scene, "gpu")) gpu_buffers();
  if (!strcmp(scene, "two-hosts")) two_hosts();
  if (!strcmp(scene, "traffic")) pending_traffic();
  if (!strcmp(scene, "multiple")) threads();
  if (!strcmp(scene, "own-root")) MPI_Bcast(&provided, 1, MPI_INT, rank, WORLD);
  if (!strcmp(scene, "far-apart")) counts_far_apart(argv[2], atoi(argv[3 + rank]));
  if (!strcmp(scene, "long-alltoalls")) long_alltoalls();
  if (!strcmp(scene, "traps")) traps();
  if (!strcmp(scene, "bad-root")) bad_root();
  if (!strcmp(scene, "errors") || !strcmp(scene, "mismatch")) errors(*scene == 'm');

  long all[3][2];
  OWN(Reduce)(calls, all, 6, MPI_LONG, MPI_SUM, 0, WORLD);
  for (int call = 0; call < 3 && rank == 0; call++)
    if (all[call][1])
      printf("MPI_%s: took %ld of %ld calls\n", (char *[]){"Allreduce", "Barrier", "Bcast"}[call],
             all[call][0], all[call][1]);
  MPI_Finalize();
}
