// Regions, windows and one-sided operations.
#include "harness.h"

JOB(2, a_region_takes_puts_gets_and_atomics_until_it_is_revoked) {
  for (int is_allocated = 0; is_allocated < 2; is_allocated++) {
    const spinwire_rights all = SPINWIRE_MAY_READ | SPINWIRE_MAY_WRITE | SPINWIRE_MAY_UPDATE;
    int64_t own[4] = {0}, *cells = own, got[2], one = 1, old;
    spinwire_region region;
    spinwire_remote remote;
    spinwire_key key, theirs;
    spinwire_request requests[2];
    size_t len;
    if (is_allocated)
      OK(spinwire_region_alloc(core, sizeof own, all, (void **)&cells, &region, &key));
    else OK(spinwire_expose(core, own, sizeof own, all, &region, &key));
    OK(spinwire_send(core, !rank, 0, &key, sizeof key));
    OK(spinwire_recv(core, !rank, 0, &theirs, sizeof theirs, NULL));
    FAILS(ERR_KEY, "key is wrong", spinwire_attach(core, !rank, &key, &remote));
    spinwire_peer peer;
    OK(spinwire_peer_of(core, !rank, &peer));
    if (is_allocated) OK(spinwire_attach(core, !rank, &theirs, &remote));
    else OK(spinwire_attach_peer(core, peer, &theirs, &remote));
    OK(spinwire_remote_len(core, remote, &len));
    ASSERT(len == sizeof own);

    OK(spinwire_put_notify(core, remote, 8, (int64_t[]){5, 6}, 16, 1));
    OK(spinwire_recv(core, !rank, 1, NULL, 0, NULL));
    ASSERT(cells[1] == 5 && cells[2] == 6);
    OK(spinwire_barrier(core, SPINWIRE_WORLD, NULL));
    OK(spinwire_accumulate(core, remote, 8, (int64_t[]){2, 3}, 2, SPINWIRE_I64, SPINWIRE_PRODUCT,
                           NULL));
    OK(spinwire_remote_flush(core, remote));
    OK(spinwire_get(core, remote, 8, got, sizeof got, &requests[0]));
    OK(spinwire_fetch_op(core, remote, 0, &one, &old, SPINWIRE_I64, SPINWIRE_SUM, &requests[1]));
    OK(spinwire_wait_all(core, requests, 2, NULL, NULL));
    ASSERT(got[0] == 10 && got[1] == 18 && old == 0);
    OK(spinwire_compare_swap(core, remote, 0, &one, &got[0], &old, SPINWIRE_I64, NULL));
    ASSERT(old == 1);
    uint16_t halves[2] = {0, 77};
    OK(spinwire_fetch_op(core, remote, 0, &halves[1], &halves[0], SPINWIRE_U16, SPINWIRE_REPLACE,
                         NULL));
    OK(spinwire_fetch_op(core, remote, 0, NULL, &old, SPINWIRE_I64, SPINWIRE_NO_OP, NULL));
    ASSERT(halves[0] == 10 && halves[1] == 77 && old == 77);

    FAILS(ERR_OUT_OF_BOUNDS, "region has 32", spinwire_put(core, remote, 25, &one, 8, NULL));
    OK(spinwire_fetch_op(core, remote, 4, &one, &old, SPINWIRE_I64, SPINWIRE_SUM, &requests[0]));
    FAILS(ERR_MISALIGNED, "multiple of 8", spinwire_wait(core, requests[0], NULL));
    FAILS(ERR_ARGUMENT, "up to 64 bits",
          spinwire_fetch_op(core, remote, 0, got, got, SPINWIRE_LOCATED_I64, SPINWIRE_MAX, NULL));
    FAILS(ERR_ARGUMENT, "`old`",
          spinwire_fetch_op(core, remote, 0, &one, NULL, SPINWIRE_I64, SPINWIRE_SUM, NULL));
    OK(spinwire_flush_remotes(core));
    OK(spinwire_barrier(core, SPINWIRE_WORLD, NULL));
    ASSERT(cells[0] == 77 && cells[3] == 0);

    OK(spinwire_region_revoke(core, region));
    FAILS(ERR_STALE, "revoked", spinwire_region_revoke(core, region));
    OK(spinwire_barrier(core, SPINWIRE_WORLD, NULL));
    FAILS(ERR_KEY, "revoked", spinwire_get(core, remote, 0, got, 8, NULL));
    OK(spinwire_detach(core, remote));
    FAILS(ERR_STALE, "detached", spinwire_remote_flush(core, remote));
  }
}

JOB(1, a_region_gives_only_its_rights) {
  spinwire_region region;
  spinwire_remote remote;
  spinwire_key key;
  char text[] = "kept";
  FAILS(ERR_ARGUMENT, "rights", spinwire_expose(core, text, 4, 0, &region, &key));
  OK(spinwire_expose(core, text, 4, SPINWIRE_MAY_READ, &region, &key));
  OK(spinwire_attach(core, rank, &key, &remote));
  FAILS(ERR_NOT_ALLOWED, "does not allow", spinwire_put(core, remote, 0, "lost", 4, NULL));
  OK(spinwire_region_revoke(core, region));
  ASSERT(!strcmp(text, "kept"));
}

JOB(3, a_window_is_filled_between_fences) {
  // Valgrind does not see what the kernel writes for a peer.
  uint32_t own[3] = {0}, *cells = own;
  spinwire_window window;
  spinwire_remote remote;
  if (rank == 0) OK(spinwire_window_new(core, SPINWIRE_WORLD, own, sizeof own, &window));
  else OK(spinwire_window_alloc(core, SPINWIRE_WORLD, sizeof own, (void **)&cells, &window));
  FAILS(ERR_ARGUMENT, "no member", spinwire_window_at(core, window, 3, &remote));
  for (uint32_t to = 0; to < 3; to++) {
    OK(spinwire_window_at(core, window, to, &remote));
    OK(spinwire_put(core, remote, 4 * rank, &(uint32_t){10 * to + rank}, 4, NULL));
  }
  OK(spinwire_window_fence(core, window));
  for (uint32_t from = 0; from < 3; from++) ASSERT(cells[from] == 10 * rank + from);
  FAILS(ERR_ARGUMENT, "window's", spinwire_detach(core, remote));
  OK(spinwire_window_free(core, window));
  FAILS(ERR_STALE, "detached", spinwire_remote_flush(core, remote));
}
