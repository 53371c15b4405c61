// What a caller can get wrong gives an error, and leaves the core usable.
#include "harness.h"

#include <sys/wait.h>
#include <unistd.h>

TEST(a_null_pointer_is_named) {
  spinwire_core *core = open_with("cores", "1");
  spinwire_request request = 1;
  spinwire_peer peer;
  spinwire_sender *sender;
  uint64_t number;
  void *pointer;
  FAILS(ERR_ARGUMENT, "`core` is NULL", spinwire_open(NULL, NULL));
  FAILS(ERR_ARGUMENT, "`core` is NULL", spinwire_close(NULL));
  FAILS(ERR_ARGUMENT, "`core` is NULL", spinwire_send(NULL, 0, 0, "", 0));
  FAILS(ERR_ARGUMENT, "`core` is NULL", spinwire_reply(NULL, 1, "", 0));
  FAILS(ERR_ARGUMENT, "`core` is NULL", spinwire_wake(NULL));
  FAILS(ERR_ARGUMENT, "`config` is NULL", spinwire_config_set(NULL, "cores", "1"));
  FAILS(ERR_ARGUMENT, "`job` is NULL", spinwire_join(NULL, NULL, NULL));
  FAILS(ERR_ARGUMENT, "`data` is NULL", spinwire_send(core, 0, 0, NULL, 1));
  FAILS(ERR_ARGUMENT, "`buffer` is NULL", spinwire_irecv(core, 0, 0, NULL, 1, &request));
  ASSERT(request == 0);
  FAILS(ERR_ARGUMENT, "`request` is NULL", spinwire_isend(core, 0, 0, "", 0, NULL));
  FAILS(ERR_ARGUMENT, "`name` is NULL", spinwire_counter(core, NULL, &number));
  FAILS(ERR_ARGUMENT, "`key` is NULL", spinwire_connect(core, "127.0.0.1:1", NULL, &peer));
  FAILS(ERR_ARGUMENT, "`listener` is NULL", spinwire_serve(core, NULL));
  FAILS(ERR_ARGUMENT, "`receiver` is NULL", spinwire_ring_new(1, NULL, &sender, NULL));
  FAILS(ERR_ARGUMENT, "`receiver` is NULL", spinwire_ring_recv(NULL, &pointer));
  ASSERT(spinwire_size(NULL) == 0 && spinwire_rank(NULL) == SPINWIRE_ANY_RANK);
  spinwire_config_free(NULL);
  spinwire_job_free(NULL);
  spinwire_listener_free(NULL);
  spinwire_sender_free(NULL);
  spinwire_receiver_free(NULL);

  OK(spinwire_send(core, 0, 0, NULL, 0));
  OK(spinwire_recv(core, 0, 0, NULL, 0, NULL));
  ASSERT(counter(core, "messages_sent") == 1);
  OK(spinwire_close(core));
}

TEST(an_argument_that_makes_no_sense_is_refused) {
  spinwire_core *core = open_with("cores", "1");
  uint64_t number;
  FAILS(ERR_ARGUMENT, "there is no rank 1", spinwire_send(core, 1, 0, "", 0));
  FAILS(ERR_ARGUMENT, "SPINWIRE_ANY_TAG", spinwire_send(core, 0, SPINWIRE_ANY_TAG, "", 0));
  FAILS(ERR_ARGUMENT, "negative", spinwire_send(core, 0, 0, "", (size_t)-1));
  FAILS(ERR_ARGUMENT, "no counter \"a\\nb\"", spinwire_counter(core, "a\nb", &number));
  FAILS(ERR_ARGUMENT, "not UTF-8", spinwire_counter(core, "\xff", &number));
  FAILS(ERR_ARGUMENT, "spinwire_alloc()", spinwire_free(core, &number));
  FAILS(ERR_ARGUMENT, "cannot be freed", spinwire_group_free(core, SPINWIRE_WORLD));
  FAILS(ERR_CLOSED, "never ran", spinwire_call(core, 12345, 0, "", 0, &(const void *){0}, &number));
  FAILS(ERR_DEADLOCK, "no other core", spinwire_recv(core, 0, 0, NULL, 0, NULL));
  OK(spinwire_close(core));
}

TEST(a_request_that_has_ended_or_is_another_cores_is_stale) {
  spinwire_core *core = open_with("cores", "1"), *other = open_with("cores", "1");
  spinwire_request old, young, foreign;
  size_t index;
  OK(spinwire_isend(core, 0, 0, "a", 1, &old));
  OK(spinwire_wait(core, old, NULL));
  OK(spinwire_isend(core, 0, 0, "b", 1, &young));
  OK(spinwire_isend(other, 0, 0, "c", 1, &foreign));
  for (spinwire_request *it = (spinwire_request[]){old, foreign, 1, -1ull, 0};; it++) {
    FAILS(ERR_STALE, "has ended", spinwire_wait(core, *it, NULL));
    FAILS(ERR_STALE, "has ended", spinwire_test(core, *it));
    FAILS(ERR_STALE, "has ended", spinwire_cancel(core, *it, NULL));
    if (!*it) break;
    FAILS(ERR_STALE, "has ended", spinwire_wait_any(core, (uint64_t[]){young, *it}, 2, &index));
  }
  FAILS(ERR_STALE, "group", spinwire_barrier(core, young, NULL));
  FAILS(ERR_STALE, "answered", spinwire_reply(core, young, "", 0));
  OK(spinwire_wait(core, young, NULL));
  OK(spinwire_close(other));
  OK(spinwire_close(core));
}

static void *intrude(void *core) {
  FAILS(ERR_WRONG_THREAD, "another thread", spinwire_poll(core));
  FAILS(ERR_WRONG_THREAD, "another thread", spinwire_send(core, 0, 0, "", 0));
  FAILS(ERR_WRONG_THREAD, "another thread", spinwire_barrier(core, SPINWIRE_WORLD, NULL));
  FAILS(ERR_WRONG_THREAD, "another thread", spinwire_reply(core, 1, "", 0));
  FAILS(ERR_WRONG_THREAD, "another thread", spinwire_set_timeout(core, 0));
  FAILS(ERR_WRONG_THREAD, "another thread", spinwire_close(core));
  ASSERT(spinwire_size(core) == 1 && counter(core, "messages_sent") == 0);
  OK(spinwire_wake(core));
  return NULL;
}

static void *take_over(void *core) {
  OK(spinwire_take_over(core));
  OK(spinwire_send(core, 0, 0, "", 0));
  return NULL;
}

static void *fail_to_take_over(void *core) {
  FAILS(ERR_WRONG_THREAD, "pinned", spinwire_take_over(core));
  return NULL;
}

TEST(another_thread_is_refused_until_it_takes_over) {
  spinwire_core *core = open_with("cores", "1");
  on_another_thread(intrude, core);
  on_another_thread(take_over, core);
  FAILS(ERR_WRONG_THREAD, "another thread", spinwire_poll(core));
  OK(spinwire_take_over(core));
  OK(spinwire_recv(core, 0, 0, NULL, 0, NULL));
  OK(spinwire_close(core));

  core = open_with("pin", "true");
  on_another_thread(fail_to_take_over, core);
  OK(spinwire_close(core));
}

static int reentries;

static void reenter(void *core) {
  FAILS(ERR_IN_CALLBACK, "middle of a call", spinwire_poll(core));
  FAILS(ERR_IN_CALLBACK, "middle of a call", spinwire_reply(core, 1, "", 0));
  FAILS(ERR_IN_CALLBACK, "middle of a call", spinwire_close(core));
  reentries++;
}

TEST(a_hook_runs_but_cannot_enter_its_core) {
  spinwire_core *core = open_with("cores", "1");
  OK(spinwire_while_waiting(core, reenter, core));
  OK(spinwire_set_timeout(core, MILLISECOND));
  while (!reentries) FAILS(ERR_TIMED_OUT, "deadline", spinwire_probe(core, 0, 0, NULL));
  OK(spinwire_while_waiting(core, NULL, NULL));
  reentries = 0;
  FAILS(ERR_TIMED_OUT, "deadline", spinwire_probe(core, 0, 0, NULL));
  ASSERT(!reentries);
  OK(spinwire_close(core));
}

TEST(a_forked_child_cannot_use_a_core) {
  spinwire_core *core = open_with("cores", "1");
  int status;
  pid_t child = fork();
  if (child == 0) {
    FAILS(ERR_WRONG_THREAD, "forked from", spinwire_send(core, 0, 0, "", 0));
    OK(spinwire_close(core));
    // Unlike an exit, this is no occasion for a check of leaks.
    execl("/bin/true", "true", (char *)NULL);
    _exit(1);
  }
  ASSERT(waitpid(child, &status, 0) == child && status == 0);
  OK(spinwire_close(core));
}
