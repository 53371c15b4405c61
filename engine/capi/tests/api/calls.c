// Calls, their callbacks, and sleeping.
#include "harness.h"

#include <poll.h>
#include <sched.h>

#define ECHO SPINWIRE_PROCEDURE(7, 1, 0)
#define MOOD SPINWIRE_PROCEDURE(7, 1, 1)

static void echo(void *arg, spinwire_core *core, spinwire_incoming call, spinwire_peer peer,
                 const void *request, size_t len) {
  (void)arg, (void)peer;
  FAILS(ERR_IN_CALLBACK, "middle of a call", spinwire_poll(core));
  OK(spinwire_reply(core, call, request, len));
  FAILS(ERR_STALE, "answered", spinwire_reply(core, call, request, len));
}

// Does what the request's first letter says.
static void obey(void *held, spinwire_core *core, spinwire_incoming call, spinwire_peer peer,
                 const void *request, size_t len) {
  (void)peer, (void)len;
  char order = *(const char *)request;
  if (order == 'f') OK(spinwire_fail(core, call, 404));
  if (order == 'r') OK(spinwire_refuse(core, call));
  if (order == 'd') OK(spinwire_defer(core, *(spinwire_incoming *)held = call));
}

static void serve_until_told(spinwire_core *core) {
  while (spinwire_try_probe(core, 0, 0, NULL) == SPINWIRE_AGAIN) sched_yield();
  OK(spinwire_recv(core, 0, 0, NULL, 0, NULL));
}

static spinwire_result ask(spinwire_core *core, spinwire_peer peer, spinwire_procedure procedure,
                           const char *request) {
  const void *reply;
  size_t len;
  return spinwire_call(core, peer, procedure, request, strlen(request), &reply, &len);
}

JOB(2, a_call_gets_its_reply_or_the_reason_for_none) {
  OK(spinwire_register(core, ECHO, echo, NULL));
  OK(spinwire_register(core, MOOD, obey, NULL));
  OK(spinwire_register(core, MOOD + 1, echo, NULL));
  OK(spinwire_register(core, MOOD + 1, NULL, NULL));
  OK(spinwire_barrier(core, SPINWIRE_WORLD, NULL));
  if (rank == 1) {
    serve_until_told(core);
    return;
  }
  spinwire_peer peer;
  OK(spinwire_peer_of(core, 1, &peer));
  static char text[100000] = "start";
  text[sizeof text - 1] = '!';
  const void *reply = text;
  // Each reply is the next request.
  for (size_t len = sizeof text, got; len > 0; len /= 30) {
    OK(spinwire_call(core, peer, ECHO, reply, len, &reply, &got));
    ASSERT(got == len && !memcmp(reply, text, len));
  }
  FAILS(ERR_HANDLER, "404", ask(core, peer, MOOD, "fail"));
  ASSERT(spinwire_error_handler_code() == 404 && spinwire_error_may_have_run());
  FAILS(ERR_OVERLOADED, "never ran", ask(core, peer, MOOD, "refuse"));
  ASSERT(spinwire_error_handler_code() == 0 && !spinwire_error_may_have_run());
  FAILS(ERR_HANDLER, "no answer", ask(core, peer, MOOD, "ignore"));
  FAILS(ERR_NO_PROCEDURE, "method", ask(core, peer, MOOD + 1, ""));
  FAILS(ERR_NO_PROCEDURE, "version", ask(core, peer, SPINWIRE_PROCEDURE(7, 2, 0), ""));
  OK(spinwire_notify(core, peer, MOOD, "ignore", 6));
  OK(spinwire_flush(core));
  OK(spinwire_send(core, 1, 0, NULL, 0));
}

struct ending {
  int times;
  spinwire_result result;
  char reply[8];
};

static void note(void *arg, spinwire_core *core, spinwire_result result, const void *reply,
                 size_t len) {
  (void)core;
  struct ending *ending = arg;
  *ending = (struct ending){ending->times + 1, result, ""};
  memcpy(ending->reply, reply, len);
}

static void pass_back(void *call, spinwire_core *core, spinwire_result result, const void *reply,
                      size_t len) {
  OK(result);
  OK(spinwire_reply(core, *(spinwire_incoming *)call, reply, len));
}

// Has the caller echo its own request, and answers with that.
static void call_back(void *held, spinwire_core *core, spinwire_incoming call, spinwire_peer peer,
                      const void *request, size_t len) {
  OK(spinwire_defer(core, *(spinwire_incoming *)held = call));
  OK(spinwire_start_call(core, peer, ECHO, request, len, pass_back, held, NULL));
}

static spinwire_event last_event;

static void on_event(void *arg, spinwire_core *core, spinwire_peer peer, spinwire_event event,
                     const char *reason) {
  (void)core;
  ASSERT((event == SPINWIRE_PEER_JOINED) == !*reason);
  *(spinwire_peer *)arg = peer;
  last_event = event;
}

// One thread has both cores, and sleeps on their descriptors until something holds.
#define UNTIL(holds)                                                                               \
  while (spinwire_poll(service), spinwire_poll(client), !(holds)) sleep_on(service, client)

static void sleep_on(spinwire_core *one, spinwire_core *other) {
  struct pollfd both[2] = {{.events = POLLIN}, {.events = POLLIN}};
  OK(spinwire_descriptor(one, &both[0].fd));
  OK(spinwire_descriptor(other, &both[1].fd));
  if (spinwire_arm(one) == SPINWIRE_OK && spinwire_arm(other) == SPINWIRE_OK)
    ASSERT(poll(both, 2, 60000) > 0);
}

TEST(a_service_defers_calls_back_drains_and_hears_of_its_clients) {
  spinwire_core *service = open_with("idle", "sleep"), *client = open_with("idle", "sleep");
  spinwire_listener *listener;
  spinwire_peer peer, guest = 0;
  spinwire_incoming held = 0;
  spinwire_outgoing call;
  struct ending ends[5] = {0};
  OK(spinwire_listen("127.0.0.1:0", "secret", &listener));
  OK(spinwire_register(service, MOOD, obey, &held));
  OK(spinwire_register(service, ECHO, call_back, &held));
  OK(spinwire_register(client, ECHO, echo, NULL));
  OK(spinwire_watch_peers(service, on_event, &guest));
  OK(spinwire_serve(service, listener));
  const char *address = spinwire_listener_address(listener);
  FAILS(ERR_UNREACHABLE, "another key", spinwire_connect(client, address, "wrong", &peer));
  OK(spinwire_connect(client, address, "secret", &peer));
  spinwire_listener_free(listener);

  OK(spinwire_start_call(client, peer, ECHO, "there", 5, note, &ends[0], &call));
  UNTIL(ends[0].times);
  ASSERT(!strcmp(ends[0].reply, "there") && last_event == SPINWIRE_PEER_JOINED && guest);
  FAILS(ERR_STALE, "has ended", spinwire_cancel_call(client, call));

  held = 0;
  OK(spinwire_start_call(client, peer, MOOD, "defer", 5, note, &ends[1], &call));
  UNTIL(held);
  OK(spinwire_check_wanted(service, held));
  OK(spinwire_cancel_call(client, call));
  UNTIL(ends[1].times && spinwire_check_wanted(service, held) == SPINWIRE_ERR_CANCELLED);
  OK(spinwire_reply(service, held, "late", 4));

  held = 0;
  OK(spinwire_start_call(client, peer, MOOD, "defer", 5, note, &ends[2], NULL));
  UNTIL(held);
  AGAIN(spinwire_drain(service));
  OK(spinwire_start_call(client, peer, MOOD, "defer", 5, note, &ends[3], NULL));
  UNTIL(ends[3].times);
  OK(spinwire_reply(service, held, "done", 4));
  UNTIL(ends[2].times && spinwire_drain(service) == SPINWIRE_OK);
  ASSERT(!strcmp(ends[2].reply, "done"));

  OK(spinwire_disconnect(service, guest));
  UNTIL(last_event == SPINWIRE_PEER_LEFT);
  OK(spinwire_start_call(client, peer, MOOD, "defer", 5, note, &ends[4], NULL));
  // A callback's error, or an empty poll, does not replace that of the last call that failed.
  FAILS(ERR_STALE, "has ended", spinwire_cancel_call(client, call));
  const char *message = spinwire_error_message();
  AGAIN(spinwire_try_probe(service, 0, 0, NULL));
  OK(spinwire_close(client));
  ASSERT(message == spinwire_error_message() && strstr(message, "has ended"));
  OK(spinwire_close(service));
  spinwire_result results[] = {SPINWIRE_OK, SPINWIRE_ERR_CANCELLED, SPINWIRE_OK,
                               SPINWIRE_ERR_DRAINING, SPINWIRE_ERR_CANCELLED};
  for (int at = 0; at < 5; at++) ASSERT(ends[at].times == 1 && ends[at].result == results[at]);
}
