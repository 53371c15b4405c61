// Preloaded, this makes libibverbs report FORK_STATUS. With FORK_INIT, ibv_fork_init returns that,
// there is one device that cannot be opened, and both calls are listed on standard error.
#include <errno.h>
#include <stdio.h>

int ibv_is_fork_initialized(void) { return FORK_STATUS; }

#ifdef FORK_INIT
int ibv_fork_init(void) {
  fputs("[fork_init]", stderr);
  return FORK_INIT;
}

void **ibv_get_device_list(int *count) {
  static void *list[] = {"fake0", NULL};
  *count = 1;
  return list;
}

void ibv_free_device_list(void **list) { (void)list; }

const char *ibv_get_device_name(void *device) { return device; }

void *ibv_open_device(void *device) {
  (void)device;
  fputs("[open_device]", stderr);
  errno = ENODEV;
  return NULL;
}
#endif
