// Telling the communicators of MPI's world model from those of sessions.
//
// A session's group must not be compared with MPI_COMM_WORLD's: MPICH asserts on that. A session
// also has its own thread level. MPI cannot be asked where a communicator comes from, so an
// attribute is passed down from MPI_COMM_WORLD and MPI_COMM_SELF. MPI copies it to a duplicate, and
// the other constructors are wrapped here.
#include "layer.h"

static int key;
// The last that was found to have the attribute, since looking it up takes a good part of a call.
static _Atomic(MPI_Comm) last;

static int on_delete(MPI_Comm comm, int keyval, void *value, void *unused) {
  (void)comm, (void)keyval, (void)value, (void)unused;
  atomic_store(&last, MPI_COMM_NULL);
  return MPI_SUCCESS;
}

void start_lineage(void) {
  atomic_store(&last, MPI_COMM_NULL);
  PMPI_Comm_create_keyval(MPI_COMM_DUP_FN, on_delete, &key, NULL);
  PMPI_Comm_set_attr(MPI_COMM_WORLD, key, NULL);
  PMPI_Comm_set_attr(MPI_COMM_SELF, key, NULL);
}

bool is_world_model(MPI_Comm comm) {
  if (comm == MPI_COMM_NULL) return false;
  if (comm == MPI_COMM_WORLD || comm == atomic_load(&last)) return true;
  void *value;
  int has_it;
  if (PMPI_Comm_get_attr(comm, key, &value, &has_it) != MPI_SUCCESS || !has_it) return false;
  atomic_store(&last, comm);
  return true;
}

static int inherit(int result, MPI_Comm parent, const MPI_Comm *made) {
  if (result == MPI_SUCCESS && layer.core && *made != MPI_COMM_NULL && is_world_model(parent))
    PMPI_Comm_set_attr(*made, key, NULL);
  return result;
}

int MPI_Comm_create(MPI_Comm comm, MPI_Group group, MPI_Comm *made) {
  return inherit(REAL(Comm_create)(comm, group, made), comm, made);
}

int MPI_Comm_create_group(MPI_Comm comm, MPI_Group group, int tag, MPI_Comm *made) {
  return inherit(REAL(Comm_create_group)(comm, group, tag, made), comm, made);
}

int MPI_Comm_split(MPI_Comm comm, int colour, int order, MPI_Comm *made) {
  return inherit(REAL(Comm_split)(comm, colour, order, made), comm, made);
}

int MPI_Comm_split_type(MPI_Comm comm, int type, int order, MPI_Info info, MPI_Comm *made) {
  return inherit(REAL(Comm_split_type)(comm, type, order, info, made), comm, made);
}

int MPI_Cart_create(MPI_Comm comm, int count, const int sizes[], const int periods[], int reorder,
                    MPI_Comm *made) {
  return inherit(REAL(Cart_create)(comm, count, sizes, periods, reorder, made), comm, made);
}

int MPI_Cart_sub(MPI_Comm comm, const int kept[], MPI_Comm *made) {
  return inherit(REAL(Cart_sub)(comm, kept, made), comm, made);
}

int MPI_Graph_create(MPI_Comm comm, int count, const int index[], const int edges[], int reorder,
                     MPI_Comm *made) {
  return inherit(REAL(Graph_create)(comm, count, index, edges, reorder, made), comm, made);
}

int MPI_Dist_graph_create(MPI_Comm comm, int count, const int sources[], const int degrees[],
                          const int destinations[], const int weights[], MPI_Info info, int reorder,
                          MPI_Comm *made) {
  return inherit(REAL(Dist_graph_create)(comm, count, sources, degrees, destinations, weights, info,
                                         reorder, made),
                 comm, made);
}

int MPI_Dist_graph_create_adjacent(MPI_Comm comm, int in, const int sources[],
                                   const int in_weights[], int out, const int destinations[],
                                   const int out_weights[], MPI_Info info, int reorder,
                                   MPI_Comm *made) {
  return inherit(REAL(Dist_graph_create_adjacent)(comm, in, sources, in_weights, out, destinations,
                                                  out_weights, info, reorder, made),
                 comm, made);
}

int MPI_Intercomm_create(MPI_Comm comm, int leader, MPI_Comm bridge, int remote_leader, int tag,
                         MPI_Comm *made) {
  return inherit(REAL(Intercomm_create)(comm, leader, bridge, remote_leader, tag, made), comm,
                 made);
}

int MPI_Intercomm_merge(MPI_Comm comm, int high, MPI_Comm *made) {
  return inherit(REAL(Intercomm_merge)(comm, high, made), comm, made);
}

ALSO_PMPI(Comm_create);
ALSO_PMPI(Comm_create_group);
ALSO_PMPI(Comm_split);
ALSO_PMPI(Comm_split_type);
ALSO_PMPI(Cart_create);
ALSO_PMPI(Cart_sub);
ALSO_PMPI(Graph_create);
ALSO_PMPI(Dist_graph_create);
ALSO_PMPI(Dist_graph_create_adjacent);
ALSO_PMPI(Intercomm_create);
ALSO_PMPI(Intercomm_merge);
