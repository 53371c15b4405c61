// What the machine allows two pinned processes. `floor TEST` prints one figure.
//   ring: one-way ns through a bare ring, with one cache line a message and its flag in that line
//   udp:  one-way ns of an 8-byte datagram between two busy-polled loopback sockets
//   copy: MB/s of a 1 MiB memcpy on one core
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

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
  alarm(30);
  return !pid;
}

static double finish(int child, double figure) {
  if (child) _exit(0);
  wait(NULL);
  return figure;
}

static double ring(void) {
  const long rounds = 500000;
  enum { SLOTS = 256, WARM = 1000 };
  struct {
    _Alignas(128) _Atomic long turn;
  }(*rings)[SLOTS] =
      mmap(NULL, 2 * sizeof *rings, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  need(rings != MAP_FAILED, "mmap");
  int me = fork_pinned();
  double start = 0;
  for (long i = 1; i <= WARM + rounds; i++) {
    if (i == WARM + 1) start = now();
    if (!me) atomic_store_explicit(&rings[1][i % SLOTS].turn, i, memory_order_release);
    while (atomic_load_explicit(&rings[me][i % SLOTS].turn, memory_order_acquire) != i) {}
    if (me) atomic_store_explicit(&rings[0][i % SLOTS].turn, i, memory_order_release);
  }
  return finish(me, (now() - start) / rounds / 2);
}

static double udp(void) {
  enum { WARM = 1000, ROUNDS = 50000 };
  int sockets[2];
  struct sockaddr_in at[2];
  for (int i = 0; i < 2; i++) {
    socklen_t len = sizeof at[i];
    at[i] = (struct sockaddr_in){.sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
    sockets[i] = socket(AF_INET, SOCK_DGRAM | SOCK_NONBLOCK, 0);
    need(bind(sockets[i], (void *)&at[i], len) == 0, "bind");
    getsockname(sockets[i], (void *)&at[i], &len);
  }
  int me = fork_pinned();
  char bytes[8] = {0};
  double start = 0;
  for (int i = 0; i < WARM + ROUNDS; i++) {
    if (i == WARM) start = now();
    if (!me) sendto(sockets[0], bytes, 8, 0, (void *)&at[1], sizeof at[1]);
    while (recv(sockets[me], bytes, 8, 0) < 0) {}
    if (me) sendto(sockets[1], bytes, 8, 0, (void *)&at[0], sizeof at[0]);
  }
  return finish(me, (now() - start) / ROUNDS / 2);
}

static double copy(void) {
  enum { SIZE = 1 << 20, ROUNDS = 3000 };
  static char from[SIZE], to[SIZE];
  memset(from, 1, SIZE), memset(to, 2, SIZE);
  double start = now();
  for (int i = 0; i < ROUNDS; i++) {
    memcpy(to, from, SIZE);
    __asm__ volatile("" ::"r"(to), "r"(from) : "memory");
  }
  return (double)SIZE * ROUNDS / (now() - start) * 1e3;
}

int main(int argc, char **argv) {
  const char *test = argc == 2 ? argv[1] : "";
  double (*measure)(void) = NULL;
  if (!strcmp(test, "ring")) measure = ring;
  if (!strcmp(test, "udp")) measure = udp;
  if (!strcmp(test, "copy")) measure = copy;
  if (!measure) return fputs("usage: floor ring|udp|copy\n", stderr), 2;
  printf("%.1f\n", measure());
}
