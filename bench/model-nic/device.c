// The shared memory, the cards that MODEL_NIC_CARDS describes, and their ports.
#include "model.h"

#include <endian.h>
#include <fcntl.h>
#include <limits.h>
#include <stdarg.h>
#include <stdio.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <unistd.h>

#undef ibv_query_port

// Unicast LIDs end at 0xbfff, and those of the subnet managers start at FIRST_SM_LID.
enum { LAST_LID = 0xbfff, FIRST_SM_LID = 0x1000, HOSTS = LAST_LID / CARDS };
// InfiniBand's codes for a port's attributes.
enum { WIDTH_1X = 1, WIDTH_4X = 2, SPEED_EDR = 32, SPEED_HDR = 64, SPEED_NDR = 128, LINK_UP = 5 };

struct wire *wire;
static struct card cards[CARDS];
static int card_count;

void die(const char *format, ...) {
  char text[512];
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(text, sizeof text, format, arguments);
  va_end(arguments);
  fprintf(stderr, "model NIC: %s\n", text);
  _exit(2);
}

static int number_in(const char *name, const char *text, long least, long most) {
  char *end;
  long number = strtol(text, &end, 0);
  if (end == text || *end || number < least || number > most)
    die("%s must be a number from %ld to %ld, not '%s'", name, least, most, text);
  return number;
}

static void set_pkeys(struct card *card, char *keys) {
  for (int i = 0; keys; i++) {
    if (i == PKEYS) die("a card has at most %d pkeys", PKEYS);
    card->pkeys[i] = number_in("each of pkeys", strsep(&keys, ":"), 0, UINT16_MAX);
  }
}

static void set_field(struct card *card, char *value) {
  const char *name = strsep(&value, "=");
  if (!value) die("'%s' in MODEL_NIC_CARDS is not NAME=VALUE", name);
  else if (!strcmp(name, "gbit")) card->gbit = number_in(name, value, 25, 400);
  else if (!strcmp(name, "net")) card->net = number_in(name, value, 0, LAST_LID - FIRST_SM_LID);
  else if (!strcmp(name, "sm")) card->sm_lid = number_in(name, value, 1, LAST_LID);
  else if (!strcmp(name, "depth")) card->depth = number_in(name, value, 1, DEPTH);
  else if (!strcmp(name, "sge")) card->max_sge = number_in(name, value, 1, MAX_SGE);
  else if (!strcmp(name, "dies")) card->dies_after = number_in(name, value, 1, INT_MAX);
  else if (!strcmp(name, "pkeys")) set_pkeys(card, value);
  else die("MODEL_NIC_CARDS has no field '%s'", name);
}

static void add_card(int host, char *fields) {
  if (card_count == CARDS) die("MODEL_NIC_CARDS lists more than %d cards", CARDS);
  struct card *card = &cards[card_count];
  *card = (struct card){.device = {.node_type = IBV_NODE_CA, .transport_type = IBV_TRANSPORT_IB},
                        .index = card_count,
                        .gbit = 200,
                        .max_sge = MAX_SGE,
                        .depth = DEPTH,
                        .pkeys = {0xffff},
                        .lid = host * CARDS + card_count + 1};
  sprintf(card->device.name, "model%d", card_count);
  sprintf(card->device.dev_name, "model%d", card_count);
  for (char *field; (field = strsep(&fields, ","));)
    if (*field) set_field(card, field);
  card_count++;
}

static void start(void) {
  const char *path = getenv("MODEL_NIC_WIRE");
  if (!path) die("MODEL_NIC_WIRE is not set; run this under scripts/model-nic");
  int file = open(path, O_RDWR | O_CLOEXEC);
  if (file < 0 || ftruncate(file, sizeof *wire)) die("cannot open %s: %m", path);
  wire = mmap(NULL, sizeof *wire, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_NORESERVE, file, 0);
  if (wire == MAP_FAILED) die("cannot map %zu GiB of %s: %m", sizeof *wire >> 30, path);
  close(file);
  // A core dump would read every page, and so fill the machine's memory.
  madvise(wire, sizeof *wire, MADV_DONTDUMP);
  int host = number_in("MODEL_NIC_HOST", getenv("MODEL_NIC_HOST") ?: "0", 0, HOSTS - 1);
  for (char *list = strdupa(getenv("MODEL_NIC_CARDS") ?: ""); list;)
    add_card(host, strsep(&list, ";"));
}

struct ibv_device **ibv_get_device_list(int *count) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, start);
  struct ibv_device **list = calloc(CARDS + 1, sizeof *list);
  for (int i = 0; list && i < card_count; i++) list[i] = &cards[i].device;
  if (count) *count = card_count;
  return list;
}

// Nothing is pinned, so a fork needs no care.
enum ibv_fork_status ibv_is_fork_initialized(void) { return IBV_FORK_UNNEEDED; }

void ibv_free_device_list(struct ibv_device **list) { free(list); }

int ibv_get_device_index(struct ibv_device *device) { return ((struct card *)device)->index; }

__be64 ibv_get_device_guid(struct ibv_device *device) {
  return htobe64(((struct card *)device)->lid);
}

struct ibv_context *ibv_open_device(struct ibv_device *device) {
  struct context *context = malloc(sizeof *context);
  if (!context) return NULL;
  context->base = (struct ibv_context){.device = device,
                                       .ops = {.post_send = post_send,
                                               .post_recv = post_recv,
                                               .poll_cq = poll_cq,
                                               .req_notify_cq = req_notify_cq},
                                       .cmd_fd = -1,
                                       .async_fd = eventfd(0, EFD_CLOEXEC),
                                       .num_comp_vectors = 1};
  context->event_socket = socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0);
  if (context->base.async_fd >= 0 && context->event_socket >= 0) return &context->base;
  int error = errno;
  ibv_close_device(&context->base);
  return refuse(error);
}

int ibv_close_device(struct ibv_context *context) {
  close(((struct context *)context)->event_socket);
  close(context->async_fd);
  free(context);
  return 0;
}

int ibv_get_async_event(struct ibv_context *context, struct ibv_async_event *event) {
  errno = EAGAIN;
  return -1;
}

int ibv_query_device(struct ibv_context *context, struct ibv_device_attr *attr) {
  struct card *card = card_of(context);
  *attr = (struct ibv_device_attr){.fw_ver = "model",
                                   .node_guid = htobe64(card->lid),
                                   .max_mr_size = ~0ull,
                                   .max_qp = QUEUE_PAIRS,
                                   .max_qp_wr = card->depth,
                                   .max_sge = card->max_sge,
                                   .max_cq = COMPLETION_QUEUES,
                                   .max_cqe = MAX_CQE,
                                   .max_mr = 1 << 20,
                                   .max_pd = 1 << 16,
                                   .max_ah = 1 << 20,
                                   .max_pkeys = PKEYS,
                                   .phys_port_cnt = 1};
  return 0;
}

int ibv_query_port(struct ibv_context *context, uint8_t number, struct _compat_ibv_port_attr *out) {
  if (number != 1) return EINVAL;
  struct card *card = card_of(context);
  int speed = card->gbit < 200 ? SPEED_EDR : card->gbit < 400 ? SPEED_HDR : SPEED_NDR;
  struct ibv_port_attr port = {.state = IBV_PORT_ACTIVE,
                               .max_mtu = IBV_MTU_4096,
                               .active_mtu = IBV_MTU_4096,
                               .gid_tbl_len = 1,
                               .max_msg_sz = 1u << 30,
                               .pkey_tbl_len = PKEYS,
                               .lid = card->lid,
                               .sm_lid = card->sm_lid ?: FIRST_SM_LID + card->net,
                               .phys_state = LINK_UP,
                               .link_layer = IBV_LINK_LAYER_INFINIBAND,
                               .active_width = card->gbit < 100 ? WIDTH_1X : WIDTH_4X,
                               .active_speed = speed};
  // The caller's struct may be an older one, which ends here.
  memcpy(out, &port, offsetof(struct ibv_port_attr, flags));
  return 0;
}

int ibv_query_gid(struct ibv_context *context, uint8_t port, int index, union ibv_gid *gid) {
  gid->global.subnet_prefix = htobe64(0xfe80ull << 48);
  gid->global.interface_id = htobe64(card_of(context)->lid);
  return index ? EINVAL : 0;
}

int _ibv_query_gid_ex(struct ibv_context *context, uint32_t port, uint32_t index,
                      struct ibv_gid_entry *entry, uint32_t flags, size_t size) {
  *entry = (struct ibv_gid_entry){.port_num = 1, .gid_type = IBV_GID_TYPE_IB};
  return ibv_query_gid(context, port, index, &entry->gid);
}

ssize_t _ibv_query_gid_table(struct ibv_context *context, struct ibv_gid_entry *entries,
                             size_t room, uint32_t flags, size_t size) {
  if (!room) return -EINVAL;
  _ibv_query_gid_ex(context, 1, 0, entries, flags, size);
  return 1;
}

int ibv_query_pkey(struct ibv_context *context, uint8_t port, int index, __be16 *key) {
  if (index < 0 || index >= PKEYS) return -1;
  *key = htobe16(card_of(context)->pkeys[index]);
  return 0;
}
