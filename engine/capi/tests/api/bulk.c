// Calls on the program's own memory, deadlines at the handler, and holding handlers off.
#include "harness.h"

#define ECHO SPINWIRE_PROCEDURE(8, 1, 0)
#define COPY SPINWIRE_PROCEDURE(8, 1, 1)
#define HALF 100000

// Replies with the request. If its caller has a deadline, it fails it with the tens of seconds
// left.
static void echo(void *arg, spinwire_core *core, spinwire_incoming call, spinwire_peer peer,
                 const void *request, size_t len) {
  (void)arg, (void)peer;
  uint64_t left;
  OK(spinwire_time_left(core, call, &left));
  if (left != SPINWIRE_FOREVER) {
    OK(spinwire_fail(core, call, (left / MILLISECOND + 9999) / 10000));
    return;
  }
  OK(spinwire_reply(core, call, request, len));
}

static struct {
  char bytes[2 * HALF];
  size_t moved;
} store;

static void on_part(void *arg, spinwire_core *core, spinwire_incoming call,
                    spinwire_result result) {
  size_t len, at = store.moved;
  bool is_writable;
  OK(spinwire_bulk_of(core, call, &len, &is_writable));
  if (result != SPINWIRE_OK || at == sizeof store.bytes) {
    OK(result == SPINWIRE_OK ? spinwire_reply(core, call, &len, sizeof len)
                             : spinwire_fail(core, call, (uint64_t)result));
    return;
  }
  store.moved += HALF;
  OK(is_writable ? spinwire_bulk_write(core, call, at, store.bytes + at, HALF, on_part, arg)
                 : spinwire_bulk_read(core, call, at, store.bytes + at, HALF, on_part, arg));
  FAILS(ERR_ARGUMENT, "is moving", spinwire_reply(core, call, NULL, 0));
}

static void copy(void *arg, spinwire_core *core, spinwire_incoming call, spinwire_peer peer,
                 const void *request, size_t len) {
  (void)peer, (void)request, (void)len;
  store.moved = 0;
  on_part(arg, core, call, SPINWIRE_OK);
}

JOB(2, a_rank_in_a_barrier_serves_pieces_and_bulk) {
  OK(spinwire_register(core, ECHO, echo, NULL));
  OK(spinwire_register(core, COPY, copy, NULL));
  if (rank == 0) {
    static char out[2 * HALF] = "first", back[2 * HALF];
    out[sizeof out - 1] = '!';
    spinwire_peer peer;
    size_t len;
    const void *reply;
    OK(spinwire_peer_of(core, 1, &peer));
    spinwire_piece request[] = {{out, 3}, {NULL, 0}, {out + 3, sizeof out - 3}};
    spinwire_piece room[] = {{back, HALF}, {back + HALF, HALF}};
    OK(spinwire_call_vectored(core, peer, ECHO, request, 3, room, 2, &len));
    ASSERT(len == sizeof out && !memcmp(out, back, len));
    FAILS(ERR_TOO_LARGE, "buffer holds 100000",
          spinwire_call_vectored(core, peer, ECHO, request, 3, room, 1, &len));

    memset(back, 0, sizeof back);
    OK(spinwire_call_with_bulk(core, peer, COPY, NULL, 0, out, sizeof out, false, &reply, &len));
    OK(spinwire_call_with_bulk(core, peer, COPY, NULL, 0, back, sizeof back, true, &reply, &len));
    ASSERT(len == sizeof len && !memcmp(out, back, sizeof out));
    FAILS(ERR_HANDLER, "code",
          spinwire_call_with_bulk(core, peer, COPY, NULL, 0, back, HALF, true, &reply, &len));
    ASSERT(spinwire_error_handler_code() == (uint64_t)SPINWIRE_ERR_OUT_OF_BOUNDS);

    OK(spinwire_set_timeout(core, 60000ull * MILLISECOND));
    FAILS(ERR_HANDLER, "code 6", spinwire_call(core, peer, ECHO, NULL, 0, &reply, &len));
  }
  OK(spinwire_barrier(core, SPINWIRE_WORLD, NULL));
}

JOB(2, handlers_that_are_held_run_after_their_release) {
  OK(spinwire_register(core, ECHO, echo, NULL));
  FAILS(ERR_ARGUMENT, "not being held", spinwire_release_handlers(core));
  if (rank == 1) OK(spinwire_hold_handlers(core));
  OK(spinwire_barrier(core, SPINWIRE_WORLD, NULL));
  if (rank == 0) {
    spinwire_peer peer;
    OK(spinwire_peer_of(core, 1, &peer));
    OK(spinwire_notify(core, peer, ECHO, NULL, 0));
    OK(spinwire_send(core, 1, 0, NULL, 0));
    OK(spinwire_flush(core));
  } else {
    OK(spinwire_recv(core, 0, 0, NULL, 0, NULL));
    ASSERT(counter(core, "calls_served") == 0);
    OK(spinwire_release_handlers(core));
  }
  OK(spinwire_barrier(core, SPINWIRE_WORLD, NULL));
  ASSERT(counter(core, "calls_served") == rank);
}

TEST(a_client_chooses_its_shard) {
  spinwire_core *cores[3];
  spinwire_listener *listener;
  OK(spinwire_listen("127.0.0.1:0", "key", &listener));
  for (uint32_t at = 0; at < 3; at++) cores[at] = open_with("pin", "false");
  for (uint32_t at = 0; at < 2; at++) OK(spinwire_serve_shard(cores[at], listener, at, 2));
  FAILS(ERR_ARGUMENT, "different shards", spinwire_serve_shard(cores[2], listener, 1, 2));
  spinwire_peer peer;
  uint32_t count;
  OK(spinwire_connect_shard(cores[2], spinwire_listener_address(listener), "key", 7, &peer,
                            &count));
  ASSERT(count == 2 && counter(cores[0], "bytes_received") == 0 &&
         counter(cores[1], "bytes_sent") + counter(cores[1], "bytes_received") > 0);
  for (int at = 2; at >= 0; at--) OK(spinwire_close(cores[at]));
  spinwire_listener_free(listener);
}
