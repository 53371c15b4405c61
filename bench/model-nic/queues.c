// Making, changing and destroying queue pairs and completion queues.
#include "model.h"

#include <sys/mman.h>

static uint32_t power_of_two(uint32_t least) {
  uint32_t power = 1;
  while (power < least) power *= 2;
  return power;
}

// Takes a free slot of a shared table, or returns -1. Slots go round, so that what is still sent
// to a destroyed queue pair rarely finds another.
static int allocate(_Atomic bool *is_used, uint32_t count, _Atomic uint32_t *next) {
  for (uint32_t tries = 0; tries < count; tries++) {
    uint32_t slot = (*next)++ % count;
    if (!atomic_exchange(&is_used[slot], true)) return slot;
  }
  return -1;
}

struct ibv_cq *ibv_create_cq(struct ibv_context *context, int entries, void *user,
                             struct ibv_comp_channel *channel, int vector) {
  if (entries < 1 || entries > MAX_CQE) return refuse(EINVAL);
  uint32_t room = power_of_two(entries);
  struct cq *cq = calloc(1, sizeof *cq + room * sizeof(struct completion));
  int notifier =
      cq ? allocate(wire->notifier_is_used, COMPLETION_QUEUES, &wire->next_notifier) : -1;
  if (notifier < 0) {
    free(cq);
    return refuse(ENOMEM);
  }
  cq->base = (struct ibv_cq){.context = context,
                             .channel = channel,
                             .cq_context = user,
                             .cqe = room,
                             .mutex = PTHREAD_MUTEX_INITIALIZER,
                             .cond = PTHREAD_COND_INITIALIZER};
  cq->mask = room - 1;
  cq->notifier = notifier;
  if (channel) attach_to_channel(cq);
  return &cq->base;
}

int ibv_destroy_cq(struct ibv_cq *base) {
  struct cq *cq = (struct cq *)base;
  if (cq->receiver_count) return EBUSY;
  if (base->channel) detach_from_channel(cq);
  wire->notifier_is_used[cq->notifier] = false;
  free(cq);
  return 0;
}

static bool is_within_limits(const struct ibv_qp_cap *cap, const struct card *card) {
  return cap->max_inline_data <= MAX_INLINE && cap->max_send_wr <= DEPTH &&
         cap->max_recv_wr <= (uint32_t)card->depth &&
         cap->max_send_sge <= (uint32_t)card->max_sge &&
         cap->max_recv_sge <= (uint32_t)card->max_sge;
}

struct ibv_qp *ibv_create_qp(struct ibv_pd *pd, struct ibv_qp_init_attr *attr) {
  struct card *card = card_of(pd->context);
  struct cq *cq = (struct cq *)attr->recv_cq;
  if (attr->qp_type != IBV_QPT_UD || attr->srq) return refuse(EOPNOTSUPP);
  if (!is_within_limits(&attr->cap, card)) return refuse(EINVAL);
  if (cq->receiver_count == QPS_PER_CQ) return refuse(ENOMEM);
  uint32_t depth = power_of_two(attr->cap.max_recv_wr);
  size_t stride = sizeof(struct receive) + attr->cap.max_recv_sge * sizeof(struct ibv_sge);
  struct qp *qp = calloc(1, sizeof *qp);
  char *receives = calloc(depth, stride);
  int number = qp && receives ? allocate(wire->ring_is_used, QUEUE_PAIRS, &wire->next_ring) : -1;
  if (number < 0) {
    free(qp);
    free(receives);
    return refuse(ENOMEM);
  }
  struct ring *ring = &wire->rings[number];
  ring->mask = depth - 1;
  ring->lid = card->lid;
  ring->net = card->net;
  ring->notifier = cq->notifier;
  ring->armed = cq->armed;
  memset(ring->entries, 0, depth * sizeof(struct entry));
  qp->base = (struct ibv_qp){.context = pd->context,
                             .qp_context = attr->qp_context,
                             .pd = pd,
                             .send_cq = attr->send_cq,
                             .recv_cq = attr->recv_cq,
                             .qp_num = FIRST_QP + number,
                             .qp_type = IBV_QPT_UD};
  qp->cap = attr->cap;
  qp->card = card;
  qp->ring = ring;
  qp->receives = receives;
  qp->stride = stride;
  qp->posted = qp->taken = ring->posted;
  qp->signals_all = attr->sq_sig_all;
  cq->receivers[cq->receiver_count++] = qp;
  return &qp->base;
}

static void forget_completions(struct ibv_cq *base, struct qp *qp) {
  struct cq *cq = (struct cq *)base;
  for (uint32_t at = cq->head; at != cq->tail; at++)
    if (cq->completions[at & cq->mask].qp == qp) cq->completions[at & cq->mask].qp = NULL;
}

// Drops all work requests and completions. Senders may know of the receives that were posted, so
// those count as claimed.
static void reset(struct qp *qp) {
  qp->ring->is_open = false;
  wait_for_senders(qp);
  qp->ring->claimed = qp->taken = qp->posted;
  qp->sends_done = qp->sends;
  forget_completions(qp->base.send_cq, qp);
  forget_completions(qp->base.recv_cq, qp);
}

int ibv_modify_qp(struct ibv_qp *base, struct ibv_qp_attr *attr, int mask) {
  struct qp *qp = (struct qp *)base;
  if (mask & IBV_QP_PKEY_INDEX && attr->pkey_index >= PKEYS) return EINVAL;
  if (mask & IBV_QP_PKEY_INDEX) qp->ring->pkey = qp->card->pkeys[attr->pkey_index];
  if (mask & IBV_QP_QKEY) qp->ring->qkey = attr->qkey;
  if (mask & IBV_QP_STATE) base->state = attr->qp_state;
  qp->ring->is_open = base->state == IBV_QPS_RTR || base->state == IBV_QPS_RTS;
  if (base->state == IBV_QPS_RESET) reset(qp);
  if (base->state == IBV_QPS_ERR) {
    wait_for_senders(qp);
    flush_receives(qp);
  }
  return 0;
}

int ibv_query_qp(struct ibv_qp *base, struct ibv_qp_attr *attr, int mask,
                 struct ibv_qp_init_attr *init) {
  struct qp *qp = (struct qp *)base;
  *attr = (struct ibv_qp_attr){
      .qp_state = base->state, .qkey = qp->ring->qkey, .cap = qp->cap, .port_num = 1};
  *init = (struct ibv_qp_init_attr){
      .send_cq = base->send_cq, .recv_cq = base->recv_cq, .cap = qp->cap, .qp_type = IBV_QPT_UD};
  return 0;
}

int ibv_destroy_qp(struct ibv_qp *base) {
  struct qp *qp = (struct qp *)base;
  struct cq *cq = (struct cq *)base->recv_cq;
  reset(qp);
  wire->sent[qp->card->index] += qp->sends;
  for (int i = 0; i < cq->receiver_count; i++)
    if (cq->receivers[i] == qp) cq->receivers[i] = cq->receivers[--cq->receiver_count];
  madvise(qp->ring->entries, sizeof qp->ring->entries + sizeof qp->ring->long_bytes, MADV_REMOVE);
  wire->ring_is_used[base->qp_num - FIRST_QP] = false;
  free(qp->receives);
  free(qp);
  return 0;
}

struct ibv_srq *ibv_create_srq(struct ibv_pd *pd, struct ibv_srq_init_attr *attr) {
  return refuse(EOPNOTSUPP);
}
