// Rings between threads.
#include "harness.h"

static void discard(void *count) { ++*(int *)count; }

TEST(a_ring_hands_back_or_discards_what_it_cannot_deliver) {
  spinwire_sender *sender;
  spinwire_receiver *receiver;
  int discarded[4] = {0};
  void *value;
  FAILS(ERR_ARGUMENT, "at least one", spinwire_ring_new(0, NULL, &sender, &receiver));
  OK(spinwire_ring_new(2, discard, &sender, &receiver));
  AGAIN(spinwire_ring_try_recv(receiver, &value));
  OK(spinwire_ring_try_send(sender, &discarded[0]));
  OK(spinwire_ring_try_send(sender, &discarded[1]));
  AGAIN(spinwire_ring_try_send(sender, &discarded[2]));
  OK(spinwire_ring_try_recv(receiver, &value));
  spinwire_receiver_free(receiver);
  FAILS(ERR_CLOSED, "other end", spinwire_ring_send(sender, &discarded[3]));
  spinwire_sender_free(sender);
  ASSERT(value == &discarded[0] && !memcmp(discarded, (int[]){0, 1, 0, 0}, sizeof discarded));
}

static char values[200];

static void *produce(void *sender) {
  for (size_t at = 0; at < sizeof values; at++) OK(spinwire_ring_send(sender, &values[at]));
  spinwire_sender_free(sender);
  return NULL;
}

static void *consume(void *receiver) {
  char *next = values;
  for (void *value; spinwire_ring_recv(receiver, &value) == SPINWIRE_OK;) ASSERT(value == next++);
  ASSERT(next == values + sizeof values);
  spinwire_receiver_free(receiver);
  return NULL;
}

TEST(both_ends_of_a_ring_wake_a_sleeping_core) {
  spinwire_core *core = open_with("idle", "sleep");
  spinwire_sender *first, *onward;
  spinwire_receiver *inbox, *last;
  pthread_t threads[2];
  OK(spinwire_ring_new(1, NULL, &first, &inbox));
  OK(spinwire_ring_new(1, NULL, &onward, &last));
  OK(spinwire_receiver_wakes(inbox, core));
  OK(spinwire_sender_wakes(onward, core));
  ASSERT(pthread_create(&threads[0], NULL, produce, first) == 0);
  ASSERT(pthread_create(&threads[1], NULL, consume, last) == 0);
  void *value;
  for (spinwire_result got; (got = spinwire_ring_try_recv(inbox, &value)) != SPINWIRE_ERR_CLOSED;) {
    if (got == SPINWIRE_AGAIN) OK(spinwire_idle(core));
    else
      while (spinwire_ring_try_send(onward, value) == SPINWIRE_AGAIN) OK(spinwire_idle(core));
  }
  spinwire_receiver_free(inbox);
  spinwire_sender_free(onward);
  for (int at = 0; at < 2; at++) pthread_join(threads[at], NULL);
  OK(spinwire_close(core));
}
