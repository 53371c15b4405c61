// Preloaded after the layer, this makes MPI's results wrong for the calls of the "errors" scene.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <mpi.h>

#define NEXT(name) (__extension__(__typeof__(&name)) dlsym(RTLD_NEXT, #name))

int PMPI_Allreduce(const void *input, void *output, int count, MPI_Datatype type, MPI_Op op,
                   MPI_Comm comm) {
  int result = NEXT(PMPI_Allreduce)(input, output, count, type, op, comm);
  if (op == MPI_BXOR || (op == MPI_MAX && type == MPI_DOUBLE)) *(char *)output ^= 1;
  return result;
}

int PMPI_Bcast(void *buffer, int count, MPI_Datatype type, int root, MPI_Comm comm) {
  int result = NEXT(PMPI_Bcast)(buffer, count, type, root, comm);
  if (type == MPI_BYTE) ((char *)buffer)[5] ^= 1;
  return result;
}
