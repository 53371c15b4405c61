// Loading libspinwire, which waits until MPI has started.
//
// Many an MPI brings its own libibverbs and hwloc, and a process gets whichever is asked for first.
// libspinwire works with any, and MPI may work only with its own.
#define _GNU_SOURCE
#include "layer.h"

#include <dlfcn.h>

struct library spinwire;

const char *load_library(void) {
  void *library = dlopen("libspinwire.so", RTLD_NOW);
  if (!library) return dlerror();
#define FIND(name)                                                                                 \
  if (!(*(void **)&spinwire.name = dlsym(library, "spinwire_" #name))) return dlerror();
  LIBRARY_CALLS(FIND)
  return NULL;
}

void *next_function(const char *name) { return dlsym(RTLD_NEXT, name); }

// `spinwire mpi` looks for this, and preloads the layer only under a launcher of that version.
#define TEXT(words) #words
#define VERSION(major, minor, release) TEXT(major) "." TEXT(minor) "." TEXT(release)
#if defined OMPI_MAJOR_VERSION
#define BUILT_FOR "Open MPI " VERSION(OMPI_MAJOR_VERSION, OMPI_MINOR_VERSION, OMPI_RELEASE_VERSION)
#elif defined I_MPI_VERSION
#define BUILT_FOR "Intel MPI " I_MPI_VERSION
#elif defined MPICH_VERSION
#define BUILT_FOR "MPICH " MPICH_VERSION
#else
#define BUILT_FOR ""
#endif
__attribute__((used)) static const char MARK[] = "libspinwire_mpi is built for " BUILT_FOR;
