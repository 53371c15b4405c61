// The limit for any protocol on an InfiniBand device: a bare 8-byte UD ping-pong between two pinned
// processes, with no header, matching or reliability. It prints the mean one-way time in ns.
#define _GNU_SOURCE
#include <infiniband/verbs.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

enum { DEPTH = 512, SLOT = 64, QKEY = 7, SIGNAL_EVERY = 32, WARMUP = 20000, ROUNDS = 300000 };
static char slots[DEPTH][SLOT];
static struct ibv_qp *qp;
static struct ibv_mr *mr;

static void need(int holds, const char *what) {
  if (!holds) perror(what), exit(1);
}

static double now(void) {
  struct timespec t;
  clock_gettime(CLOCK_MONOTONIC, &t);
  return t.tv_sec * 1e9 + t.tv_nsec;
}

// Returns 0 in the parent and 1 in the child, which take the first two CPUs that are allowed.
static int fork_pinned(void) {
  cpu_set_t cpus;
  need(sched_getaffinity(0, sizeof cpus, &cpus) == 0 && CPU_COUNT(&cpus) > 1, "two CPUs");
  int pid = fork(), cpu = -1;
  need(pid >= 0, "fork");
  for (int left = 1 + !pid; left > 0;) left -= !!CPU_ISSET(++cpu, &cpus);
  CPU_ZERO(&cpus);
  CPU_SET(cpu, &cpus);
  need(sched_setaffinity(0, sizeof cpus, &cpus) == 0, "pin");
  alarm(60);
  return !pid;
}

static void post_receive(uint64_t slot) {
  struct ibv_sge piece = {(uintptr_t)slots[slot], SLOT, mr->lkey};
  struct ibv_recv_wr wr = {.wr_id = slot, .sg_list = &piece, .num_sge = 1}, *bad;
  need(!ibv_post_recv(qp, &wr, &bad), "post_recv");
}

static uint64_t wait_for_datagram(void) {
  for (struct ibv_wc wc;;)
    if (ibv_poll_cq(qp->recv_cq, 1, &wc) == 1 && wc.opcode == IBV_WC_RECV) return wc.wr_id;
}

static void move_to(enum ibv_qp_state state, int mask) {
  struct ibv_qp_attr attr = {.qp_state = state, .port_num = 1, .qkey = QKEY};
  need(!ibv_modify_qp(qp, &attr, IBV_QP_STATE | mask), "modify_qp");
}

// Starts a queue pair on the first port, and returns a handle for that port's own LID.
static struct ibv_ah *open_queue_pair(void) {
  struct ibv_device **devices = ibv_get_device_list(NULL);
  need(devices && *devices, "no device");
  struct ibv_context *context = ibv_open_device(*devices);
  need(!!context, "open_device");
  struct ibv_pd *pd = ibv_alloc_pd(context);
  struct ibv_cq *cq = ibv_create_cq(context, 2 * DEPTH, NULL, NULL, 0);
  need(pd && cq, "protection domain and completion queue");
  struct ibv_qp_init_attr attr = {
      .send_cq = cq, .recv_cq = cq, .qp_type = IBV_QPT_UD, .cap = {DEPTH, DEPTH, 1, 1, 64}};
  mr = ibv_reg_mr(pd, slots, sizeof slots, IBV_ACCESS_LOCAL_WRITE);
  qp = ibv_create_qp(pd, &attr);
  need(qp && mr, "queue pair and memory region");
  move_to(IBV_QPS_INIT, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY);
  move_to(IBV_QPS_RTR, 0);
  move_to(IBV_QPS_RTS, IBV_QP_SQ_PSN);
  for (int slot = 0; slot < DEPTH; slot++) post_receive(slot);
  struct ibv_port_attr port;
  need(!ibv_query_port(context, 1, &port), "query_port");
  return ibv_create_ah(pd, &(struct ibv_ah_attr){.dlid = port.lid, .port_num = 1});
}

int main(void) {
  int pair[2];
  need(!socketpair(AF_UNIX, SOCK_SEQPACKET, 0, pair), "socketpair");
  int child = fork_pinned();
  close(pair[!child]);
  uint64_t word = 0;
  struct ibv_sge piece = {(uintptr_t)&word, sizeof word};
  struct ibv_send_wr wr = {.sg_list = &piece, .num_sge = 1, .opcode = IBV_WR_SEND}, *bad;
  wr.wr.ud.ah = open_queue_pair();
  wr.wr.ud.remote_qkey = QKEY;
  need(!!wr.wr.ud.ah, "create_ah");
  need(write(pair[child], &qp->qp_num, 4) == 4 && read(pair[child], &wr.wr.ud.remote_qpn, 4) == 4,
       "exchange");

  double start = 0;
  uint64_t slot = child ? wait_for_datagram() : DEPTH;
  for (int round = -WARMUP; round < ROUNDS; round++) {
    if (!round) start = now();
    wr.send_flags = IBV_SEND_INLINE | (round % SIGNAL_EVERY ? 0 : IBV_SEND_SIGNALED);
    need(!ibv_post_send(qp, &wr, &bad), "post_send");
    if (slot < DEPTH) post_receive(slot);
    if (!child || round < ROUNDS - 1) slot = wait_for_datagram();
  }
  if (child) return 0;
  printf("%.1f\n", (now() - start) / ROUNDS / 2);
  wait(NULL);
}
