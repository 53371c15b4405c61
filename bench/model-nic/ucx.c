// UCX probes a device for optional features, asks each vendor's library about it, and wants to see
// its character device. The real functions would take the model's objects for a provider's.
//
// The verbs header is left out, since only its newer versions declare some of these.
#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

void *ibv_reg_dmabuf_mr(void) {
  errno = EOPNOTSUPP;
  return NULL;
}

int ibv_query_ece(void) { return EOPNOTSUPP; }
int ibv_query_port_speed(void) { return EOPNOTSUPP; }
int efadv_query_device(void) { return EOPNOTSUPP; }

static const char *redirect(const char *path) {
  static const char device[] = "/dev/infiniband/model";
  return strncmp(path, device, sizeof device - 1) ? path : "/dev/null";
}

int stat(const char *path, struct stat *out) { return fstatat(AT_FDCWD, redirect(path), out, 0); }
int __xstat(int version, const char *path, struct stat *out) { return stat(path, out); }
int access(const char *path, int mode) { return faccessat(AT_FDCWD, redirect(path), mode, 0); }
