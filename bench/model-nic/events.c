// Completion channels. A channel is a Unix datagram socket in the folder MODEL_NIC_CHANNELS, and an
// event is a datagram that names the completion queue's notifier. Whoever adds a completion to an
// armed queue disarms it and sends the event.
#include "model.h"

#include <stdio.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

struct channel {
  struct ibv_comp_channel base;
  uint32_t number;
  pthread_mutex_t mutex;
  struct cq *queues;
};

static struct sockaddr_un address_of(uint32_t channel) {
  struct sockaddr_un address = {.sun_family = AF_UNIX};
  const char *folder = getenv("MODEL_NIC_CHANNELS");
  int room = sizeof address.sun_path;
  if (!folder || snprintf(address.sun_path, room, "%s/%u", folder, channel) >= room)
    die("MODEL_NIC_CHANNELS must name a folder with a short path");
  return address;
}

struct ibv_comp_channel *ibv_create_comp_channel(struct ibv_context *context) {
  uint32_t number = wire->next_channel++;
  struct sockaddr_un address = address_of(number);
  int fd = socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0);
  if (fd < 0) return NULL;
  struct channel *channel = malloc(sizeof *channel);
  if (!channel || bind(fd, (struct sockaddr *)&address, sizeof address)) {
    int error = errno;
    free(channel);
    close(fd);
    return refuse(error);
  }
  *channel = (struct channel){
      .base = {.context = context, .fd = fd}, .number = number, .mutex = PTHREAD_MUTEX_INITIALIZER};
  return &channel->base;
}

int ibv_destroy_comp_channel(struct ibv_comp_channel *base) {
  struct channel *channel = (struct channel *)base;
  if (channel->queues) return EBUSY;
  struct sockaddr_un address = address_of(channel->number);
  unlink(address.sun_path);
  close(base->fd);
  free(channel);
  return 0;
}

void attach_to_channel(struct cq *cq) {
  struct channel *channel = (struct channel *)cq->base.channel;
  wire->notifiers[cq->notifier].channel = channel->number;
  pthread_mutex_lock(&channel->mutex);
  cq->next_on_channel = channel->queues;
  channel->queues = cq;
  pthread_mutex_unlock(&channel->mutex);
}

// As in libibverbs, this waits until every event that was taken has been acknowledged.
void detach_from_channel(struct cq *cq) {
  struct channel *channel = (struct channel *)cq->base.channel;
  wire->notifiers[cq->notifier].armed = UNARMED;
  pthread_mutex_lock(&channel->mutex);
  struct cq **link = &channel->queues;
  while (*link != cq) link = &(*link)->next_on_channel;
  *link = cq->next_on_channel;
  pthread_mutex_unlock(&channel->mutex);
  pthread_mutex_lock(&cq->base.mutex);
  while (cq->base.comp_events_completed != cq->events_taken)
    pthread_cond_wait(&cq->base.cond, &cq->base.mutex);
  pthread_mutex_unlock(&cq->base.mutex);
}

static bool send_event(int from, uint16_t notifier) {
  struct sockaddr_un to = address_of(wire->notifiers[notifier].channel);
  return sendto(from, &notifier, sizeof notifier, MSG_DONTWAIT | MSG_NOSIGNAL,
                (struct sockaddr *)&to, sizeof to) >= 0;
}

static bool disarm(_Atomic uint8_t *armed, bool is_solicited) {
  uint8_t least = is_solicited ? ARMED_FOR_SOLICITED : ARMED_FOR_ALL;
  for (uint8_t seen = *armed; seen >= least;)
    if (atomic_compare_exchange_weak(armed, &seen, UNARMED)) return true;
  return false;
}

// The copy of the flag is cleared first and set last, so it is never clear while an event is owed.
void raise_event(struct ibv_context *from, _Atomic uint8_t *copy, uint16_t notifier,
                 bool is_solicited) {
  if (!disarm(copy, is_solicited)) return;
  if (!disarm(&wire->notifiers[notifier].armed, is_solicited)) return;
  if (send_event(((struct context *)from)->event_socket, notifier) || errno != EAGAIN) return;
  // Unread events count against the socket that sent them. If a new one fails too, then the channel
  // is full, and so readable.
  int spare = socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0);
  if (spare < 0) die("cannot send a completion event: %m");
  send_event(spare, notifier);
  close(spare);
}

// No wake-up is lost. A sender claims an entry and then reads the flag, and this sets the flag and
// then reads the claims, all in sequentially consistent order. So either the sender raises the
// event, or its datagram is waited for here and the caller's next poll finds it.
int req_notify_cq(struct ibv_cq *base, int solicited_only) {
  struct cq *cq = (struct cq *)base;
  if (!base->channel) return 0;
  struct notifier *notifier = &wire->notifiers[cq->notifier];
  bool is_for_all = !solicited_only || notifier->armed == ARMED_FOR_ALL;
  uint8_t arming = is_for_all ? ARMED_FOR_ALL : ARMED_FOR_SOLICITED;
  notifier->armed = arming;
  cq->armed = arming;
  for (int i = 0; i < cq->receiver_count; i++) {
    struct qp *qp = cq->receivers[i];
    qp->ring->armed = arming;
    // An event with no completion makes the caller poll and arm again.
    if (!wait_for_senders(qp)) raise_event(base->context, &qp->ring->armed, cq->notifier, true);
  }
  return 0;
}

// It blocks unless the program has made the descriptor non-blocking.
int ibv_get_cq_event(struct ibv_comp_channel *base, struct ibv_cq **out, void **user) {
  struct channel *channel = (struct channel *)base;
  struct cq *cq = NULL;
  // An event may outlive its queue.
  while (!cq) {
    uint16_t notifier;
    if (read(base->fd, &notifier, sizeof notifier) != sizeof notifier) return -1;
    pthread_mutex_lock(&channel->mutex);
    for (cq = channel->queues; cq && cq->notifier != notifier;) cq = cq->next_on_channel;
    if (cq) cq->events_taken++;
    pthread_mutex_unlock(&channel->mutex);
  }
  *out = &cq->base;
  *user = cq->base.cq_context;
  return 0;
}

void ibv_ack_cq_events(struct ibv_cq *cq, unsigned count) {
  pthread_mutex_lock(&cq->mutex);
  cq->comp_events_completed += count;
  pthread_cond_signal(&cq->cond);
  pthread_mutex_unlock(&cq->mutex);
}
