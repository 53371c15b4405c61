// Loading libspinwire, which waits until MPI has started.
//
// Many an MPI brings its own libibverbs and hwloc, and a process gets whichever is asked for first.
// libspinwire works with any, and MPI may work only with its own.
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
