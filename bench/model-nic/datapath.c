// Posting and polling. The sender copies a datagram into the receiver's ring, and the receiver's
// poll copies it into the posted buffer. Whatever is added here is added to every measurement.
#include "model.h"

#include <sched.h>

// How often a sender that has lost its CPU in the middle of a datagram is yielded to.
enum { YIELDS = 1000 };

static struct receive *receive_at(struct qp *qp, uint32_t sequence) {
  return (struct receive *)(qp->receives + (sequence & qp->ring->mask) * qp->stride);
}

static inline void complete(struct ibv_cq *base, struct qp *qp, uint64_t id,
                            enum ibv_wc_status status) {
  struct cq *cq = (struct cq *)base;
  if (cq->tail - cq->head > cq->mask) die("completion queue overrun");
  cq->completions[cq->tail++ & cq->mask] = (struct completion){qp, id, qp->sends, status};
  // As on a real device, an error counts as solicited.
  if (cq->armed) raise_event(base->context, &cq->armed, cq->notifier, status != IBV_WC_SUCCESS);
}

static bool share_partition(uint16_t one, uint16_t other) {
  return !((one ^ other) & ~FULL_MEMBER) && (one | other) & FULL_MEMBER;
}

static bool reaches(const struct ring *from, const struct ring *to, const struct ibv_send_wr *wr) {
  return to->is_open && !wire->lid_is_dead[from->lid] && !wire->lid_is_dead[to->lid] &&
         to->lid == ((struct ah *)wr->wr.ud.ah)->lid && to->net == from->net &&
         to->qkey == wr->wr.ud.remote_qkey && share_partition(from->pkey, to->pkey);
}

static void gather(char *to, const struct ibv_send_wr *wr) {
  for (int i = 0; i < wr->num_sge; to += wr->sg_list[i++].length)
    memcpy(to, (void *)wr->sg_list[i].addr, wr->sg_list[i].length);
}

static void transmit(struct qp *qp, const struct ibv_send_wr *wr, uint32_t len) {
  uint32_t number = wr->wr.ud.remote_qpn - FIRST_QP;
  struct ring *own = qp->ring, *to = &wire->rings[number % QUEUE_PAIRS];
  if (number >= QUEUE_PAIRS || !reaches(own, to, wr)) {
    wire->undeliverable++;
    return;
  }
  uint32_t sequence = atomic_load_explicit(&to->claimed, memory_order_relaxed);
  do {
    if ((int32_t)(qp->posted_at[number] - sequence) <= 0) qp->posted_at[number] = to->posted;
    if ((int32_t)(qp->posted_at[number] - sequence) <= 0) {
      wire->overflows++;
      return;
    }
  } while (!atomic_compare_exchange_weak(&to->claimed, &sequence, sequence + 1));
  struct entry *entry = &to->entries[sequence & to->mask];
  gather(len <= SHORT ? entry->bytes : to->long_bytes[sequence & to->mask], wr);
  entry->source_qp = qp->base.qp_num;
  entry->source_lid = own->lid;
  entry->len = len;
  atomic_store_explicit(&entry->ready, sequence + 1, memory_order_release);
  // The claim orders this load, so it needs no fence of its own: see `req_notify_cq`.
  if (to->armed)
    raise_event(qp->base.context, &to->armed, to->notifier, wr->send_flags & IBV_SEND_SOLICITED);
}

// A queue pair in the error state takes sends, and fails them.
static int flush_sends(struct qp *qp, struct ibv_send_wr *wr, struct ibv_send_wr **bad) {
  for (; (*bad = wr); wr = wr->next) {
    if (qp->base.state != IBV_QPS_ERR) return EINVAL;
    if (qp->sends - qp->sends_done == qp->cap.max_send_wr) return ENOMEM;
    qp->sends++;
    complete(qp->base.send_cq, qp, wr->wr_id, IBV_WC_WR_FLUSH_ERR);
  }
  return 0;
}

int post_send(struct ibv_qp *base, struct ibv_send_wr *wr, struct ibv_send_wr **bad) {
  struct qp *qp = (struct qp *)base;
  if (base->state != IBV_QPS_RTS) return flush_sends(qp, wr, bad);
  for (; (*bad = wr); wr = wr->next) {
    uint32_t len = 0;
    for (int i = 0; i < wr->num_sge; i++) len += wr->sg_list[i].length;
    if (wr->opcode != IBV_WR_SEND || wr->num_sge > (int)qp->cap.max_send_sge) return EINVAL;
    if (qp->sends - qp->sends_done == qp->cap.max_send_wr) return ENOMEM;
    if (wr->send_flags & IBV_SEND_INLINE && len > qp->cap.max_inline_data) return ENOMEM;
    if (qp->card->dies_after && qp->sends >= (uint32_t)qp->card->dies_after)
      wire->lid_is_dead[qp->card->lid] = true;
    if (len <= MTU) transmit(qp, wr, len);
    qp->sends++;
    if (len > MTU || qp->signals_all || wr->send_flags & IBV_SEND_SIGNALED)
      complete(base->send_cq, qp, wr->wr_id, len > MTU ? IBV_WC_LOC_LEN_ERR : IBV_WC_SUCCESS);
  }
  return 0;
}

// Fails every posted receive, and puts the ring beyond what any sender knows of `posted`.
void flush_receives(struct qp *qp) {
  for (; qp->taken != qp->posted; qp->taken++)
    complete(qp->base.recv_cq, qp, receive_at(qp, qp->taken)->id, IBV_WC_WR_FLUSH_ERR);
  qp->ring->claimed = qp->posted;
}

int post_recv(struct ibv_qp *base, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad) {
  struct qp *qp = (struct qp *)base;
  for (; wr; wr = wr->next) {
    if (qp->posted - qp->taken == qp->cap.max_recv_wr) break;
    if (wr->num_sge > (int)qp->cap.max_recv_sge) break;
    struct receive *receive = receive_at(qp, qp->posted++);
    receive->id = wr->wr_id;
    receive->num_sge = wr->num_sge;
    for (int i = 0; i < wr->num_sge; i++) receive->sge[i] = wr->sg_list[i];
  }
  if (base->state == IBV_QPS_ERR) flush_receives(qp);
  atomic_store_explicit(&qp->ring->posted, qp->posted, memory_order_release);
  return (*bad = wr) ? ENOMEM : 0;
}

// Returns how many bytes did not fit.
static uint32_t scatter(const struct receive *receive, const char *from, uint32_t len) {
  uint32_t skip = GRH;
  for (int i = 0; i < receive->num_sge; i++) {
    uint32_t room = receive->sge[i].length, skipped = skip < room ? skip : room;
    uint32_t count = len < room - skipped ? len : room - skipped;
    memcpy((char *)receive->sge[i].addr + skipped, from, count);
    skip -= skipped;
    from += count;
    len -= count;
  }
  return len;
}

int poll_cq(struct ibv_cq *base, int most, struct ibv_wc *wc) {
  struct cq *cq = (struct cq *)base;
  int count = 0;
  while (count < most && cq->head != cq->tail) {
    struct completion *done = &cq->completions[cq->head++ & cq->mask];
    if (!done->qp) continue;
    done->qp->sends_done = done->sends_done;
    wc[count++] = (struct ibv_wc){.wr_id = done->id,
                                  .status = done->status,
                                  .opcode = IBV_WC_SEND,
                                  .qp_num = done->qp->base.qp_num};
  }
  for (int i = 0; i < cq->receiver_count; i++) {
    struct qp *qp = cq->receivers[i];
    for (; count < most; qp->taken++) {
      uint32_t slot = qp->taken & qp->ring->mask;
      struct entry *entry = &qp->ring->entries[slot];
      if (atomic_load_explicit(&entry->ready, memory_order_acquire) != qp->taken + 1) break;
      struct receive *receive = receive_at(qp, qp->taken);
      const char *bytes = entry->len <= SHORT ? entry->bytes : qp->ring->long_bytes[slot];
      uint32_t lost = scatter(receive, bytes, entry->len);
      wc[count++] = (struct ibv_wc){.wr_id = receive->id,
                                    .status = lost ? IBV_WC_LOC_LEN_ERR : IBV_WC_SUCCESS,
                                    .opcode = IBV_WC_RECV,
                                    .byte_len = GRH + entry->len,
                                    .qp_num = qp->base.qp_num,
                                    .src_qp = entry->source_qp,
                                    .slid = entry->source_lid};
    }
  }
  return count;
}

// Waits until every entry that has been claimed so far is whole. False if a sender takes too long.
bool wait_for_senders(struct qp *qp) {
  uint32_t claimed = qp->ring->claimed;
  int yields = 0;
  for (uint32_t sequence = qp->taken; (int32_t)(claimed - sequence) > 0; sequence++) {
    while (qp->ring->entries[sequence & qp->ring->mask].ready != sequence + 1) {
      if (yields++ == YIELDS) return false;
      sched_yield();
    }
  }
  return true;
}
