// Long requests that a service sees first.
#include "harness.h"

enum { LONG = 4 << 20 };

struct store {
  char *room;
  atomic_int admitted, handled, given_back;
};

// The first byte says what to do.
static int32_t admit(void *arg, spinwire_peer peer, const void *head, size_t head_len, size_t len,
                     void **buffer) {
  struct store *store = arg;
  ASSERT(peer != 0 && head_len == 256 && len == LONG);
  store->admitted++;
  if (*(const char *)head == 'o') *buffer = store->room;
  return *(const char *)head == 'r' ? SPINWIRE_ERR_OVERLOADED : *(const char *)head == 'c' ? 99 : 0;
}

static void handle(void *arg, spinwire_core *core, spinwire_incoming call, spinwire_peer peer,
                   const void *request, size_t len) {
  struct store *store = arg;
  bool answer = request == store->room && ((const char *)request)[len - 1] == 'z';
  (void)peer;
  store->handled++;
  OK(spinwire_reply(core, call, &answer, 1));
}

static void give_back(void *arg, void *buffer) {
  struct store *store = arg;
  ASSERT(buffer == store->room);
  store->given_back++;
}

JOB(2, a_long_request_is_refused_or_lands_in_the_programs_buffer) {
  static struct store store;
  char *bytes = calloc(1, LONG);
  if (rank == 0) {
    store.room = bytes;
    OK(spinwire_register_admitting(core, 1, handle, admit, give_back, &store));
    while (store.admitted < 5) OK(spinwire_poll(core));
    // So the last call ends without its handler.
    OK(spinwire_hold_handlers(core));
    OK(spinwire_recv(core, 1, 0, NULL, 0, NULL));
    OK(spinwire_release_handlers(core));
    while (store.given_back < 1) OK(spinwire_poll(core));
    ASSERT(store.handled == 2);
  } else {
    spinwire_peer peer;
    spinwire_request request;
    const void *reply;
    size_t len;
    OK(spinwire_peer_of(core, 0, &peer));
    bytes[LONG - 1] = 'z';
    for (const char *how = "ol"; *how; how++) {
      bytes[0] = *how;
      OK(spinwire_call(core, peer, 1, bytes, LONG, &reply, &len));
      ASSERT(*(const bool *)reply == (*how == 'o'));
    }
    bytes[0] = 'r';
    FAILS(ERR_OVERLOADED, "never ran", spinwire_call(core, peer, 1, bytes, LONG, &reply, &len));
    bytes[0] = 'c';
    FAILS(ERR_HANDLER, "99", spinwire_call(core, peer, 1, bytes, LONG, &reply, &len));
    bytes[0] = 'o';
    OK(spinwire_icall(core, peer, 1, bytes, LONG, NULL, 0, &request));
    while (store.admitted < 5) OK(spinwire_poll(core));
    FAILS(ERR_CANCELLED, "call", spinwire_cancel(core, request, NULL));
    OK(spinwire_send(core, 0, 0, NULL, 0));
  }
  OK(spinwire_barrier(core, SPINWIRE_WORLD, NULL));
  free(bytes);
}
