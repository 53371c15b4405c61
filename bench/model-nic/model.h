// A model of an InfiniBand NIC, preloaded in place of libibverbs' functions. UD datagrams cross
// through shared memory, so a verbs program runs at native speed and its own cost shows.
// docs/model-nic.md says what is modelled, and what is not.
//
//   device.c    the shared memory, the cards and their ports
//   queues.c    making, changing and destroying queue pairs and completion queues
//   datapath.c  posting and polling
//   events.c    completion channels
//   objects.c   protection domains, address handles and memory regions
//   ucx.c       what UCX wants to see beyond verbs
#pragma once
#include <errno.h>
#include <infiniband/verbs.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

#pragma GCC visibility push(hidden)

enum {
  CARDS = 8,
  PKEYS = 4,
  QUEUE_PAIRS = 1024,
  COMPLETION_QUEUES = 2 * QUEUE_PAIRS,
  QPS_PER_CQ = 8,
  FIRST_QP = 2, // InfiniBand keeps 0 and 1 for management.
  DEPTH = 8192,
  MTU = 4096,
  GRH = 40,
  MAX_INLINE = 220,
  MAX_SGE = 16,
  MAX_CQE = 1 << 20,
  SHORT = 240,          // What fits in an entry of four cache lines.
  FULL_MEMBER = 0x8000, // A bit of the partition key.
};

// Which completions raise an event. Each includes the one before it.
enum arming { UNARMED, ARMED_FOR_SOLICITED, ARMED_FOR_ALL };

// What all processes share.

struct entry {
  _Atomic uint32_t ready; // The datagram's sequence number plus one, once it is whole.
  uint32_t source_qp;
  uint16_t source_lid, len;
  _Alignas(16) char bytes[SHORT];
};

// The datagrams on their way to one queue pair. A sender claims the next sequence number if a
// receive has been posted for it, and then fills that entry. The numbers never go back, even when
// the ring passes to a new queue pair, since senders keep copies of `posted`.
struct ring {
  _Alignas(128) uint32_t qkey;
  uint32_t mask;
  uint16_t lid, pkey, net, notifier;
  _Atomic bool is_open;
  _Atomic uint8_t armed; // A copy of the notifier's, in a cache line that senders read anyway.
  _Alignas(128) _Atomic uint32_t claimed;
  _Alignas(128) _Atomic uint32_t posted;
  _Alignas(4096) struct entry entries[DEPTH];
  char long_bytes[DEPTH][MTU];
};

// What another process needs to raise a completion queue's event.
struct notifier {
  _Atomic uint8_t armed;
  uint32_t channel;
};

struct wire {
  // scripts/model-nic reads these three.
  _Atomic uint64_t overflows, undeliverable;
  _Atomic uint64_t sent[CARDS]; // Added when a queue pair is destroyed.
  _Atomic uint32_t next_ring, next_notifier, next_channel;
  _Atomic bool ring_is_used[QUEUE_PAIRS], notifier_is_used[COMPLETION_QUEUES];
  struct notifier notifiers[COMPLETION_QUEUES];
  _Alignas(128) _Atomic bool lid_is_dead[1 << 16];
  struct ring rings[QUEUE_PAIRS];
};

// What each process keeps.

struct card {
  struct ibv_device device;
  char provider[4096]; // Real providers look here to see whether a device is theirs.
  int index, gbit, net, sm_lid, max_sge, depth, dies_after, lid, pkeys[PKEYS];
};

struct context {
  struct ibv_context base;
  int event_socket; // Events are sent from it.
};

struct ah {
  struct ibv_ah base;
  uint16_t lid;
};

struct receive {
  uint64_t id;
  int num_sge;
  struct ibv_sge sge[];
};

struct qp {
  struct ibv_qp base;
  struct ibv_qp_cap cap;
  struct card *card;
  struct ring *ring;
  char *receives;
  size_t stride;
  uint32_t posted, taken, sends, sends_done;
  bool signals_all;
  // Each ring's `posted` as last read, so that a send rarely touches the receiver's cache line.
  uint32_t posted_at[QUEUE_PAIRS];
};

// The completion of a send, or of a receive that was flushed.
struct completion {
  struct qp *qp; // Null once the queue pair has been reset.
  uint64_t id;
  uint32_t sends_done;
  enum ibv_wc_status status;
};

struct cq {
  struct ibv_cq base;
  struct qp *receivers[QPS_PER_CQ];
  int receiver_count;
  uint16_t notifier;
  _Atomic uint8_t armed; // A copy of the notifier's.
  uint32_t events_taken;
  struct cq *next_on_channel;
  uint32_t head, tail, mask;
  struct completion completions[];
};

extern struct wire *wire;

// device.c
_Noreturn void die(const char *format, ...) __attribute__((format(printf, 1, 2), cold));

// datapath.c
int post_send(struct ibv_qp *qp, struct ibv_send_wr *wr, struct ibv_send_wr **bad);
int post_recv(struct ibv_qp *qp, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad);
int poll_cq(struct ibv_cq *cq, int most, struct ibv_wc *wc);
void flush_receives(struct qp *qp);
bool wait_for_senders(struct qp *qp);

// events.c
int req_notify_cq(struct ibv_cq *cq, int solicited_only);
void raise_event(struct ibv_context *from, _Atomic uint8_t *copy, uint16_t notifier,
                 bool is_solicited) __attribute__((cold));
void attach_to_channel(struct cq *cq);
void detach_from_channel(struct cq *cq);

static inline void *refuse(int error) {
  errno = error;
  return NULL;
}

static inline struct card *card_of(struct ibv_context *context) {
  return (struct card *)context->device;
}

#pragma GCC visibility pop
