/* Joins two new TUN interfaces, `near` and `far`, and holds each packet for the given microseconds.
 * It stands in for netem, which some kernels lack. TCP's and UDP's batches pass whole, as they do
 * through a veth. */
#define _GNU_SOURCE
#include <err.h>
#include <fcntl.h>
#include <linux/if.h>
#include <linux/if_tun.h>
#include <poll.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/prctl.h>
#include <time.h>
#include <unistd.h>

/* TUN_F_USO4 and TUN_F_USO6, from Linux 6.2. */
enum { UDP_BATCHES = 0x60, LONGEST = 66000, PACKETS = 1 << 16, BYTES = 16 << 20 };

struct way {
  int from, to;
  struct packet {
    int64_t due;
    size_t at, len;
  } packets[PACKETS];
  size_t first, end, at, held;
  char bytes[BYTES + LONGEST];
};

static int64_t now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec * 1000000000 + time.tv_nsec;
}

static int open_tun(const char *name) {
  struct ifreq request = {.ifr_flags = IFF_TUN | IFF_NO_PI | IFF_VNET_HDR};
  strcpy(request.ifr_name, name);
  int tun = open("/dev/net/tun", O_RDWR | O_NONBLOCK);
  if (tun < 0 || ioctl(tun, TUNSETIFF, &request) ||
      ioctl(tun, TUNSETOFFLOAD, TUN_F_CSUM | TUN_F_TSO4 | TUN_F_TSO6 | UDP_BATCHES))
    err(1, "cannot make the interface %s", name);
  return tun;
}

/* Returns when its next packet is due. */
static int64_t pass(struct way *way, int64_t delay) {
  ssize_t len;
  while (way->end - way->first < PACKETS && way->held + 2 * LONGEST < BYTES &&
         (len = read(way->from, way->bytes + way->at, LONGEST)) > 0) {
    way->packets[way->end++ % PACKETS] = (struct packet){now() + delay, way->at, len};
    way->at = way->at + len < BYTES ? way->at + len : 0;
    way->held += len;
  }
  for (; way->first < way->end; way->first++) {
    struct packet *packet = &way->packets[way->first % PACKETS];
    if (packet->due > now()) return packet->due;
    /* It is lost if the other interface is not up yet. */
    (void)!write(way->to, way->bytes + packet->at, packet->len);
    way->held -= packet->len;
  }
  return INT64_MAX;
}

int main(int argc, char **argv) {
  static struct way ways[2];
  if (argc != 2) errx(2, "usage: delay MICROSECONDS");
  int64_t delay = atoll(argv[1]) * 1000;
  ways[0].from = ways[1].to = open_tun("near");
  ways[1].from = ways[0].to = open_tun("far");
  prctl(PR_SET_TIMERSLACK, 1000);
  for (;;) {
    int64_t one = pass(&ways[0], delay), other = pass(&ways[1], delay);
    int64_t wait = (one < other ? one : other) - now();
    struct timespec pause = {0, wait < 0 ? 0 : wait > 100000000 ? 100000000 : wait};
    struct pollfd tuns[] = {{ways[0].from, POLLIN, 0}, {ways[1].from, POLLIN, 0}};
    ppoll(tuns, 2, &pause, NULL);
  }
}
