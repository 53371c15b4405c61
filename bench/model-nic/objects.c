// Protection domains, address handles and memory regions. They only need to exist.
#include "model.h"

#undef ibv_reg_mr

static void *duplicate(const void *object, size_t size) {
  void *copy = malloc(size);
  return copy ? memcpy(copy, object, size) : NULL;
}

struct ibv_pd *ibv_alloc_pd(struct ibv_context *context) {
  struct ibv_pd pd = {.context = context};
  return duplicate(&pd, sizeof pd);
}

int ibv_dealloc_pd(struct ibv_pd *pd) {
  free(pd);
  return 0;
}

struct ibv_ah *ibv_create_ah(struct ibv_pd *pd, struct ibv_ah_attr *attr) {
  struct ah ah = {.base = {.context = pd->context, .pd = pd}, .lid = attr->dlid};
  return duplicate(&ah, sizeof ah);
}

int ibv_destroy_ah(struct ibv_ah *ah) {
  free(ah);
  return 0;
}

struct ibv_mr *ibv_reg_mr(struct ibv_pd *pd, void *at, size_t len, int access) {
  struct ibv_mr mr = {
      .context = pd->context, .pd = pd, .addr = at, .length = len, .lkey = 1, .rkey = 1};
  return duplicate(&mr, sizeof mr);
}

struct ibv_mr *ibv_reg_mr_iova2(struct ibv_pd *pd, void *at, size_t len, uint64_t iova,
                                unsigned access) {
  return ibv_reg_mr(pd, at, len, access);
}

int ibv_dereg_mr(struct ibv_mr *mr) {
  free(mr);
  return 0;
}
