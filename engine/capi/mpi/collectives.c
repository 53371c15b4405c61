// Which calls are taken, and what each becomes.
#include "layer.h"

#include <limits.h>
#include <stdlib.h>
#include <string.h>

// From blocks of this size, MPI's blocking alltoall is at least as fast on shared memory.
enum { LONG_BLOCK = 128 << 10 };

#define RUN(task, function, ...)                                                                   \
  end_task(task, spinwire.function(layer.core, (task)->route->group, __VA_ARGS__, begin_task(task)))

static enum outcome pass(struct task *task, enum reason reason) {
  task->reason = reason;
  return PASS;
}

static bool enter(struct task *task) {
  bool is_barrier = task->call == CALL_Barrier || task->call == CALL_Ibarrier;
  if (!layer.core) task->reason = NOT_STARTED;
  else if (!is_world_model(task->comm)) task->reason = OTHER_COMMUNICATOR;
  else if (layer.has_gpus && !is_barrier) task->reason = GPU_BUFFERS;
  // Nothing else would move it along while its rank is in one of MPI's own calls.
  else if (task->request && !layer.has_progress) task->reason = NO_PROGRESS;
  else task->reason = find_route(task->comm, !task->request, &task->route);
  return task->reason == TAKEN;
}

static bool enter_rooted(struct task *task, int root) {
  return enter(task) && ((root >= 0 && root < task->route->size) || (pass(task, BAD_ROOT), false));
}

// The root's rank in the job.
static uint32_t rank_of(const struct task *task, int root) {
  if (task->comm == MPI_COMM_WORLD) return (uint32_t)root;
  uint32_t rank = 0;
  lock_core();
  spinwire.group_member(layer.core, task->route->group, (size_t)root, &rank);
  unlock_core();
  return rank;
}

// GCC would clear the whole with `rep stos`, which is slow at this length. The halves avoid that.
static void use_buffers(struct task *task, struct buffers *buffers) {
  buffers->input = buffers->output = (struct staged){0};
  task->buffers = buffers;
}

// Ranks may give different types and counts. Only the number of bytes in a block is the same.
// Returns that, or 0 if the call is left to MPI for it.
static MPI_Count taken_size(struct task *task, const struct buffer *block) {
  MPI_Count len = bytes_in(block->count, block->type);
  return len > 0 && len <= INT_MAX ? len : (pass(task, SIZE), 0);
}

enum outcome barrier(struct task *task) {
  if (!enter(task)) return PASS;
  return end_task(task, spinwire.barrier(layer.core, task->route->group, begin_task(task)));
}

enum outcome bcast(struct task *task, const struct buffer *data, int root) {
  if (!enter_rooted(task, root)) return PASS;
  if (!taken_size(task, data)) return PASS;
  uint32_t rank = rank_of(task, root);
  bool is_root = root == task->route->index;
  struct buffers buffers;
  use_buffers(task, &buffers);
  struct staged *it = is_root ? &task->buffers->input : &task->buffers->output;
  const char *why = stage(data, 1, is_root ? TO_READ : TO_WRITE, it);
  if (why) return give_up(task, why);
  enum outcome outcome = RUN(task, broadcast, it->bytes, it->len, SPINWIRE_U8, rank);
  if (outcome != DONE || !layer.checks || task->request) return outcome;
  struct staged result = {0};
  why = stage(data, 1, TO_READ, &result);
  outcome = why ? fail(task->call, "%s", why)
                : check_bcast(result.bytes, (int)result.len, root, task->comm);
  release_staged(&result);
  return outcome;
}

// In a reduction the count, the type and the operation are the same on every rank.
static bool is_reduction_taken(struct task *task, MPI_Count count, MPI_Datatype type, MPI_Op op,
                               struct reduction *it) {
  if (count <= 0 || count > INT_MAX) return pass(task, SIZE), false;
  if (!translate(type, op, (size_t)count, it)) return pass(task, TYPE_OR_OPERATION), false;
  return true;
}

enum outcome allreduce(struct task *task, const void *input, void *result, MPI_Count count,
                       MPI_Datatype type, MPI_Op op) {
  struct reduction it;
  if (!enter(task) || !is_reduction_taken(task, count, type, op, &it)) return PASS;
  void *copy = NULL;
  if (input == MPI_IN_PLACE) input = result;
  if (result == MPI_IN_PLACE) return give_up(task, "recvbuf is MPI_IN_PLACE");
  if (layer.checks && input && !task->request) {
    if (!(copy = malloc(it.count * it.width))) return give_up(task, "out of memory");
    memcpy(copy, input, it.count * it.width);
  }
  enum outcome outcome = RUN(task, allreduce, input, result, it.count, it.type, it.op);
  if (!copy) return outcome;
  if (outcome == DONE)
    outcome = check_allreduce(copy, result, (int)count, type, op, task->comm, &it);
  free(copy);
  return outcome;
}

enum outcome reduce(struct task *task, const void *input, const struct buffer *output, MPI_Op op,
                    int root) {
  struct reduction it;
  if (!enter_rooted(task, root) || !is_reduction_taken(task, output->count, output->type, op, &it))
    return PASS;
  uint32_t rank = rank_of(task, root);
  void *result = root == task->route->index ? (void *)output->base : NULL;
  if (result == MPI_IN_PLACE) return give_up(task, "recvbuf is MPI_IN_PLACE");
  return RUN(task, reduce, input == MPI_IN_PLACE ? result : input, result, it.count, it.type, it.op,
             rank);
}

enum outcome reduce_scatter(struct task *task, const void *input, const struct buffer *output,
                            MPI_Op op) {
  if (!enter(task)) return PASS;
  int members = task->route->size;
  struct buffer whole = {.base = input == MPI_IN_PLACE ? output->base : input,
                         .type = output->type};
  for (int at = 0; at < members; at++) {
    MPI_Count count = has_blocks(output) ? number_at(output->counts, at) : output->count;
    if (count < 0 || count > INT_MAX) return pass(task, SIZE);
    whole.count += count;
  }
  struct reduction it;
  if (!is_reduction_taken(task, whole.count, whole.type, op, &it)) return PASS;
  struct buffers buffers;
  use_buffers(task, &buffers);
  const char *why =
      stage(&whole, 1, input == MPI_IN_PLACE ? TO_COPY : TO_READ, &task->buffers->input);
  if (why) return give_up(task, why);
  void *result = (void *)output->base;
  if (!has_blocks(output))
    return RUN(task, reduce_scatter, task->buffers->input.bytes, result, it.count / (size_t)members,
               it.type, it.op);
  size_t *counts = task->buffers->input.lens = malloc((size_t)members * sizeof *counts);
  if (!counts) return give_up(task, "out of memory");
  for (int at = 0; at < members; at++)
    counts[at] = (size_t)number_at(output->counts, at) * (it.count / (size_t)whole.count);
  return RUN(task, reduce_scatterv, task->buffers->input.bytes, result, counts, it.type, it.op);
}

// Stages what a member gives, which in place is its own block of the output, and that output if it
// has one.
static const char *stage_gathering(struct task *task, const struct buffer *input,
                                   const struct buffer *output) {
  bool is_in_place = input->base == MPI_IN_PLACE;
  if (is_in_place && !output) return "only the root may give MPI_IN_PLACE";
  struct staged *in = &task->buffers->input;
  const char *why =
      is_in_place ? stage_block(output, task->route->index, in) : stage(input, 1, TO_READ, in);
  return why || !output ? why : stage(output, task->route->size, TO_WRITE, &task->buffers->output);
}

enum outcome gather(struct task *task, const struct buffer *input, const struct buffer *output,
                    int root) {
  if (!enter_rooted(task, root)) return PASS;
  bool is_root = root == task->route->index;
  if (!has_blocks(output) && !taken_size(task, is_root ? output : input)) return PASS;
  uint32_t rank = rank_of(task, root);
  struct buffers buffers;
  use_buffers(task, &buffers);
  const char *why = stage_gathering(task, input, is_root ? output : NULL);
  if (why) return give_up(task, why);
  const struct staged *in = &task->buffers->input, *out = &task->buffers->output;
  if (has_blocks(output))
    return RUN(task, gatherv, in->bytes, in->len, out->bytes, out->lens, SPINWIRE_U8, rank);
  if (is_root && in->len * (size_t)task->route->size != out->len)
    return give_up(task, "its blocks differ in size");
  return RUN(task, gather, in->bytes, out->bytes, in->len, SPINWIRE_U8, rank);
}

enum outcome allgather(struct task *task, const struct buffer *input, const struct buffer *output) {
  if (!enter(task)) return PASS;
  if (!has_blocks(output) && !taken_size(task, output)) return PASS;
  struct buffers buffers;
  use_buffers(task, &buffers);
  const char *why = stage_gathering(task, input, output);
  if (why) return give_up(task, why);
  const struct staged *in = &task->buffers->input, *out = &task->buffers->output;
  if (in->len != (out->lens ? out->lens[task->route->index] : out->len / (size_t)task->route->size))
    return give_up(task, "its blocks differ in size");
  if (has_blocks(output))
    return RUN(task, allgatherv, in->bytes, out->bytes, out->lens, SPINWIRE_U8);
  return RUN(task, allgather, in->bytes, out->bytes, in->len, SPINWIRE_U8);
}

enum outcome scatter(struct task *task, const struct buffer *input, const struct buffer *output,
                     int root) {
  if (!enter_rooted(task, root)) return PASS;
  bool is_root = root == task->route->index;
  if (!has_blocks(input) && !taken_size(task, is_root ? input : output)) return PASS;
  uint32_t rank = rank_of(task, root);
  struct buffers buffers;
  use_buffers(task, &buffers);
  struct staged *in = &task->buffers->input, *out = &task->buffers->output;
  const char *why = is_root ? stage(input, task->route->size, TO_READ, in) : NULL;
  if (why) return give_up(task, why);
  size_t own = in->lens ? in->lens[root] : in->len / (size_t)task->route->size;
  why = is_root && output->base == MPI_IN_PLACE ? stage_scratch((MPI_Count)own, out)
                                                : stage(output, 1, TO_WRITE, out);
  if (why || (is_root && own != out->len))
    return give_up(task, why ? why : "its blocks differ in size");
  if (has_blocks(input))
    return RUN(task, scatterv, in->bytes, in->lens, out->bytes, out->len, SPINWIRE_U8, rank);
  return RUN(task, scatter, in->bytes, out->bytes, out->len, SPINWIRE_U8, rank);
}

// Gives PASS if all members share memory. They compare their blocks' lengths first, so that one
// with another count gets an error, and does not wait forever.
static enum outcome check_long_alltoall(struct task *task, MPI_Count len) {
  int64_t most[] = {len, -len, task->route->has_network};
  enum outcome outcome = RUN(task, allreduce, most, most, 3, SPINWIRE_I64, SPINWIRE_MAX);
  if (outcome != DONE) return outcome;
  if (most[0] != -most[1])
    return fail(task->call, "the ranks disagree on a block, which has from %lld to %lld bytes",
                (long long)-most[1], (long long)most[0]);
  return most[2] ? DONE : pass(task, NO_GAIN);
}

enum outcome alltoall(struct task *task, const struct buffer *input, const struct buffer *output) {
  if (!enter(task)) return PASS;
  MPI_Count len = 0;
  if (!has_blocks(output) && !(len = taken_size(task, output))) return PASS;
  enum outcome checked =
      len >= LONG_BLOCK && !task->request ? check_long_alltoall(task, len) : DONE;
  if (checked != DONE) return checked;
  int members = task->route->size;
  struct buffers buffers;
  use_buffers(task, &buffers);
  struct staged *in = &task->buffers->input, *out = &task->buffers->output;
  const char *why = input->base == MPI_IN_PLACE ? stage(output, members, TO_COPY, in)
                                                : stage(input, members, TO_READ, in);
  if (why || (why = stage(output, members, TO_WRITE, out))) return give_up(task, why);
  if (has_blocks(output))
    return RUN(task, alltoallv, in->bytes, in->lens, out->bytes, out->lens, SPINWIRE_U8);
  if (in->len != out->len) return give_up(task, "its blocks differ in size");
  return RUN(task, alltoall, in->bytes, out->bytes, out->len / (size_t)members, SPINWIRE_U8);
}
