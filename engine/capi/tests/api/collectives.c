// Every collective, blocking and started, and groups.
#include "harness.h"

#define WORLD SPINWIRE_WORLD
#define I32 SPINWIRE_I32
#define INTS(...) ((int32_t[]){__VA_ARGS__})
#define HOLDS(values, ...) ASSERT(!memcmp(values, INTS(__VA_ARGS__), sizeof INTS(__VA_ARGS__)))
// Runs a collective in the form that `how` says. Output that it leaves alone stays -1.
#define RUN(name, ...)                                                                             \
  do {                                                                                             \
    memset(out, 255, sizeof out);                                                                  \
    OK(spinwire_##name(core, WORLD, __VA_ARGS__, how));                                            \
    if (how) OK(spinwire_wait(core, *how, NULL));                                                  \
  } while (0)

static void each_collective(spinwire_core *core, int32_t r, spinwire_request *how) {
  int32_t in[] = {10 * r + 1, 10 * r + 2, 10 * r + 3}, out[7];
  // Rank r has r elements, so one block is empty.
  size_t counts[] = {0, 1, 2}, own = (size_t)r, *at_root = r == 1 ? counts : NULL;
  int32_t *root_out = r == 1 ? out : NULL;

  RUN(allreduce, in, out, 2, I32, SPINWIRE_SUM);
  HOLDS(out, 33, 36, -1);
  RUN(reduce, in, root_out, 2, I32, SPINWIRE_MAX, 1);
  if (r == 1) HOLDS(out, 21, 22, -1);
  RUN(scan, in, out, 1, I32, SPINWIRE_PRODUCT);
  HOLDS(out, INTS(1, 11, 231)[r], -1);
  RUN(exclusive_scan, in, r ? out : NULL, 1, I32, SPINWIRE_SUM);
  HOLDS(out, INTS(-1, 1, 12)[r], -1);
  RUN(gather, in, root_out, 2, I32, 1);
  if (r == 1) HOLDS(out, 1, 2, 11, 12, 21, 22, -1);
  RUN(gatherv, in, own, root_out, at_root, I32, 1);
  if (r == 1) HOLDS(out, 11, 21, 22, -1);
  RUN(scatter, r == 1 ? in : NULL, out, 1, I32, 1);
  HOLDS(out, 11 + r, -1);
  RUN(scatterv, r == 1 ? in : NULL, at_root, out, own, I32, 1);
  HOLDS(out, INTS(-1, 11, 12)[r], INTS(-1, -1, 13)[r], -1);
  RUN(allgather, in, out, 1, I32);
  HOLDS(out, 1, 11, 21, -1);
  RUN(allgatherv, in, out, counts, I32);
  HOLDS(out, 11, 21, 22, -1);
  RUN(alltoall, in, out, 1, I32);
  HOLDS(out, 1 + r, 11 + r, 21 + r, -1);
  RUN(alltoallv, in, counts, out, (size_t[]){own, own, own}, I32);
  if (r == 2) HOLDS(out, 2, 3, 12, 13, 22, 23, -1);
  RUN(reduce_scatter, in, out, 1, I32, SPINWIRE_SUM);
  HOLDS(out, 33 + 3 * r, -1);
  RUN(reduce_scatterv, in, out, counts, I32, SPINWIRE_MIN);
  HOLDS(out, INTS(-1, 1, 2)[r], INTS(-1, -1, 3)[r], -1);

  RUN(allgather, in, in, 1, I32);
  HOLDS(in, 1, 12, 23);
  in[0] = r;
  RUN(broadcast, in, 1, I32, 2);
  HOLDS(in, 2, 12, 23);
}

JOB(3, each_collective_gives_its_result_in_both_forms) {
  spinwire_request request;
  each_collective(core, (int32_t)rank, NULL);
  each_collective(core, (int32_t)rank, &request);
}

// The bits of an allreduce of one element, whose bits on the two ranks are given.
static uint64_t bits(spinwire_core *core, spinwire_type type, spinwire_op op, uint64_t first,
                     uint64_t second) {
  uint64_t own = spinwire_rank(core) ? second : first, result = 0;
  OK(spinwire_allreduce(core, WORLD, &own, &result, 1, type, op, NULL));
  return result;
}

JOB(2, each_type_and_op_is_the_one_that_it_names) {
  for (int at = 0; at < 4; at++) {
    uint64_t ones = -1ull >> (64 - (8 << at));
    spinwire_type signs[] = {SPINWIRE_I8, SPINWIRE_I16, SPINWIRE_I32, SPINWIRE_I64};
    spinwire_type plain[] = {SPINWIRE_U8, SPINWIRE_U16, SPINWIRE_U32, SPINWIRE_U64};
    ASSERT(bits(core, signs[at], SPINWIRE_MIN, 1, -1ull) == ones);
    ASSERT(bits(core, plain[at], SPINWIRE_MAX, 1, -1ull) == ones);
  }
  // 1 + 2 is 3.
  ASSERT(bits(core, SPINWIRE_F16, SPINWIRE_SUM, 0x3c00, 0x4000) == 0x4200);
  ASSERT(bits(core, SPINWIRE_BF16, SPINWIRE_SUM, 0x3f80, 0x4000) == 0x4040);
  ASSERT(bits(core, SPINWIRE_F32, SPINWIRE_SUM, 0x3f800000, 0x40000000) == 0x40400000);
  ASSERT(bits(core, SPINWIRE_F64, SPINWIRE_SUM, 0x3ffull << 52, 1ull << 62) == 0x4008ull << 48);
  ASSERT(bits(core, SPINWIRE_U8, SPINWIRE_BIT_AND, 12, 10) == 8);
  ASSERT(bits(core, SPINWIRE_U8, SPINWIRE_BIT_OR, 12, 10) == 14);
  ASSERT(bits(core, SPINWIRE_U8, SPINWIRE_BIT_XOR, 12, 10) == 6);

  spinwire_located_f64 real = {rank ? -2.5 : -1.5, 70 + rank};
  spinwire_located_i64 whole = {rank ? -2 : -1, 70 + rank};
  OK(spinwire_allreduce(core, WORLD, &real, &real, 1, SPINWIRE_LOCATED_F64, SPINWIRE_MIN, NULL));
  OK(spinwire_allreduce(core, WORLD, &whole, &whole, 1, SPINWIRE_LOCATED_I64, SPINWIRE_MAX, NULL));
  ASSERT(real.value == -2.5 && real.index == 71 && whole.value == -1 && whole.index == 70);
}

// Digits that are written one after the other, which does not commute.
struct digits {
  uint64_t value, scale, spare;
};

static void append(void *arg, const void *lower, const void *higher, void *out, size_t len) {
  const struct digits *left = lower, *right = higher;
  ASSERT(!strcmp(arg, "arg") && len % sizeof *left == 0);
  ASSERT(((uintptr_t)lower | (uintptr_t)higher | (uintptr_t)out) % _Alignof(struct digits) == 0);
  for (struct digits *to = out; len > 0; len -= sizeof *to, left++, right++)
    *to++ =
        (struct digits){left->value * right->scale + right->value, left->scale * right->scale, 0};
}

JOB(3, an_op_of_the_programs_keeps_the_order_of_whole_structs) {
  spinwire_op op;
  OK(spinwire_op_new(core, "append", append, "arg", &op));
  for (size_t count = 1; count < 20000; count *= 101) {
    struct digits *all = calloc(count, sizeof *all);
    for (size_t at = 0; at < count; at++) all[at] = (struct digits){rank + 1, 10, 0};
    OK(spinwire_allreduce(core, WORLD, all, all, count, SPINWIRE_BYTES(sizeof *all), op, NULL));
    for (size_t at = 0; at < count; at++) ASSERT(all[at].value == 123);
    free(all);
  }
}

JOB(3, groups_have_their_own_members_in_their_own_order) {
  spinwire_group split, listed, second;
  size_t size, index;
  uint32_t first, members[] = {2, 0};
  OK(spinwire_group_split(core, WORLD, rank % 2, -(int64_t)rank, &split));
  OK(spinwire_group_size(core, split, &size, &index));
  OK(spinwire_group_member(core, split, 0, &first));
  ASSERT(size == (rank == 1 ? 1 : 2) && index == (rank == 0) && first == (rank == 1 ? 1 : 2));
  OK(spinwire_group_free(core, split));
  FAILS(ERR_STALE, "freed", spinwire_barrier(core, split, NULL));

  if (rank == 1) FAILS(ERR_ARGUMENT, "own rank", spinwire_group_of(core, members, 2, 9, &listed));
  else OK(spinwire_group_of(core, members, 2, 9, &listed));
  FAILS(ERR_ARGUMENT, "members", spinwire_group_of(core, (uint32_t[]){rank, 3}, 2, 8, &second));
  OK(spinwire_barrier(core, WORLD, NULL));
  if (rank == 1) return;
  FAILS(ERR_ARGUMENT, "label", spinwire_group_of(core, members, 2, 9, &second));
  int32_t ranks[2];
  OK(spinwire_allgather(core, listed, &rank, ranks, 1, I32, NULL));
  HOLDS(ranks, 2, 0);
}

JOB(3, a_label_that_is_used_again_gives_a_new_group) {
  for (uint32_t other = 1; other < 3; other++) {
    spinwire_group group = 0;
    uint32_t sum = rank;
    if (rank == 0 || rank == other)
      OK(spinwire_group_of(core, (uint32_t[]){0, other}, 2, 7, &group));
    OK(spinwire_barrier(core, WORLD, NULL));
    if (!group) continue;
    OK(spinwire_allreduce(core, group, &sum, &sum, 1, I32, SPINWIRE_SUM, NULL));
    ASSERT(sum == other);
    OK(spinwire_group_free(core, group));
    OK(spinwire_poll(core));
  }
}

JOB(2, revoking_ends_a_collective_on_another_rank) {
  spinwire_group group;
  if (rank == 0) OK(spinwire_group_revoke(core, WORLD));
  FAILS(ERR_REVOKED, "rank 0", spinwire_barrier(core, WORLD, NULL));
  OK(spinwire_group_shrink(core, WORLD, &group));
  OK(spinwire_barrier(core, group, NULL));
}

JOB(2, a_bad_argument_on_one_rank_leaves_no_other_waiting) {
  int32_t data[3] = {0};
  struct {
    const char *words;
    void *output;
    spinwire_type type;
    spinwire_op op;
  } cases[] = {{"`output` is NULL", NULL, I32, SPINWIRE_SUM},
               {"overlap", data + 1, I32, SPINWIRE_SUM},
               {"the type", data, SPINWIRE_SUM, SPINWIRE_SUM},
               {"the op", data, I32, I32},
               {"operation", data, SPINWIRE_F32, SPINWIRE_BIT_OR},
               {"operation", data, SPINWIRE_BYTES(4), SPINWIRE_SUM}};
  spinwire_group group = WORLD;
  for (size_t at = 0; at < sizeof cases / sizeof *cases; at++) {
    if (rank == 0) {
      ASSERT(spinwire_allreduce(core, group, data, cases[at].output, 2, cases[at].type,
                                cases[at].op, NULL) != SPINWIRE_OK);
      ASSERT(strstr(spinwire_error_message(), cases[at].words));
    } else {
      FAILS(ERR_REVOKED, "rank 0", spinwire_barrier(core, group, NULL));
    }
    OK(spinwire_group_shrink(core, group, &group));
  }
  OK(spinwire_barrier(core, group, NULL));
  FAILS(ERR_MISMATCH, "i32",
        spinwire_allreduce(core, group, data, data, 1 + rank, I32, SPINWIRE_SUM, NULL));
}
