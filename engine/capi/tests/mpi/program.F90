! One of each call from Fortran, through the binding that BINDING_F08 or BINDING_HEADER chooses.
program sums
#if defined BINDING_F08
  use mpi_f08
#elif !defined BINDING_HEADER
  use mpi
#endif
  implicit none
#if defined BINDING_HEADER
  include 'mpif.h'
#endif
  integer :: error, rank, word
  double precision :: total

  call MPI_Init(error)
  call MPI_Comm_rank(MPI_COMM_WORLD, rank, error)
  total = rank + 1
  word = rank
  call MPI_Allreduce(MPI_IN_PLACE, total, 1, MPI_DOUBLE_PRECISION, MPI_SUM, MPI_COMM_WORLD, error)
  call MPI_Bcast(word, 1, MPI_INTEGER, 1, MPI_COMM_WORLD, error)
  call MPI_Barrier(MPI_COMM_WORLD, error)
  if (rank == 0) print '(I0, 1X, I0)', nint(total), word
  call MPI_Finalize(error)
end program
