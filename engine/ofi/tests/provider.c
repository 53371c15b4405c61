// The provider, through libfabric's API alone. `provider SCENE...` runs those scenes, or else all.
#define _GNU_SOURCE
#include <pthread.h>
#include <rdma/fi_atomic.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_errno.h>
#include <rdma/fi_tagged.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#define ASSERT(holds) assert_at(holds, #holds, __LINE__)
#define OK(call) ASSERT((call) == 0)
// The first use of a key has to be tried again.
#define RETRY(call)                                                                                \
  for (ssize_t code; (code = (call)) != 0; fi_cq_read(b.cq, NULL, 0)) ASSERT(code == -FI_EAGAIN)

enum { LONG = 1 << 20 };
static const uint64_t ALL_CAPS =
    FI_MSG | FI_TAGGED | FI_RMA | FI_ATOMIC | FI_DIRECTED_RECV | FI_MULTI_RECV | FI_SOURCE;

struct end {
  struct fid_fabric *fabric;
  struct fid_domain *domain;
  struct fid_av *av;
  struct fid_cq *cq;
  struct fid_cntr *sends, *writes;
  struct fid_ep *ep;
  char name[64];
};

// What a scene wants of its ends.
struct options {
  enum fi_cq_format format;
  enum fi_av_type av;
  enum fi_threading threading;
  uint64_t binding;
};

// In each one's address vector, `a` is 0, `b` is 1 and `c` is 2.
static struct end a, b, c;
static char out[LONG], in[LONG];
static int first, second, third;

static void assert_at(int holds, const char *what, int line) {
  if (holds) return;
  fprintf(stderr, "line %d: %s\n", line, what);
  exit(1);
}

static struct fi_info *hints_for(uint64_t caps) {
  struct fi_info *hints = fi_allocinfo();
  hints->caps = caps;
  hints->ep_attr->type = FI_EP_RDM;
  hints->fabric_attr->prov_name = strdup("spinwire");
  hints->domain_attr->mr_mode = FI_MR_PROV_KEY | FI_MR_ALLOCATED;
  return hints;
}

static int ask(struct fi_info *hints, struct fi_info **info) {
  int code = fi_getinfo(FI_VERSION(1, 17), NULL, NULL, 0, hints, info);
  fi_freeinfo(hints);
  return code;
}

static void open_end(struct end *it, struct options options) {
  struct fi_info *info, *hints = hints_for(ALL_CAPS);
  hints->domain_attr->threading = options.threading;
  OK(ask(hints, &info));
  OK(fi_fabric(info->fabric_attr, &it->fabric, NULL));
  OK(fi_domain(it->fabric, info, &it->domain, NULL));
  OK(fi_av_open(it->domain, &(struct fi_av_attr){.type = options.av}, &it->av, NULL));
  struct fi_cq_attr queue = {.format = options.format, .wait_obj = FI_WAIT_UNSPEC};
  OK(fi_cq_open(it->domain, &queue, &it->cq, NULL));
  OK(fi_cntr_open(it->domain, &(struct fi_cntr_attr){0}, &it->sends, NULL));
  OK(fi_cntr_open(it->domain, &(struct fi_cntr_attr){0}, &it->writes, NULL));
  OK(fi_endpoint(it->domain, info, &it->ep, NULL));
  ASSERT(fi_enable(it->ep) == -FI_ENOAV && fi_tinject(it->ep, out, 1, 0, 0) == -FI_EOPBADSTATE);
  OK(fi_ep_bind(it->ep, &it->av->fid, 0));
  OK(fi_ep_bind(it->ep, &it->cq->fid, FI_SEND | FI_RECV | options.binding));
  OK(fi_ep_bind(it->ep, &it->sends->fid, FI_SEND));
  OK(fi_ep_bind(it->ep, &it->writes->fid, FI_READ | FI_WRITE));
  OK(fi_enable(it->ep));
  size_t len = 0;
  ASSERT(fi_getname(&it->ep->fid, it->name, &len) == -FI_ETOOSMALL && len == sizeof it->name);
  OK(fi_getname(&it->ep->fid, it->name, &len));
  struct fid_ep *another;
  ASSERT(fi_endpoint(it->domain, info, &another, NULL) == -FI_ENOSPC);
  fi_freeinfo(info);
}

static void close_end(struct end *it) {
  ASSERT(fi_close(&it->cq->fid) == -FI_EBUSY && fi_close(&it->domain->fid) == -FI_EBUSY);
  struct fid *all[] = {&it->ep->fid, &it->sends->fid,  &it->writes->fid, &it->cq->fid,
                       &it->av->fid, &it->domain->fid, &it->fabric->fid};
  for (size_t at = 0; at < sizeof all / sizeof *all; at++) OK(fi_close(all[at]));
}

static void insert(struct end *it, const char *name) {
  ASSERT(fi_av_insert(it->av, name, 1, NULL, 0, NULL) == 1);
}

static void open_all(struct options options) {
  struct end *all[] = {&a, &b, &c};
  for (int at = 0; at < 3; at++) open_end(all[at], options);
  for (int at = 0; at < 9; at++) insert(all[at / 3], all[at % 3]->name);
  memset(in, 0, sizeof in);
}

// The next completion, failed or not. Its peers make progress meanwhile.
static struct fi_cq_err_entry next(struct end *it) {
  // From libfabric 1.20 on, the structure is longer than in these headers.
  struct {
    struct fi_cq_err_entry entry;
    char later[64];
  } read = {0};
  for (ssize_t count = -FI_EAGAIN; count != 1;) {
    if (b.cq) fi_cq_read(b.cq, NULL, 0), fi_cq_read(c.cq, NULL, 0);
    fi_cq_read(a.cq, NULL, 0);
    count = fi_cq_read(it->cq, &read.entry, 1);
    if (count == -FI_EAVAIL) count = fi_cq_readerr(it->cq, &read.entry, 0);
    ASSERT(count == 1 || count == -FI_EAGAIN);
  }
  return read.entry;
}

static struct fi_cq_err_entry expect(struct end *it, void *context, uint64_t flags, int error) {
  struct fi_cq_err_entry entry = next(it);
  if (entry.op_context != context || entry.flags != flags || entry.err != error) {
    fprintf(stderr, "got flags %lx and error %d, for %lx and %d\n", entry.flags, entry.err, flags,
            error);
    ASSERT(!"the completion is the expected one");
  }
  return entry;
}

static void expect_none(struct end *it) {
  struct fi_cq_tagged_entry entry;
  ASSERT(fi_cq_sread(it->cq, &entry, 1, NULL, 30) == -FI_EAGAIN);
}

static void send_with(struct end *it, size_t len, fi_addr_t to, uint64_t tag, void *context,
                      uint64_t flags) {
  struct iovec piece = {out, len};
  struct fi_msg_tagged message = {
      .msg_iov = &piece, .iov_count = 1, .addr = to, .tag = tag, .context = context};
  OK(fi_tsendmsg(it->ep, &message, flags));
}

static void receive_with(size_t len, uint64_t tag, void *context, uint64_t flags) {
  struct iovec piece = {in, len};
  struct fi_msg_tagged message = {
      .msg_iov = &piece, .iov_count = 1, .addr = FI_ADDR_UNSPEC, .tag = tag, .context = context};
  OK(fi_trecvmsg(b.ep, &message, flags));
}

static void offers(void) {
  struct fi_info *info, *all;
  OK(ask(hints_for(FI_TAGGED), &info));
  ASSERT(!(info->caps & (FI_RMA | FI_MSG)) && !info->next && info->domain_attr->cq_data_size == 8);
  fi_freeinfo(info);
  for (int way = 0; way < 7; way++) {
    struct fi_info *hints = hints_for(way == 0   ? FI_TAGGED | FI_HMEM
                                      : way == 1 ? FI_COLLECTIVE
                                                 : ALL_CAPS);
    if (way == 2) hints->ep_attr->type = FI_EP_DGRAM;
    if (way == 3) hints->domain_attr->mr_mode = 0;
    if (way == 4) hints->tx_attr->msg_order = FI_ORDER_RAW;
    if (way == 5) hints->tx_attr->inject_size = LONG;
    if (way == 6) hints->addr_format = FI_SOCKADDR_IN;
    ASSERT(ask(hints, &info) == -FI_ENODATA);
  }
  // It is not offered unless it is named.
  if (fi_getinfo(FI_VERSION(1, 17), NULL, NULL, 0, NULL, &all) == 0) {
    for (info = all; info; info = info->next)
      ASSERT(!strstr(info->fabric_attr->prov_name, "spinwire"));
    fi_freeinfo(all);
  }
  struct fid_cq *cq;
  struct fid_stx *shared;
  ASSERT(fi_cq_open(a.domain, &(struct fi_cq_attr){.wait_obj = FI_WAIT_FD}, &cq, NULL) ==
         -FI_ENOSYS);
  ASSERT(fi_stx_context(a.domain, NULL, &shared, NULL) == -FI_ENOSYS);
  ASSERT(fi_tinject(a.ep, out, 1, 7, 0) == -FI_EINVAL &&
         fi_tinject(a.ep, out, LONG, 1, 0) == -FI_EMSGSIZE);
  ASSERT(fi_tsendmsg(a.ep, &(struct fi_msg_tagged){0}, FI_FENCE) == -FI_EBADFLAGS);
}

static void addresses(void) {
  char names[2][64] = {{0}}, text[64];
  fi_addr_t numbers[2], source;
  size_t len = sizeof text;
  int errors[2];
  OK(fi_av_lookup(a.av, 1, names[1], &len));
  ASSERT(!memcmp(names[1], b.name, len) &&
         strstr(fi_av_straddr(a.av, b.name, text, &len), "spinwire://"));
  OK(fi_av_remove(a.av, &(fi_addr_t){1}, 1, 0));
  ASSERT(fi_tinject(a.ep, out, 1, 1, 0) == -FI_EINVAL);
  ASSERT(fi_av_insert(a.av, names, 2, numbers, FI_SYNC_ERR, errors) == 1);
  ASSERT(numbers[0] == FI_ADDR_NOTAVAIL && errors[0] == FI_EINVAL && numbers[1] == 1);

  // The receiver has not been given the sender's address.
  struct end stranger;
  struct fi_cq_tagged_entry entry;
  open_end(&stranger, (struct options){.format = FI_CQ_FORMAT_TAGGED});
  insert(&stranger, b.name);
  for (int round = 0; round < 2; round++) {
    OK(fi_tinject(stranger.ep, out, 8, 0, 0));
    receive_with(8, 0, &first, 0);
    ASSERT(fi_cq_sreadfrom(b.cq, &entry, 1, &source, NULL, -1) == 1 &&
           source == (round ? 3 : FI_ADDR_NOTAVAIL));
    if (round == 0) insert(&b, stranger.name);
  }
  close_end(&stranger);
}

static void tagged(void) {
  size_t lens[] = {0, 1, 8192, 8193, 70000, LONG};
  for (size_t at = 0; at < 12; at++) {
    size_t len = lens[at / 2];
    memset(in, 0, len);
    if (at % 2) OK(fi_trecv(b.ep, in, LONG, NULL, 0, 0x1200, 0xff, &second));
    OK(fi_tsenddata(a.ep, out, len, NULL, ~at, 1, 0x1234, &first));
    if (at % 2 == 0) expect_none(&b), OK(fi_trecv(b.ep, in, LONG, NULL, 0, 0x1200, 0xff, &second));
    struct fi_cq_err_entry entry = expect(&b, &second, FI_TAGGED | FI_RECV | FI_REMOTE_CQ_DATA, 0);
    ASSERT(entry.len == len && entry.tag == 0x1234 && entry.data == ~at && !memcmp(in, out, len));
    expect(&a, &first, FI_TAGGED | FI_SEND, 0);
  }
  // A directed receive passes over another sender, and a tagged one over an untagged message.
  OK(fi_trecv(b.ep, in, 8, NULL, 2, 0, ~0ull, &first));
  OK(fi_tinject(a.ep, "from a", 7, 1, 5));
  OK(fi_inject(c.ep, "plain", 6, 1));
  expect_none(&b);
  OK(fi_tinjectdata(c.ep, "from c", 7, 9, 1, 6));
  ASSERT(expect(&b, &first, FI_TAGGED | FI_RECV | FI_REMOTE_CQ_DATA, 0).data == 9 &&
         !strcmp(in, "from c"));
  OK(fi_recv(b.ep, in, 8, NULL, FI_ADDR_UNSPEC, &first));
  ASSERT(expect(&b, &first, FI_MSG | FI_RECV, 0).len == 6 && !strcmp(in, "plain"));
  receive_with(4, 5, &first, 0);
  struct fi_cq_err_entry cut = expect(&b, &first, FI_TAGGED | FI_RECV, FI_ETRUNC);
  ASSERT(cut.len == 4 && cut.olen == 3 && cut.tag == 5 && !memcmp(in, "from", 4));
  ASSERT(strstr(fi_cq_strerror(b.cq, cut.prov_errno, cut.err_data, NULL, 0), "has 7 bytes") !=
         NULL);

  OK(fi_recvv(b.ep, (struct iovec[]){{in + 100, 3}, {in, 50}}, NULL, 2, FI_ADDR_UNSPEC, &second));
  OK(fi_sendv(a.ep, (struct iovec[]){{"ab", 2}, {NULL, 0}, {"cde", 4}}, NULL, 3, 1, &first));
  ASSERT(expect(&b, &second, FI_MSG | FI_RECV, 0).len == 6 && !memcmp(in + 100, "abc", 3) &&
         !strcmp(in, "de"));
  expect(&a, &first, FI_MSG | FI_SEND, 0);
}

// More than the receiver's credit, each from a buffer that is overwritten at once, and also to
// self.
static void injects(void) {
  enum { MANY = 3000 };
  for (fi_addr_t to = 0; to < 2; to++) {
    struct end *receiver = to ? &b : &a;
    int words[2048] = {0};
    for (words[0] = 0; words[0] < MANY; words[0]++)
      OK(fi_tinject(a.ep, words, words[0] % 2 ? 4 : sizeof words, to, 1));
    for (int at = 0; at < MANY; at++) {
      OK(fi_trecv(receiver->ep, words, sizeof words, NULL, 0, 1, 0, &first));
      expect(receiver, &first, FI_TAGGED | FI_RECV, 0);
      ASSERT(words[0] == at);
    }
  }
  OK(fi_cntr_wait(a.sends, 2 * MANY, -1));
  ASSERT(fi_cntr_read(a.sends) == 2 * MANY &&
         fi_cntr_wait(a.sends, 2 * MANY + 1, 5) == -FI_ETIMEDOUT);
  OK(fi_cntr_set(a.sends, 5) || fi_cntr_add(a.sends, 2) || fi_cntr_adderr(a.sends, 1));
  ASSERT(fi_cntr_read(a.sends) == 7 && fi_cntr_readerr(a.sends) == 1);
}

static struct fi_cq_err_entry peek(uint64_t tag, void *context, uint64_t flags) {
  for (;;) {
    receive_with(0, tag, context, FI_PEEK | flags);
    struct fi_cq_err_entry entry = next(&b);
    ASSERT(entry.op_context == context && (!entry.err || entry.err == FI_ENOMSG));
    if (!entry.err) return entry;
  }
}

static void probes(void) {
  for (size_t len = 100; len < LONG; len *= 5000) {
    receive_with(0, 1, &first, FI_PEEK);
    expect(&b, &first, FI_TAGGED | FI_RECV, FI_ENOMSG);
    for (size_t more = 0; more < 4; more++) send_with(&a, len + more, 1, 1, &first, 0);
    ASSERT(peek(1, &first, 0).len == len && peek(1, &first, FI_CLAIM).len == len);
    ASSERT(peek(1, &second, FI_CLAIM).len == len + 1 && peek(1, &third, FI_DISCARD).len == len + 2);
    receive_with(LONG, 1, &third, 0);
    ASSERT(expect(&b, &third, FI_TAGGED | FI_RECV, 0).len == len + 3);
    receive_with(0, 1, &second, FI_CLAIM | FI_DISCARD);
    expect(&b, &second, FI_TAGGED | FI_RECV, 0);
    memset(in, 0, LONG);
    receive_with(LONG, 1, &first, FI_CLAIM);
    ASSERT(expect(&b, &first, FI_TAGGED | FI_RECV, 0).len == len && !memcmp(in, out, len));
    for (int sends = 0; sends < 4; sends++) expect(&a, &first, FI_TAGGED | FI_SEND, 0);
  }
  receive_with(8, 2, &first, 0);
  receive_with(8, 2, &second, 0);
  OK(fi_cancel(&b.ep->fid, &first));
  expect(&b, &first, FI_TAGGED | FI_RECV, FI_ECANCELED);
  OK(fi_tinject(a.ep, out, 8, 1, 2));
  expect(&b, &second, FI_TAGGED | FI_RECV, 0);
  // These are left for the close to take back.
  receive_with(8, 3, &first, 0);
  send_with(&a, LONG, 1, 4, &first, 0);
}

static void post_shared(char *start, size_t len, void *context) {
  struct iovec piece = {start, len};
  struct fi_msg message = {
      .msg_iov = &piece, .iov_count = 1, .addr = FI_ADDR_UNSPEC, .context = context};
  OK(fi_recvmsg(b.ep, &message, FI_MULTI_RECV));
}

static void multi_receive(void) {
  size_t least = 100, len = sizeof least, lens[] = {300, 20000, 650, 500, 700};
  OK(fi_setopt(&b.ep->fid, FI_OPT_ENDPOINT, FI_OPT_MIN_MULTI_RECV, &least, len));
  ASSERT(!fi_getopt(&b.ep->fid, FI_OPT_ENDPOINT, FI_OPT_MIN_MULTI_RECV, &least, &len) &&
         least == 100);
  post_shared(in, 21000, &first);
  post_shared(in + 30000, 1000, &second);
  OK(fi_recv(b.ep, in + 40000, 1000, NULL, FI_ADDR_UNSPEC, &third));
  // The first is released for its least room, and the second for a message that does not fit.
  char *places[] = {in, in + 300, in + 20300, in + 30000, in + 40000};
  for (int at = 0; at < 5; at++) {
    OK(fi_send(a.ep, out + at, lens[at], NULL, 1, &first));
    if (at == 4) expect(&b, &second, FI_MULTI_RECV, 0);
    struct fi_cq_err_entry entry = expect(&b,
                                          at < 3   ? &first
                                          : at < 4 ? &second
                                                   : &third,
                                          FI_MSG | FI_RECV, 0);
    ASSERT(entry.len == lens[at] && (at == 4 || entry.buf == places[at]) &&
           !memcmp(places[at], out + at, lens[at]));
    if (at == 2) expect(&b, &first, FI_MULTI_RECV, 0);
    expect(&a, &first, FI_MSG | FI_SEND, 0);
  }
  post_shared(in, 1000, &first);
  OK(fi_cancel(&b.ep->fid, &first));
  expect(&b, &first, FI_MSG | FI_RECV | FI_MULTI_RECV, FI_ECANCELED);
}

static void levels(void) {
  uint64_t without_receive[] = {FI_INJECT_COMPLETE, FI_TRANSMIT_COMPLETE, FI_DELIVERY_COMPLETE};
  for (int at = 0; at < 6; at++) {
    send_with(&a, 8, 1, 1, &first, FI_COMPLETION | without_receive[at % 3]);
    expect(&a, &first, FI_TAGGED | FI_SEND, 0);
    // Beyond injection, the receiver has it already.
    if (at % 3) receive_with(0, 1, &second, FI_PEEK), expect(&b, &second, FI_TAGGED | FI_RECV, 0);
    receive_with(8, 1, &second, FI_COMPLETION);
    expect(&b, &second, FI_TAGGED | FI_RECV, 0);
  }
  send_with(&a, 8, 1, 1, &first, FI_COMPLETION | FI_MATCH_COMPLETE);
  peek(1, &second, 0);
  expect_none(&a);
  receive_with(8, 1, &second, 0);
  expect(&a, &first, FI_TAGGED | FI_SEND, 0);
  // Without FI_COMPLETION only a failure has an entry, and the counter has both.
  send_with(&a, 8, 1, 1, &first, 0);
  receive_with(4, 1, &third, 0);
  expect(&b, &third, FI_TAGGED | FI_RECV, FI_ETRUNC);
  expect_none(&a);
  ASSERT(fi_cntr_read(a.sends) == 8);
}

static void formats(void) {
  size_t sizes[] = {0, sizeof(struct fi_cq_entry), sizeof(struct fi_cq_msg_entry),
                    sizeof(struct fi_cq_data_entry)};
  for (enum fi_cq_format format = FI_CQ_FORMAT_CONTEXT; format <= FI_CQ_FORMAT_DATA; format++) {
    struct end it;
    struct fi_cq_tagged_entry entries[3] = {{0}}, zeroes = {0};
    open_end(&it,
             (struct options){.format = format, .av = FI_AV_MAP, .threading = FI_THREAD_DOMAIN});
    insert(&it, it.name);
    for (int at = 0; at < 2; at++) OK(fi_injectdata(it.ep, out, 5, 77, 0));
    OK(fi_recv(it.ep, in, 8, NULL, FI_ADDR_UNSPEC, &first) ||
       fi_recv(it.ep, in, 8, NULL, FI_ADDR_UNSPEC, &second));
    ASSERT(fi_cq_sread(it.cq, entries, 3, NULL, -1) == 2);
    struct fi_cq_data_entry *last = (void *)((char *)entries + sizes[format]);
    ASSERT(last->op_context == &second && (format < FI_CQ_FORMAT_MSG || last->len == 5));
    ASSERT((format < FI_CQ_FORMAT_DATA || last->data == 77) &&
           !memcmp((char *)last + sizes[format], &zeroes, 8));
    OK(fi_cq_signal(it.cq));
    ASSERT(fi_cq_sread(it.cq, entries, 1, NULL, -1) == -FI_EAGAIN);
    close_end(&it);
  }
}

static uint64_t expose(void *start, size_t len, uint64_t access, struct fid_mr **mr) {
  OK(fi_mr_reg(b.domain, start, len, access, 0, 0, 0, mr, NULL));
  return fi_mr_key(*mr);
}

static void rma(void) {
  static char back[LONG];
  struct fid_mr *mr, *read_only;
  uint64_t key = expose(in, LONG, FI_REMOTE_READ | FI_REMOTE_WRITE, &mr);
  for (size_t len = 1; len < LONG; len *= 30) {
    RETRY(fi_write(a.ep, out + len % 7, len, NULL, 1, 3, key, &first));
    expect(&a, &first, FI_RMA | FI_WRITE, 0);
    ASSERT(!memcmp(in + 3, out + len % 7, len));
    RETRY(fi_readv(a.ep, (struct iovec[]){{back, 1}, {back + 1, len - 1}}, NULL, 2, 1, 3, key,
                   &first));
    expect(&a, &first, FI_RMA | FI_READ, 0);
    ASSERT(!memcmp(back, in + 3, len));
  }
  uint64_t done = fi_cntr_read(a.writes);
  OK(fi_inject_writedata(a.ep, "hello", 6, 42, 1, 10, key));
  struct fi_cq_err_entry entry = expect(&b, NULL, FI_RMA | FI_REMOTE_WRITE | FI_REMOTE_CQ_DATA, 0);
  ASSERT(entry.data == 42 && entry.len == 6 && !strcmp(in + 10, "hello") &&
         !fi_cntr_wait(a.writes, done + 1, -1));

  uint64_t other = expose(out, 8, FI_REMOTE_READ, &read_only);
  RETRY(fi_write(a.ep, in, 8, NULL, 1, 0, other, &first));
  expect(&a, &first, FI_RMA | FI_WRITE, FI_EACCES);
  RETRY(fi_read(a.ep, back, 8, NULL, 1, 1, other, &first));
  expect(&a, &first, FI_RMA | FI_READ, FI_EINVAL);
  OK(fi_close(&mr->fid) || fi_close(&read_only->fid));
  for (uint64_t wrong = 0; wrong < 2; wrong++) {
    RETRY(fi_write(a.ep, "late", 5, NULL, 1, 10, key ^ wrong, &first));
    expect(&a, &first, FI_RMA | FI_WRITE, FI_ENOKEY);
  }
  ASSERT(!strcmp(in + 10, "hello") && fi_cntr_readerr(a.writes) == 4);
}

static void atomics(void) {
  struct fid_mr *mr;
  int64_t words[3] = {12, 12, 12}, old;
  uint64_t key = expose(words, sizeof words, FI_REMOTE_READ | FI_REMOTE_WRITE, &mr);
  enum fi_op ops[] = {FI_MIN,  FI_MAX,  FI_SUM,          FI_PROD,       FI_BOR,
                      FI_BAND, FI_BXOR, FI_ATOMIC_WRITE, FI_ATOMIC_READ};
  int64_t results[] = {10, 12, 22, 120, 14, 8, 6, 10, 12};
  for (int at = 0; at < 9; at++) {
    // None waits for the one before.
    RETRY(
        fi_inject_atomic(a.ep, ((int64_t[]){12, 12, 12}), 3, 1, 0, key, FI_INT64, FI_ATOMIC_WRITE));
    if (at < 8) OK(fi_atomic(a.ep, &results[0], 1, NULL, 1, 0, key, FI_INT64, ops[at], &first));
    OK(fi_fetch_atomic(a.ep, &(int64_t){10}, 1, NULL, &old, NULL, 1, 8, key, FI_INT64, ops[at],
                       &second));
    if (at < 8) expect(&a, &first, FI_ATOMIC | FI_WRITE, 0);
    expect(&a, &second, FI_ATOMIC | FI_READ, 0);
    ASSERT(old == 12 && words[0] == results[at] && words[1] == results[at] && words[2] == 12);
  }
  for (int64_t expected = 11; expected < 13; expected++) {
    OK(fi_compare_atomic(a.ep, &(int64_t){-1}, 1, NULL, &expected, NULL, &old, NULL, 1, 16, key,
                         FI_INT64, FI_CSWAP, &first));
    expect(&a, &first, FI_ATOMIC | FI_READ, 0);
    ASSERT(old == 12 && words[2] == (expected == 12 ? -1 : 12));
  }
  float halves[] = {0.5f, 1.5f};
  memcpy(words, halves, sizeof halves);
  OK(fi_atomic(a.ep, halves, 2, NULL, 1, 0, key, FI_FLOAT, FI_SUM, &first));
  expect(&a, &first, FI_ATOMIC | FI_WRITE, 0);
  ASSERT(!memcmp(words, (float[]){1, 3}, sizeof halves));

  struct fi_atomic_attr found;
  size_t count;
  ASSERT(!fi_query_atomic(a.domain, FI_UINT16, FI_SUM, &found, FI_FETCH_ATOMIC) &&
         found.size == 2 && found.count == 1);
  ASSERT(fi_atomicvalid(a.ep, FI_DOUBLE, FI_BOR, &count) == -FI_EOPNOTSUPP);
  ASSERT(fi_atomic(a.ep, words, 1, NULL, 1, 0, key, FI_LONG_DOUBLE, FI_SUM, NULL) ==
         -FI_EOPNOTSUPP);
  OK(fi_close(&mr->fid));
}

enum { THREADS = 4, EACH = 500 };

// Any thread may take any completion, whose context is a flag of the thread that waits for it.
static void *exchange(void *number) {
  uint64_t tag = (uintptr_t)number;
  for (int round = 0; round < EACH; round++) {
    int word = -1;
    _Atomic int has_ended = 0;
    OK(fi_trecv(b.ep, &word, sizeof word, NULL, 0, tag, 0, (void *)&has_ended));
    OK(fi_tinject(a.ep, &round, sizeof round, 1, tag));
    for (struct fi_cq_tagged_entry entry; !has_ended; fi_cq_read(a.cq, NULL, 0))
      if (fi_cq_read(b.cq, &entry, 1) == 1) *(_Atomic int *)entry.op_context = 1;
    ASSERT(word == round);
  }
  return NULL;
}

static void threads(void) {
  pthread_t all[THREADS];
  for (uintptr_t at = 0; at < THREADS; at++)
    OK(pthread_create(&all[at], NULL, exchange, (void *)at));
  for (int at = 0; at < THREADS; at++) OK(pthread_join(all[at], NULL));
  ASSERT(fi_cntr_read(a.sends) == THREADS * EACH);
}

// It runs before any end is open, since it forks.
static void death(void) {
  int names[2];
  OK(pipe(names));
  pid_t child = fork();
  open_end(&a, (struct options){.format = FI_CQ_FORMAT_TAGGED});
  if (child == 0) {
    ASSERT(write(names[1], a.name, sizeof a.name) == sizeof a.name);
    OK(fi_trecv(a.ep, in, 8, NULL, FI_ADDR_UNSPEC, 1, 0, &first));
    for (;;) next(&a);
  }
  ASSERT(read(names[0], in, sizeof a.name) == sizeof a.name);
  insert(&a, in);
  send_with(&a, 8, 0, 1, &first, FI_MATCH_COMPLETE);
  expect(&a, &first, FI_TAGGED | FI_SEND, 0);
  send_with(&a, LONG, 0, 2, &first, 0);
  OK(fi_trecv(a.ep, in, 8, NULL, 0, 1, 0, &first));
  ASSERT(!kill(child, SIGKILL) && waitpid(child, NULL, 0) == child);
  for (int ended = 0; ended < 2; ended++) {
    struct fi_cq_err_entry entry = next(&a);
    ASSERT(entry.err == FI_ECONNRESET && strstr(entry.err_data, "is lost"));
  }
  // So does the next receive from anyone, and its error comes before a later success.
  OK(fi_trecv(a.ep, in, 8, NULL, FI_ADDR_UNSPEC, 1, 0, &first));
  fi_cq_read(a.cq, NULL, 0);
  insert(&a, a.name);
  send_with(&a, 8, 1, 3, &second, 0);
  ASSERT(next(&a).err == FI_ECONNRESET);
  expect(&a, &second, FI_TAGGED | FI_SEND, 0);
  close_end(&a);
}

static int is_chosen(const char *name, int argc, char **argv) {
  for (int at = 1; at < argc; at++)
    if (!strcmp(argv[at], name)) return 1;
  return argc == 1;
}

int main(int argc, char **argv) {
#define SCENE(name)                                                                                \
  { #name, name }
  struct {
    const char *name;
    void (*run)(void);
  } scenes[] = {SCENE(offers), SCENE(addresses),     SCENE(tagged), SCENE(injects),
                SCENE(probes), SCENE(multi_receive), SCENE(levels), SCENE(formats),
                SCENE(rma),    SCENE(atomics),       SCENE(threads)};
  for (size_t at = 0; at < LONG; at++) out[at] = (char)(at * 7 + at / 251);
  if (is_chosen("death", argc, argv)) death(), puts("death");
  for (size_t at = 0; at < sizeof scenes / sizeof *scenes; at++) {
    if (!is_chosen(scenes[at].name, argc, argv)) continue;
    uint64_t binding = scenes[at].run == levels ? FI_SELECTIVE_COMPLETION : 0;
    open_all((struct options){.format = FI_CQ_FORMAT_TAGGED, .binding = binding});
    scenes[at].run();
    close_end(&a), close_end(&b), close_end(&c);
    puts(scenes[at].name), fflush(stdout);
  }
  printf("libfabric %u\n", FI_MAJOR(fi_version()));
}
