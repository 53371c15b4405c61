// A group for each communicator, made at its first collective and kept as an attribute of it.
#include "layer.h"

#include <stdlib.h>

static int key;
static struct route world = {.group = SPINWIRE_WORLD};
static bool has_world;
// The attribute of communicators whose calls MPI keeps.
static struct route none;

// The last communicator that had a route. Looking up an attribute takes a good part of a call.
static struct {
  MPI_Comm comm;
  struct route *route;
} last;

// MPI may delete an attribute on any thread, and in the middle of a collective, so the group is
// freed by the next one.
static _Atomic(struct route *) freed;

static int on_delete(MPI_Comm comm, int keyval, void *value, void *unused) {
  (void)comm, (void)keyval, (void)unused;
  struct route *route = value;
  if (route == &none) return MPI_SUCCESS;
  route->next_freed = atomic_load(&freed);
  while (!atomic_compare_exchange_weak(&freed, &route->next_freed, route)) continue;
  return MPI_SUCCESS;
}

static void release(struct route *route) {
  if (route && route->group) spinwire.group_free(layer.core, route->group);
  free(route);
}

static void release_freed(void) {
  last.route = NULL;
  for (struct route *next, *route = atomic_exchange(&freed, NULL); route; route = next) {
    next = route->next_freed;
    release(route);
  }
}

void start_routes(int size, bool with_world) {
  has_world = with_world;
  world.size = size;
  PMPI_Comm_create_keyval(MPI_COMM_NULL_COPY_FN, on_delete, &key, NULL);
}

// Whether all members are of this MPI_COMM_WORLD. If not, each of them sees some that are not of
// its own.
static bool is_within_world(MPI_Group members, MPI_Group everyone) {
  MPI_Group strangers;
  int count;
  PMPI_Group_difference(members, everyone, &strangers);
  PMPI_Group_size(strangers, &count);
  if (strangers != MPI_GROUP_EMPTY) PMPI_Group_free(&strangers);
  return count == 0;
}

// This rank's part of a route, or NULL.
static struct route *draft(MPI_Group members, MPI_Group everyone, int size, uint64_t label) {
  struct route *route = calloc(1, sizeof *route);
  int *places = calloc(2 * (size_t)size, sizeof *places);
  if (route && places) {
    int *ranks = places + size;
    for (int place = 0; place < size; place++) places[place] = place;
    PMPI_Group_translate_ranks(members, size, places, everyone, ranks);
    route->size = size;
    int fast = 0;
    while (fast < size && is_fabric_fast(ranks[fast])) fast++;
    if (fast == size)
      spinwire.group_of(layer.core, (uint32_t *)ranks, (size_t)size, label, &route->group);
  }
  free(places);
  if (route && route->group) return route;
  release(route);
  return NULL;
}

static struct route *agree(MPI_Comm comm, MPI_Group members, MPI_Group everyone, int size) {
  static uint64_t count;
  uint64_t label = (uint64_t)layer.rank << 40 | ++count;
  PMPI_Bcast(&label, 1, MPI_UINT64_T, 0, comm);
  struct route *route = draft(members, everyone, size, label);
  // This also keeps every member from using the group before all have it.
  int all_have_it = route != NULL;
  PMPI_Allreduce(MPI_IN_PLACE, &all_have_it, 1, MPI_INT, MPI_MIN, comm);
  if (all_have_it) return route;
  release(route);
  return &none;
}

static struct route *make_route(MPI_Comm comm) {
  int is_inter, size;
  PMPI_Comm_test_inter(comm, &is_inter);
  PMPI_Comm_size(comm, &size);
  if (is_inter || size == 1) return &none;
  MPI_Group members, everyone;
  PMPI_Comm_group(comm, &members);
  PMPI_Comm_group(layer.world, &everyone);
  struct route *route =
      is_within_world(members, everyone) ? agree(comm, members, everyone, size) : &none;
  PMPI_Group_free(&members);
  PMPI_Group_free(&everyone);
  return route;
}

const struct route *find_route(MPI_Comm comm) {
  if (atomic_load(&freed)) release_freed();
  if (comm == MPI_COMM_WORLD) return has_world ? &world : NULL;
  if (last.route && comm == last.comm) return last.route;
  struct route *route;
  int is_known;
  if (PMPI_Comm_get_attr(comm, key, &route, &is_known) != MPI_SUCCESS) return NULL;
  if (!is_known) {
    route = make_route(comm);
    PMPI_Comm_set_attr(comm, key, route);
  }
  last.comm = comm;
  return last.route = route == &none ? NULL : route;
}
