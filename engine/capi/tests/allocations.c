// Steady traffic through the C library allocates nothing. This replaces the allocator, and so
// cannot be among the tests that run under valgrind.
#include "api/harness.h"

void *__libc_malloc(size_t), *__libc_calloc(size_t, size_t), *__libc_realloc(void *, size_t);

static _Thread_local size_t allocations;

void *malloc(size_t len) { return allocations++, __libc_malloc(len); }
void *calloc(size_t count, size_t len) { return allocations++, __libc_calloc(count, len); }
void *realloc(void *old, size_t len) { return allocations++, __libc_realloc(old, len); }

static void echo(void *served, spinwire_core *core, spinwire_incoming call, spinwire_peer peer,
                 const void *request, size_t len) {
  (void)peer;
  OK(spinwire_reply(core, call, request, len));
  ++*(size_t *)served;
}

static void count(void *replies, spinwire_core *core, spinwire_result result, const void *reply,
                  size_t len) {
  (void)core, (void)reply, (void)len;
  OK(result);
  ++*(size_t *)replies;
}

JOB(2, steady_traffic_allocates_nothing) {
  static _Thread_local char out[100000], in[sizeof out];
  size_t served = 0, ended = 0, before = 0, len;
  spinwire_request requests[3];
  spinwire_peer peer;
  const void *reply;
  OK(spinwire_register(core, 1, echo, &served));
  OK(spinwire_peer_of(core, !rank, &peer));
  ASSERT(allocations > 0);
  for (size_t round = 1; round <= 2000; round++) {
    if (round == 1000) before = allocations;
    double sum = 1;
    OK(spinwire_irecv(core, !rank, 1, in, sizeof in, &requests[0]));
    OK(spinwire_isend(core, !rank, 1, out, round % 2 ? 8 : sizeof out, &requests[1]));
    OK(spinwire_barrier(core, SPINWIRE_WORLD, &requests[2]));
    for (int at = 0; at < 3; at++) OK(spinwire_wait(core, requests[at], NULL));
    OK(spinwire_allreduce(core, SPINWIRE_WORLD, &sum, &sum, 1, SPINWIRE_F64, SPINWIRE_SUM, NULL));
    AGAIN(spinwire_try_probe(core, !rank, 2, NULL));
    if (rank == 0) OK(spinwire_call(core, peer, 1, out, 8, &reply, &len));
    if (rank == 0) OK(spinwire_start_call(core, peer, 1, out, 8, count, &ended, NULL));
    while (rank == 0 ? ended < round : served < 2 * round) OK(spinwire_idle(core));
  }
  // Queues may still grow now and then, as timing finds them a new peak.
  ASSERT(allocations - before < 10);
}
