// Grids, and collectives that are described by a struct.
#include "harness.h"

JOB(4, a_halo_fills_the_ghost_cells_in_each_form) {
  spinwire_group grid, row;
  spinwire_request request;
  size_t shape[2], at[2], size, three[] = {3, 3}, widths[] = {1, 1};
  uint32_t index, cells[3][3];
  OK(spinwire_grid_new(core, SPINWIRE_WORLD, 2, (size_t[]){0, 0}, (bool[]){false, true}, &grid));
  OK(spinwire_grid_shape(core, grid, shape, at));
  ASSERT(shape[0] == 2 && shape[1] == 2 && at[0] == rank / 2 && at[1] == rank % 2);
  OK(spinwire_grid_shift(core, grid, 0, 1, &index));
  ASSERT(index == (rank < 2 ? rank + 2 : SPINWIRE_NOBODY));
  OK(spinwire_grid_index_at(core, grid, (ptrdiff_t[]){1, -1}, &index));
  OK(spinwire_grid_coordinates(core, grid, index, at));
  ASSERT(index == 3 && at[0] == 1 && at[1] == 1);

  OK(spinwire_halo(core, grid, cells, 2, three, widths, SPINWIRE_U32,
                   SPINWIRE_PREPARE | SPINWIRE_CORNERS, &request));
  for (int form = 0; form < 4; form++) {
    memset(cells, 0, sizeof cells);
    cells[1][1] = rank + 1;
    spinwire_request once;
    if (form < 2)
      OK(spinwire_halo(core, grid, cells, 2, three, widths, SPINWIRE_U32, 0, form ? &once : NULL));
    else OK(spinwire_start(core, once = request));
    if (form > 0) OK(spinwire_wait(core, once, NULL));
    uint32_t *inner = cells[rank < 2 ? 2 : 0], *outer = cells[rank < 2 ? 0 : 2];
    ASSERT(cells[1][0] == (rank ^ 1) + 1 && cells[1][2] == (rank ^ 1) + 1 && outer[1] == 0);
    ASSERT(inner[1] == (rank ^ 2) + 1 && inner[0] == (form < 2 ? 0 : (rank ^ 3) + 1));
  }
  OK(spinwire_request_free(core, request));

  uint32_t blocks[4] = {rank, rank, 10 + rank, 20 + rank}, got[4] = {9, 9, 9, 9};
  spinwire_collective swap = {.kind = SPINWIRE_NEIGHBOUR_ALLTOALL,
                              .input = blocks,
                              .output = got,
                              .count = 1,
                              .type = SPINWIRE_U32};
  OK(spinwire_launch(core, grid, &swap, 0, NULL));
  ASSERT(got[rank < 2] == (rank ^ 2) && got[rank >= 2] == 9 && got[2] == 20 + (rank ^ 1));

  OK(spinwire_group_subgroup(core, grid, (uint32_t[]){3, 1}, 2, &row));
  ASSERT((row != 0) == (rank % 2 == 1));
  OK(spinwire_group_dup(core, grid, &grid));
  OK(spinwire_grid_along(core, grid, (size_t[]){1}, 1, &row));
  OK(spinwire_group_size(core, row, &size, NULL));
  OK(spinwire_group_index_of(core, row, rank ^ 2, &index));
  ASSERT(size == 2 && index == SPINWIRE_NOBODY);
  FAILS(ERR_ARGUMENT, "no grid", spinwire_grid_shift(core, SPINWIRE_WORLD, 0, 1, &index));
  OK(spinwire_barrier(core, SPINWIRE_WORLD, NULL));
}

JOB(2, displacements_place_blocks_and_counts_can_be_exchanged) {
  int32_t own[3] = {(int32_t)rank + 1, 7, 8}, all[5] = {0}, *grown = NULL;
  spinwire_collective gather = {.kind = SPINWIRE_ALLGATHERV,
                                .input = own,
                                .output = all,
                                .type = SPINWIRE_I32,
                                .output_counts = (size_t[]){1, 2},
                                .output_displacements = (size_t[]){4, 1}};
  OK(spinwire_launch(core, SPINWIRE_WORLD, &gather, 0, NULL));
  ASSERT(!memcmp(all, (int32_t[]){0, 2, 7, 0, 1}, sizeof all));
  OK(spinwire_launch(core, SPINWIRE_WORLD, &(spinwire_collective){.kind = SPINWIRE_BARRIER}, 0,
                     NULL));

  size_t capacity = 0, received[2];
  for (size_t first = 0; first < 3; first++) {
    size_t sent[] = {first, 3 - first}, each = sent[rank];
    OK(spinwire_alltoallv_into(core, SPINWIRE_WORLD, own, sent, (void **)&grown, &capacity,
                               received, SPINWIRE_I32));
    ASSERT(received[0] == each && received[1] == each && capacity >= 2 * each);
    ASSERT(each == 0 || grown[each] == (rank == 0 || first == 0 ? 2 : own[first]));
  }
  free(grown);

  spinwire_group copy;
  OK(spinwire_group_dup(core, SPINWIRE_WORLD, &copy));
  OK(spinwire_barrier(core, SPINWIRE_WORLD, NULL));
  gather.kind = SPINWIRE_ALLGATHER;
  if (rank == 0)
    FAILS(ERR_ARGUMENT, "does not take", spinwire_launch(core, copy, &gather, 0, NULL));
  else FAILS(ERR_REVOKED, "invalid argument", spinwire_barrier(core, copy, NULL));
}
