// Typed messages within groups, and waiting for many requests.
#include "harness.h"

#define ONE(pointer) spinwire_contiguous(pointer, 1, SPINWIRE_I32)

JOB(2, layouts_need_not_agree_between_the_ends) {
  spinwire_group group;
  spinwire_status status;
  OK(spinwire_group_split(core, SPINWIRE_WORLD, 0, -(int64_t)rank, &group));
  // The order is reversed, so the other member's index is this core's rank.
  uint32_t other = rank;
  for (size_t rows = 1; rows < 30000; rows *= 29) {
    double *matrix = malloc(3 * rows * sizeof(double)), *got = calloc(4 * rows, sizeof(double));
    for (size_t at = 0; at < 3 * rows; at++) matrix[at] = (double)(at + rank);
    spinwire_data face = spinwire_subarray(matrix, 2, (size_t[]){rows, 3}, (size_t[]){0, 1},
                                           (size_t[]){rows, 2}, SPINWIRE_F64);
    OK(spinwire_group_sendrecv(core, group, other, 1, face, SPINWIRE_ANY_RANK, 1,
                               spinwire_vector(got, 2 * rows, 1, 2, SPINWIRE_F64), &status));
    ASSERT(status.count == 2 * rows && status.index == other && status.rank == !rank);
    for (size_t at = 0; at < 2 * rows; at++)
      ASSERT(got[2 * at] == (double)(at / 2 * 3 + at % 2 + 1 + !rank) && got[2 * at + 1] == 0);

    // The lists are gone before their requests end.
    spinwire_request requests[2];
    double head = -1;
    spinwire_piece pieces[2] = {{got + 1, 8 * rows}, {got, 8}};
    OK(spinwire_group_irecv(core, group, other, 0x20, 0xf, spinwire_list(pieces, 2, SPINWIRE_F64),
                            0, &requests[0]));
    memcpy(pieces, (spinwire_piece[]){{&head, 8}, {matrix, 8 * rows}}, sizeof pieces);
    OK(spinwire_group_isend(core, group, other, 0x27, spinwire_list(pieces, 2, SPINWIRE_F64), 0,
                            &requests[1]));
    memset(pieces, 0, sizeof pieces);
    spinwire_status statuses[2];
    OK(spinwire_wait_all(core, requests, 2, statuses, NULL));
    ASSERT(requests[0] == 0 && requests[1] == 0 && statuses[0].tag == 0x27);
    ASSERT(statuses[0].count == rows + 1 && got[1] == -1 && got[0] == (double)(rows - 1 + !rank));
    free(matrix), free(got);
  }
  OK(spinwire_group_free(core, group));
}

JOB(2, a_copy_of_a_group_has_its_own_messages_and_claims) {
  spinwire_group copy;
  spinwire_status status;
  spinwire_claim claims[3];
  spinwire_request request;
  int32_t values[3] = {1, 2, 3}, got = 0;
  OK(spinwire_group_dup(core, SPINWIRE_WORLD, &copy));
  OK(spinwire_send(core, !rank, 1, "12345", 5));
  for (int at = 0; at < 3; at++) OK(spinwire_group_send(core, copy, !rank, 1, ONE(&values[at]), 0));
  for (int at = 0; at < 3; at++)
    OK(spinwire_group_probe(core, copy, !rank, 1, 0, SPINWIRE_I16, 0, &status, &claims[at]));
  ASSERT(status.count == 2);
  AGAIN(spinwire_group_probe(core, copy, !rank, SPINWIRE_ANY_TAG, 0, SPINWIRE_U8, SPINWIRE_NO_WAIT,
                             NULL, NULL));
  OK(spinwire_recv_claimed(core, claims[2], ONE(&got), &status));
  ASSERT(got == 3 && status.count == 1);
  OK(spinwire_irecv_claimed(core, claims[0], ONE(&got), &request));
  OK(spinwire_wait(core, request, NULL));
  OK(spinwire_claim_free(core, claims[1]));
  FAILS(ERR_STALE, "claim", spinwire_recv_claimed(core, claims[1], ONE(&got), NULL));
  OK(spinwire_group_recv(core, copy, SPINWIRE_NOBODY, 1, 0, ONE(&got), &status));
  ASSERT(got == 1 && status.count == 0);
  spinwire_data three = spinwire_contiguous(values, 3, SPINWIRE_I32);
  FAILS(ERR_PARTIAL_ELEMENT, "5 bytes",
        spinwire_group_probe(core, SPINWIRE_WORLD, !rank, 1, 0, SPINWIRE_I32, 0, NULL, NULL));
  FAILS(ERR_PARTIAL_ELEMENT, "of 4 bytes",
        spinwire_group_recv(core, SPINWIRE_WORLD, !rank, 1, 0, three, &status));
  ASSERT(status.len == 5 && spinwire_error_rank() == !rank);
  OK(spinwire_barrier(core, copy, NULL));
}

static void echo(void *arg, spinwire_core *core, spinwire_incoming call, spinwire_peer peer,
                 const void *request, size_t len) {
  (void)arg, (void)peer;
  OK(spinwire_reply(core, call, request, len));
}

JOB(2, prepared_requests_and_calls_are_waited_for_together) {
  int32_t out, in, sum;
  char reply[4];
  spinwire_request requests[4];
  spinwire_peer peer;
  size_t indices[4], ended;
  OK(spinwire_register(core, 1, echo, NULL));
  OK(spinwire_peer_of(core, !rank, &peer));
  OK(spinwire_group_irecv(core, SPINWIRE_WORLD, !rank, 0, 0, ONE(&in), SPINWIRE_PREPARE, requests));
  OK(spinwire_group_isend(core, SPINWIRE_WORLD, !rank, 0, ONE(&out),
                          SPINWIRE_PREPARE | SPINWIRE_SYNCHRONOUS, &requests[1]));
  spinwire_collective total = {.kind = SPINWIRE_ALLREDUCE,
                               .input = &out,
                               .output = &sum,
                               .count = 1,
                               .type = SPINWIRE_I32,
                               .op = SPINWIRE_SUM};
  OK(spinwire_launch(core, SPINWIRE_WORLD, &total, SPINWIRE_PREPARE, &requests[2]));
  for (out = 1; out <= 3; out++) {
    for (int at = 0; at < 3; at++) OK(spinwire_start(core, requests[at]));
    FAILS(ERR_ARGUMENT, "running", spinwire_start(core, requests[0]));
    FAILS(ERR_ARGUMENT, "running", spinwire_request_free(core, requests[2]));
    OK(spinwire_icall(core, peer, 1, "hello", (size_t)out + 2, reply, sizeof reply, &requests[3]));
    uint64_t token, seen = 0;
    for (int at = 0; at < 4 && out == 1; at++) OK(spinwire_set_token(core, requests[at], 1u << at));
    for (; seen != 15 && out == 1; seen |= token) OK(spinwire_next_token(core, 0, &token));
    for (ended = 0; ended < 4 && out == 2;)
      OK(spinwire_test_some(core, requests, 4, indices, &ended));
    ASSERT(out != 2 || indices[3] == 3);
    spinwire_status statuses[4];
    spinwire_result outcomes[4], last = out < 3 ? SPINWIRE_OK : SPINWIRE_ERR_TRUNCATED;
    ASSERT(spinwire_wait_all(core, requests, 4, statuses, outcomes) == last);
    ASSERT(outcomes[0] == SPINWIRE_OK && outcomes[3] == last && statuses[3].len == (size_t)out + 2);
    ASSERT(in == out && sum == 2 * out && !memcmp(reply, "hel", 3) && requests[3] == 0);
    OK(spinwire_test_some(core, requests, 4, indices, &ended));
    ASSERT(ended == 0);
    AGAIN(spinwire_next_token(core, SPINWIRE_NO_WAIT, &token));
  }
  OK(spinwire_barrier(core, SPINWIRE_WORLD, &requests[3]));
  OK(spinwire_wait_all(core, requests, 4, NULL, NULL));

  // A synchronous send stays until it is matched, and a wait that times out keeps it.
  OK(spinwire_start(core, requests[1]));
  OK(spinwire_set_timeout(core, 2 * MILLISECOND));
  FAILS(ERR_TIMED_OUT, "deadline", spinwire_wait_all(core, requests, 3, NULL, NULL));
  OK(spinwire_set_timeout(core, SPINWIRE_FOREVER));
  FAILS(ERR_CANCELLED, "cancelled", spinwire_cancel(core, requests[1], NULL));
  for (int at = 0; at < 3; at++) OK(spinwire_request_free(core, requests[at]));
  FAILS(ERR_STALE, "request", spinwire_start(core, requests[0]));
  OK(spinwire_barrier(core, SPINWIRE_WORLD, NULL));
}

JOB(2, closing_delivers_a_list_and_releases_a_strided_receive) {
  static char bytes[3][200000];
  spinwire_request left;
  if (rank == 0) {
    memset(bytes[0], 7, sizeof bytes[0]);
    spinwire_piece halves[] = {{bytes[0], 100000}, {bytes[0] + 100000, 100000}};
    OK(spinwire_group_isend(core, SPINWIRE_WORLD, 1, 0, spinwire_list(halves, 2, SPINWIRE_U8), 0,
                            &left));
    OK(spinwire_group_irecv(core, SPINWIRE_WORLD, 1, 0, 0,
                            spinwire_vector(bytes[2], 9, 1, 9, SPINWIRE_U8), 0, &left));
  } else {
    OK(spinwire_recv(core, 0, 0, bytes[1], sizeof bytes[1], NULL));
    ASSERT(bytes[1][0] == 7 && bytes[1][199999] == 7);
  }
}

JOB(1, a_bad_layout_or_flag_is_refused) {
  int32_t cells[6] = {0};
  size_t two[] = {2, 2}, shape[] = {2, 3};
  struct {
    spinwire_data data;
    const char *words;
  } bad[] = {
      {{0}, "comes from"},
      {spinwire_contiguous(NULL, 1, SPINWIRE_I32), "`data` is NULL"},
      {spinwire_contiguous(cells, 1, 99), "type"},
      {spinwire_contiguous(cells, (size_t)-1, SPINWIRE_I32), "negative"},
      {spinwire_vector(cells, 2, 2, 1, SPINWIRE_I32), "overlap"},
      {spinwire_vector(cells, 2, 1, (size_t)-3, SPINWIRE_I32), "strides"},
      {spinwire_subarray(cells, 2, shape, two, two, SPINWIRE_I32), "within its array"},
      {spinwire_subarray(cells, 5, shape, two, two, SPINWIRE_I32), "1 to 4 axes"},
      {spinwire_subarray(cells, 2, shape, NULL, two, SPINWIRE_I32), "subarray"},
      {spinwire_list(&(spinwire_piece){NULL, 1}, 1, SPINWIRE_I32), "`start` is NULL"},
  };
  for (size_t at = 0; at < sizeof bad / sizeof *bad; at++)
    FAILS(ERR_ARGUMENT, bad[at].words,
          spinwire_group_send(core, SPINWIRE_WORLD, rank, 0, bad[at].data, 0));
  FAILS(ERR_ARGUMENT, "the index is 1",
        spinwire_group_send(core, SPINWIRE_WORLD, 1, 0, ONE(cells), 0));
  FAILS(ERR_ARGUMENT, "`flags`",
        spinwire_group_send(core, SPINWIRE_WORLD, 0, 0, ONE(cells), SPINWIRE_PREPARE));
  FAILS(ERR_ARGUMENT, "receive first",
        spinwire_group_send(core, SPINWIRE_WORLD, 0, 0, ONE(cells), SPINWIRE_SYNCHRONOUS));
}
