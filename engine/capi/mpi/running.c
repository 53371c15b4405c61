// Seeing a collective to its end: in the call, or behind a generalised request of MPI's.
//
// MPI cannot poll such a request, so its waits and tests are wrapped. While a rank is in any other
// call, the progress thread moves the collective along.
#include "layer.h"

#include <stdlib.h>

// Calls that never have to wait would otherwise starve MPI's traffic for as long as they go on.
enum { PROGRESS_EVERY = 64 };

struct pending {
  struct task task;
  struct buffers buffers;
  MPI_Request request;
  int code;
  struct pending *next;
};

// Those that have not ended, under the core's lock. The count also has those that are being
// completed.
static struct pending *running;
static atomic_int unfinished;

static enum outcome release(struct task *task, enum outcome outcome) {
  if (!task->buffers) return outcome;
  release_staged(&task->buffers->input);
  release_staged(&task->buffers->output);
  return outcome;
}

enum outcome give_up(struct task *task, const char *why) {
  lock_core();
  spinwire.group_revoke(layer.core, task->route->group);
  unlock_core();
  return release(task, fail(task->call, "%s", why));
}

// The error's message is this thread's own.
static enum outcome finish(struct task *task, spinwire_result result) {
  if (result == SPINWIRE_OK && !task->buffers) return DONE;
  const char *why =
      result == SPINWIRE_OK ? unstage(&task->buffers->output) : spinwire.error_message();
  const char *hint = task->call == CALL_Alltoall && result == SPINWIRE_ERR_MISMATCH
                         ? "; one with long blocks would show as allreduce(3 i64, Max)"
                         : "";
  return release(task, why ? fail(task->call, "%s%s", why, hint) : DONE);
}

// A thread must not wait while it has the core: another's collective may be the one that a peer
// needs first.
spinwire_request *begin_task(struct task *task) {
  lock_core();
  return task->request || layer.is_multiple ? &task->started : NULL;
}

static spinwire_result await(spinwire_request request) {
  for (;; progress(NULL)) {
    lock_core();
    spinwire_result result = spinwire.test(layer.core, request);
    if (result == SPINWIRE_OK) result = spinwire.wait(layer.core, request, NULL);
    unlock_core();
    if (result != SPINWIRE_AGAIN) return result;
  }
}

static int on_query(void *pending, MPI_Status *status) {
  PMPI_Status_set_elements(status, MPI_BYTE, 0);
  PMPI_Status_set_cancelled(status, false);
  status->MPI_SOURCE = MPI_ANY_SOURCE;
  status->MPI_TAG = MPI_ANY_TAG;
  return ((struct pending *)pending)->code;
}

static int on_free(void *pending) { return free(pending), MPI_SUCCESS; }

// No collective can be cancelled.
static int on_cancel(void *pending, int has_ended) {
  return (void)pending, (void)has_ended, MPI_SUCCESS;
}

static enum outcome leave_running(struct task *task) {
  struct pending *pending = malloc(sizeof *pending);
  if (pending) *pending = (struct pending){.task = *task};
  if (!pending || PMPI_Grequest_start(on_query, on_free, on_cancel, pending, &pending->request) !=
                      MPI_SUCCESS) {
    free(pending);
    *task->request = MPI_REQUEST_NULL;
    return finish(task, await(task->started));
  }
  if (task->buffers) pending->buffers = *task->buffers, pending->task.buffers = &pending->buffers;
  *task->request = pending->request;
  unfinished++;
  lock_core();
  pending->next = running;
  running = pending;
  unlock_core();
  return DONE;
}

enum outcome end_task(struct task *task, spinwire_result result) {
  static unsigned taken;
  bool starves_mpi = ++taken % PROGRESS_EVERY == 0;
  unlock_core();
  if (result == SPINWIRE_OK && task->request) return leave_running(task);
  enum outcome outcome =
      finish(task, result == SPINWIRE_OK && layer.is_multiple ? await(task->started) : result);
  if (starves_mpi) progress(NULL);
  return outcome;
}

// Takes out the first that has ended.
static struct pending *next_ended(spinwire_result *result) {
  lock_core();
  struct pending **place = &running;
  while (*place && spinwire.test(layer.core, (*place)->task.started) == SPINWIRE_AGAIN)
    place = &(*place)->next;
  struct pending *ended = *place;
  if (ended) {
    *place = ended->next;
    *result = spinwire.wait(layer.core, ended->task.started, NULL);
  }
  unlock_core();
  return ended;
}

bool poll_requests(void) {
  if (unfinished == 0 || !layer.core) return false;
  spinwire_result result;
  for (struct pending *ended; (ended = next_ended(&result)); unfinished--) {
    ended->code = finish(&ended->task, result) == DONE ? MPI_SUCCESS : MPI_ERR_OTHER;
    PMPI_Grequest_complete(ended->request);
  }
  return unfinished > 0;
}
