// The model's own behaviour, as a verbs program sees it. tools/tests/model_nic.rs runs this.
#include <fcntl.h>
#include <infiniband/verbs.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

#define CHECK(holds) ((holds) ? (void)0 : fail(__LINE__, #holds))

enum { DEPTH = 4, QKEY = 7, LID = 1, GRH = 40, MTU = 4096 };
static struct ibv_pd *pd;
static struct ibv_ah *ah;
static char outbox[MTU], inbox[GRH + MTU];

static void fail(int line, const char *what) {
  fprintf(stderr, "line %d: %s\n", line, what);
  exit(1);
}

static void move_to(struct ibv_qp *qp, enum ibv_qp_state state) {
  struct ibv_qp_attr attr = {.qp_state = state, .port_num = 1, .qkey = QKEY};
  int more = state == IBV_QPS_INIT ? IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY : 0;
  CHECK(!ibv_modify_qp(qp, &attr, IBV_QP_STATE | more));
}

static void start(struct ibv_qp *qp) {
  move_to(qp, IBV_QPS_INIT);
  move_to(qp, IBV_QPS_RTR);
  move_to(qp, IBV_QPS_RTS);
}

static struct ibv_qp *open_qp(void) {
  struct ibv_comp_channel *channel = ibv_create_comp_channel(pd->context);
  CHECK(channel && !fcntl(channel->fd, F_SETFL, O_NONBLOCK));
  struct ibv_cq *cq = ibv_create_cq(pd->context, 2 * DEPTH, channel, channel, 0);
  CHECK(cq);
  struct ibv_qp_init_attr attr = {
      .send_cq = cq, .recv_cq = cq, .qp_type = IBV_QPT_UD, .cap = {DEPTH, DEPTH, 1, 1, 0}};
  struct ibv_qp *qp = ibv_create_qp(pd, &attr);
  CHECK(qp);
  start(qp);
  return qp;
}

static void close_qp(struct ibv_qp *qp) {
  struct ibv_cq *cq = qp->recv_cq;
  struct ibv_comp_channel *channel = cq->channel;
  CHECK(!ibv_destroy_qp(qp) && !ibv_destroy_cq(cq) && !ibv_destroy_comp_channel(channel));
}

static void post_receives(struct ibv_qp *qp, int count) {
  struct ibv_sge piece = {(uintptr_t)inbox, sizeof inbox};
  struct ibv_recv_wr wr = {.sg_list = &piece, .num_sge = 1}, *bad;
  while (count--) CHECK(!ibv_post_recv(qp, &wr, &bad));
}

// The send is signalled, and its completion is left in the queue.
static void post_send(struct ibv_qp *from, struct ibv_qp *to, int flags) {
  struct ibv_sge piece = {(uintptr_t)outbox, MTU};
  struct ibv_send_wr *bad, wr = {.sg_list = &piece,
                                 .num_sge = 1,
                                 .opcode = IBV_WR_SEND,
                                 .send_flags = IBV_SEND_SIGNALED | flags,
                                 .wr.ud = {ah, to->qp_num, QKEY}};
  CHECK(!ibv_post_send(from, &wr, &bad));
}

// Empties the completion queue, and counts the datagrams in it.
static int received(struct ibv_qp *qp) {
  int count = 0;
  for (struct ibv_wc wc; ibv_poll_cq(qp->recv_cq, 1, &wc); count += wc.opcode == IBV_WC_RECV)
    CHECK(wc.status == IBV_WC_SUCCESS);
  return count;
}

// Waits so many milliseconds for an event, and takes it.
static int has_event(struct ibv_qp *qp, int timeout) {
  struct ibv_comp_channel *channel = qp->recv_cq->channel;
  struct ibv_cq *cq;
  void *user;
  if (!poll(&(struct pollfd){channel->fd, POLLIN}, 1, timeout)) return 0;
  CHECK(!ibv_get_cq_event(channel, &cq, &user) && cq == qp->recv_cq && user == channel);
  ibv_ack_cq_events(cq, 1);
  return 1;
}

static void arming_gives_one_event_for_a_later_completion(struct ibv_qp *a, struct ibv_qp *b) {
  post_receives(b, 3);
  post_send(a, b, 0);
  CHECK(!ibv_req_notify_cq(a->send_cq, 0) && !ibv_req_notify_cq(b->recv_cq, 0));
  CHECK(!has_event(a, 0) && !has_event(b, 0));
  post_send(a, b, 0);
  post_send(a, b, 0);
  CHECK(has_event(a, 0) && !has_event(a, 0) && has_event(b, 0) && !has_event(b, 0));
  CHECK(received(b) == 3);
}

static void solicited_only_passes_over_other_datagrams(struct ibv_qp *a, struct ibv_qp *b) {
  post_receives(b, 2);
  CHECK(!ibv_req_notify_cq(b->recv_cq, 1));
  post_send(a, b, 0);
  CHECK(!has_event(b, 0));
  post_send(a, b, IBV_SEND_SOLICITED);
  CHECK(has_event(b, 0) && received(b) == 2);
}

// Each side arms after a random delay, so often just while the other's datagram is being copied.
static void no_wake_up_is_lost_between_processes(struct ibv_qp *a, struct ibv_qp *b) {
  post_receives(a, 1);
  post_receives(b, 1);
  int child = fork(), status;
  CHECK(child >= 0);
  struct ibv_qp *own = child ? a : b, *other = child ? b : a;
  for (int round = 0; round < 20000; round++) {
    if (child) post_send(own, other, 0);
    for (volatile int delay = rand() % 2000; delay--;) {
    }
    for (;;) {
      while (has_event(own, 0)) {
      }
      CHECK(!ibv_req_notify_cq(own->recv_cq, 0));
      if (received(own)) break;
      CHECK(has_event(own, 20000));
    }
    post_receives(own, 1);
    if (!child) post_send(own, other, 0);
  }
  if (!child) _exit(0);
  CHECK(wait(&status) == child && status == 0);
}

static void a_datagram_needs_a_receive_and_the_right_lid(struct ibv_qp *a, struct ibv_qp *b) {
  post_send(a, b, 0);
  post_receives(b, 1);
  struct ibv_ah *right = ah;
  ah = ibv_create_ah(pd, &(struct ibv_ah_attr){.dlid = LID + 1, .port_num = 1});
  post_send(a, b, 0);
  CHECK(!ibv_destroy_ah(ah) && received(b) == 0);
  ah = right;
  post_send(a, b, 0);
  CHECK(received(b) == 1);
}

static void the_error_state_flushes_work_requests(struct ibv_qp *a, struct ibv_qp *b) {
  struct ibv_wc wc[2 * DEPTH];
  post_receives(a, 2);
  CHECK(!ibv_req_notify_cq(a->recv_cq, 1));
  move_to(a, IBV_QPS_ERR);
  post_receives(a, 1);
  post_send(a, b, 0);
  CHECK(has_event(a, 0) && ibv_poll_cq(a->recv_cq, 2 * DEPTH, wc) == 4);
  for (int i = 0; i < 4; i++) CHECK(wc[i].status == IBV_WC_WR_FLUSH_ERR);
}

static void a_reset_takes_back_the_posted_receives(struct ibv_qp *a, struct ibv_qp *b) {
  post_receives(b, DEPTH);
  post_send(a, b, 0);
  move_to(b, IBV_QPS_RESET);
  start(b);
  post_send(a, b, 0);
  CHECK(received(b) == 0);
  post_receives(b, 1);
  post_send(a, b, 0);
  CHECK(received(b) == 1);
}

static void destroyed_queues_are_used_again(struct ibv_qp *a, struct ibv_qp *b) {
  for (int round = 0; round < 2100; round++) {
    struct ibv_qp *fresh = open_qp();
    post_receives(fresh, 2);
    post_send(a, fresh, 0);
    CHECK(received(a) == 0 && received(fresh) == 1);
    close_qp(fresh);
  }
}

static void run(void (*test)(struct ibv_qp *, struct ibv_qp *)) {
  struct ibv_qp *a = open_qp(), *b = open_qp();
  test(a, b);
  close_qp(a);
  close_qp(b);
}

int main(void) {
  pd = ibv_alloc_pd(ibv_open_device(*ibv_get_device_list(NULL)));
  ah = ibv_create_ah(pd, &(struct ibv_ah_attr){.dlid = LID, .port_num = 1});
  run(arming_gives_one_event_for_a_later_completion);
  run(solicited_only_passes_over_other_datagrams);
  run(a_datagram_needs_a_receive_and_the_right_lid);
  run(the_error_state_flushes_work_requests);
  run(a_reset_takes_back_the_posted_receives);
  run(destroyed_queues_are_used_again);
  run(no_wake_up_is_lost_between_processes);
}
