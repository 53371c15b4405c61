// Hardware that MPI can use and spinwire cannot: GPUs, and networks with their own interfaces.
#define _GNU_SOURCE
#include "layer.h"

#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define FIND(name) (__extension__(int (*)(void)) dlsym(RTLD_DEFAULT, name))

static const char *first_that(bool (*holds)(const char *), const char *const *names) {
  while (*names && !holds(*names)) names++;
  return *names;
}

static bool exists(const char *path) { return access(path, F_OK) == 0; }

static bool is_turned_on(const char *variable) {
  const char *value = getenv(variable);
  return value && *value && strcmp(value, "0") != 0;
}

static bool answers_yes(const char *function) {
  int (*query)(void) = FIND(function);
  return query && query();
}

// One rank may give host memory where another gives GPU memory, so a call's own pointers cannot
// decide. And MPI may reach a GPU through UCX or libfabric without saying so.
const char *sign_of_gpus(void) {
  static const char *const QUERIES[] = {"MPIX_Query_cuda_support", "MPIX_Query_rocm_support",
                                        "MPIX_Query_hip_support", "MPIX_Query_ze_support", NULL};
  // Those of Cray MPICH, Intel MPI and MVAPICH.
  static const char *const VARIABLES[] = {"MPICH_GPU_SUPPORT_ENABLED", "I_MPI_OFFLOAD",
                                          "MV2_USE_CUDA", "MV2_USE_ROCM", NULL};
  // NVIDIA's, AMD's, and any under WSL.
  static const char *const DEVICES[] = {"/dev/nvidiactl", "/dev/kfd", "/dev/dxg", NULL};
  const char *sign = first_that(answers_yes, QUERIES);
  if (!sign) sign = first_that(is_turned_on, VARIABLES);
  return sign ? sign : first_that(exists, DEVICES);
}

// On Slingshot, Omni-Path and True Scale, verbs is a second network or a slow way onto the first.
static bool has_network_beyond_verbs(void) {
  static const char *const DEVICES[] = {"/dev/cxi0", "/dev/hfi1_0", "/dev/ipath", NULL};
  static int answer = -1;
  if (answer < 0) answer = first_that(exists, DEVICES) != NULL;
  return answer;
}

static enum fabric fabric_to(int rank) {
  const char *name = "shm";
  if (rank != layer.rank && spinwire.fabric_to(layer.core, (uint32_t)rank, &name) != SPINWIRE_OK)
    name = "";
  if (!strcmp(name, "shm")) return SHARED_MEMORY;
  bool is_fast = layer.any_fabric || (!strcmp(name, "verbs") && !has_network_beyond_verbs());
  return is_fast ? FAST_NETWORK : SLOW_NETWORK;
}

enum fabric slowest_fabric(const int *ranks, int count) {
  enum fabric slowest = SHARED_MEMORY, worst = layer.any_fabric ? FAST_NETWORK : SLOW_NETWORK;
  for (int at = 0; at < count && slowest < worst; at++) {
    enum fabric fabric = fabric_to(ranks ? ranks[at] : at);
    if (fabric > slowest) slowest = fabric;
  }
  return slowest;
}
