// A group for each communicator, kept as an attribute of it.
#include "layer.h"

#include <stdlib.h>

// Making a group costs as much as about so many calls gain, so MPI keeps that many first.
enum { FIRST_CALLS = 32 };

static int key;
static struct route world = {.group = SPINWIRE_WORLD};
static bool has_world;

// The last communicator that had a group, unless several threads may ask. Looking up an attribute
// takes a good part of a call.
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
  if (!route->group) return free(route), MPI_SUCCESS;
  route->next_freed = atomic_load(&freed);
  while (!atomic_compare_exchange_weak(&freed, &route->next_freed, route)) continue;
  return MPI_SUCCESS;
}

static void release_freed(void) {
  lock_core();
  last.route = NULL;
  for (struct route *next, *route = atomic_exchange(&freed, NULL); route; route = next) {
    next = route->next_freed;
    spinwire.group_free(layer.core, route->group);
    free(route);
  }
  unlock_core();
}

void start_routes(int size, bool with_world, bool has_network) {
  world.has_network = has_network;
  has_world = with_world;
  world.size = size;
  world.index = layer.rank;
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

// This rank's part of a group, or 0.
static spinwire_group draft(MPI_Group members, MPI_Group everyone, struct route *route,
                            uint64_t label) {
  spinwire_group group = 0;
  int size = route->size;
  int *places = calloc(2 * (size_t)size, sizeof *places);
  if (!places) return 0;
  int *ranks = places + size;
  for (int place = 0; place < size; place++) places[place] = place;
  PMPI_Group_translate_ranks(members, size, places, everyone, ranks);
  lock_core();
  enum fabric fabric = slowest_fabric(ranks, size);
  route->has_network = fabric != SHARED_MEMORY;
  if (fabric != SLOW_NETWORK)
    spinwire.group_of(layer.core, (uint32_t *)ranks, (size_t)size, label, &group);
  unlock_core();
  free(places);
  return group;
}

static spinwire_group agree(MPI_Comm comm, MPI_Group members, MPI_Group everyone,
                            struct route *route) {
  static _Atomic uint64_t count;
  uint64_t label = (uint64_t)layer.rank << 40 | ++count;
  REAL(Bcast)(&label, 1, MPI_UINT64_T, 0, comm);
  spinwire_group group = draft(members, everyone, route, label);
  // This also keeps every member from using the group before all have it.
  int all_have_it = group != 0;
  REAL(Allreduce)(MPI_IN_PLACE, &all_have_it, 1, MPI_INT, MPI_MIN, comm);
  if (all_have_it || !group) return group;
  lock_core();
  spinwire.group_free(layer.core, group);
  unlock_core();
  return 0;
}

static void make_group(MPI_Comm comm, struct route *route) {
  int is_inter;
  PMPI_Comm_test_inter(comm, &is_inter);
  PMPI_Comm_size(comm, &route->size);
  PMPI_Comm_rank(comm, &route->index);
  if (is_inter || route->size == 1) return;
  MPI_Group members, everyone;
  PMPI_Comm_group(comm, &members);
  PMPI_Comm_group(layer.world, &everyone);
  if (is_within_world(members, everyone)) route->group = agree(comm, members, everyone, route);
  PMPI_Group_free(&members);
  PMPI_Group_free(&everyone);
}

enum reason find_route(MPI_Comm comm, bool is_blocking, const struct route **found) {
  if (atomic_load(&freed)) release_freed();
  if (comm == MPI_COMM_WORLD) return *found = &world, has_world ? TAKEN : OTHER_COMMUNICATOR;
  if (!layer.is_multiple && last.route && comm == last.comm) return *found = last.route, TAKEN;
  struct route *route;
  int is_known;
  if (PMPI_Comm_get_attr(comm, key, &route, &is_known) != MPI_SUCCESS) return OTHER_COMMUNICATOR;
  if (!is_known) {
    // A rank that lost count would leave the others waiting.
    if (!(route = calloc(1, sizeof *route))) PMPI_Abort(comm, 1);
    PMPI_Comm_set_attr(comm, key, route);
  }
  if (route->calls < FIRST_CALLS || (route->calls == FIRST_CALLS && !is_blocking)) {
    route->calls += route->calls < FIRST_CALLS;
    return NEW_COMMUNICATOR;
  }
  if (route->calls == FIRST_CALLS) route->calls++, make_group(comm, route);
  if (!route->group) return OTHER_COMMUNICATOR;
  if (!layer.is_multiple) last.comm = comm, last.route = route;
  return *found = route, TAKEN;
}
