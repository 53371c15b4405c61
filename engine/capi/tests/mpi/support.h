// What the MPI test programs share. It wants _GNU_SOURCE.
#include <dlfcn.h>
#include <mpi.h>
#include <stdio.h>

#define WORLD MPI_COMM_WORLD
#define ASSERT(holds) assert_at(holds, #holds, __LINE__)
// MPI's own function, which the layer hides under both of its names.
#define OWN(name) (__extension__(__typeof__(&MPI_##name)) own_function("PMPI_" #name))

// So many collectives on a new communicator are left to MPI.
enum { FIRST_CALLS = 32 };
static int rank, size;

static void assert_at(int holds, const char *what, int line) {
  if (holds) return;
  fprintf(stderr, "rank %d, line %d: %s\n", rank, line, what);
  MPI_Abort(WORLD, 1);
}

static void *own_function(const char *name) {
  Dl_info mpi;
  ASSERT(dladdr(dlsym(RTLD_DEFAULT, "PMPI_Comm_rank"), &mpi));
  return dlsym(dlopen(mpi.dli_fname, RTLD_LAZY | RTLD_NOLOAD), name);
}
