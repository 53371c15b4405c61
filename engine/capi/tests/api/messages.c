// Tagged messages, requests and memory.
#include "harness.h"

enum { LONG = 300000 };

static void fill(unsigned char *bytes, size_t len, size_t seed) {
  for (size_t at = 0; at < len; at++) bytes[at] = (unsigned char)((at + seed) % 251);
}

static bool is_filled(const unsigned char *bytes, size_t len, size_t seed) {
  for (size_t at = 0; at < len; at++)
    if (bytes[at] != (at + seed) % 251) return false;
  return true;
}

static void trade(spinwire_core *core, uint32_t rank, unsigned char *out, unsigned char *in) {
  for (size_t len = 0; len <= LONG; len = len * 23 + 1) {
    spinwire_request send, receive;
    spinwire_status status;
    fill(out, len, len + rank);
    memset(in, 255, LONG);
    OK(spinwire_irecv(core, SPINWIRE_ANY_RANK, SPINWIRE_ANY_TAG, in, LONG, &receive));
    OK(spinwire_isend(core, !rank, len, out, len, &send));
    OK(spinwire_wait(core, receive, &status));
    OK(spinwire_wait(core, send, NULL));
    ASSERT(status.rank == !rank && status.tag == len && status.len == len);
    ASSERT(is_filled(in, len, len + !rank) && in[len] == 255);
  }
}

// Each round has new pages, often at the old addresses, which a stale registration would miss.
JOB(2, every_kind_of_memory_carries_messages_of_every_length) {
  for (spinwire_pinning round = 0; round < 6; round++) {
    unsigned char *bytes = malloc(2 * LONG);
    if (round % 2) OK(spinwire_register_memory(core, bytes, 2 * LONG, round / 2));
    trade(core, rank, bytes, bytes + LONG);
    if (round % 2) OK(spinwire_invalidate_memory(core, bytes, 2 * LONG));
    free(bytes);
  }
  void *out, *in;
  OK(spinwire_alloc(core, LONG, &out));
  OK(spinwire_alloc(core, LONG, &in));
  trade(core, rank, out, in);
  OK(spinwire_free(core, out));
  FAILS(ERR_ARGUMENT, "has been freed", spinwire_free(core, out));

  const char *fabric, *asked = getenv("SPINWIRE_FABRIC");
  OK(spinwire_fabric_to(core, !rank, &fabric));
  ASSERT(!strcmp(fabric, asked ? asked : "shm"));
}

JOB(2, a_probe_and_a_truncated_receive_give_the_true_length) {
  char start[3];
  spinwire_status status;
  AGAIN(spinwire_try_probe(core, !rank, 2, &status));
  OK(spinwire_send(core, !rank, 1, "hello", 5));
  OK(spinwire_flush(core));
  OK(spinwire_probe(core, SPINWIRE_ANY_RANK, 1, &status));
  ASSERT(status.len == 5);
  FAILS(ERR_TRUNCATED, "5 bytes", spinwire_recv(core, !rank, 1, start, 3, &status));
  ASSERT(status.len == 5 && status.rank == !rank && !memcmp(start, "hel", 3));
  OK(spinwire_barrier(core, SPINWIRE_WORLD, NULL));
}

JOB(2, a_wait_that_times_out_keeps_its_request) {
  char byte = 0;
  spinwire_request requests[3] = {0};
  size_t index;
  if (rank == 0) {
    OK(spinwire_irecv(core, 1, 1, &byte, 1, &requests[1]));
    OK(spinwire_barrier(core, SPINWIRE_WORLD, &requests[2]));
    OK(spinwire_set_timeout(core, 2 * MILLISECOND));
    for (int at = 1; at < 3; at++) {
      FAILS(ERR_TIMED_OUT, "deadline", spinwire_wait(core, requests[at], NULL));
      AGAIN(spinwire_test(core, requests[at]));
    }
    FAILS(ERR_TIMED_OUT, "deadline", spinwire_wait_any(core, requests, 3, &index));
    FAILS(ERR_ARGUMENT, "revoke", spinwire_cancel(core, requests[2], NULL));
    OK(spinwire_set_timeout(core, SPINWIRE_FOREVER));
    for (size_t next = 2; next > 0; requests[next--] = 0) {
      OK(spinwire_send(core, 1, 0, NULL, 0));
      OK(spinwire_wait_any(core, requests, 3, &index));
      ASSERT(index == next);
      OK(spinwire_test(core, requests[index]));
      OK(spinwire_wait(core, requests[index], NULL));
    }
    ASSERT(byte == 'x');
    FAILS(ERR_ARGUMENT, "no requests", spinwire_wait_any(core, requests, 3, &index));
  } else {
    OK(spinwire_recv(core, 0, 0, NULL, 0, NULL));
    OK(spinwire_barrier(core, SPINWIRE_WORLD, NULL));
    OK(spinwire_recv(core, 0, 0, NULL, 0, NULL));
    OK(spinwire_send(core, 0, 1, "x", 1));
  }
}

JOB(2, a_cancelled_receive_leaves_its_buffer_and_its_message) {
  char first = 0, second = 0;
  spinwire_request receive;
  OK(spinwire_irecv(core, !rank, 1, &first, 1, &receive));
  FAILS(ERR_CANCELLED, "cancelled", spinwire_cancel(core, receive, NULL));
  OK(spinwire_barrier(core, SPINWIRE_WORLD, NULL));
  OK(spinwire_send(core, !rank, 1, "x", 1));
  OK(spinwire_recv(core, !rank, 1, &second, 1, NULL));
  ASSERT(first == 0 && second == 'x');
}

JOB(2, closing_delivers_sends_and_releases_receives) {
  static unsigned char bytes[3][LONG];
  spinwire_request left;
  if (rank == 0) {
    fill(bytes[0], LONG, 7);
    OK(spinwire_isend(core, 1, 1, bytes[0], LONG, &left));
    OK(spinwire_irecv(core, 1, 1, bytes[2], LONG, &left));
  } else {
    OK(spinwire_recv(core, 0, 1, bytes[1], LONG, NULL));
    ASSERT(is_filled(bytes[1], LONG, 7));
  }
}

JOB(2, the_sends_of_nested_batch_scopes_arrive_in_order) {
  OK(spinwire_batch_begin(core));
  OK(spinwire_batch_begin(core));
  for (int number = 0; number < 100; number++) {
    OK(spinwire_send(core, !rank, 1, &number, sizeof number));
  }
  OK(spinwire_batch_end(core));
  OK(spinwire_batch_end(core));
  FAILS(ERR_ARGUMENT, "no batch scope", spinwire_batch_end(core));
  for (int number = 0, received; number < 100; number++) {
    OK(spinwire_recv(core, !rank, 1, &received, sizeof received, NULL));
    ASSERT(received == number);
  }
}
