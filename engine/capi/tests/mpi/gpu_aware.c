// Preloaded after the layer, this makes MPI claim to support CUDA, and carry out the calls of the
// "gpu" scene without touching their buffers.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <mpi.h>

#define NEXT(name) (__extension__(__typeof__(&name)) dlsym(RTLD_NEXT, #name))

int MPIX_Query_cuda_support(void) { return 1; }

int PMPI_Allreduce(const void *input, void *output, int count, MPI_Datatype type, MPI_Op op,
                   MPI_Comm comm) {
  int own = 0;
  return NEXT(PMPI_Allreduce)(input, op == MPI_BXOR ? &own : output, count, type, op, comm);
}

int PMPI_Bcast(void *buffer, int count, MPI_Datatype type, int root, MPI_Comm comm) {
  int own = 0;
  return NEXT(PMPI_Bcast)(root == 1 ? &own : buffer, count, type, root, comm);
}
