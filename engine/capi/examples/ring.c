// Each rank greets the next, and all count the bytes.
//
//   cc ring.c $(pkg-config --cflags --libs spinwire) -o ring && spinwire run -n 3 -- ./ring
#include <spinwire.h>
#include <stdio.h>
#include <stdlib.h>

static void check(spinwire_result result) {
  if (result == SPINWIRE_OK) return;
  fprintf(stderr, "ring: %s\n", spinwire_error_message());
  exit(1);
}

int main(void) {
  spinwire_core *core;
  check(spinwire_open(NULL, &core));
  uint32_t rank = spinwire_rank(core), size = spinwire_size(core);

  char inbox[64];
  spinwire_request receive;
  spinwire_status status;
  check(spinwire_irecv(core, SPINWIRE_ANY_RANK, 7, inbox, sizeof inbox, &receive));
  check(spinwire_send(core, (rank + 1) % size, 7, "hello", 5));
  check(spinwire_wait(core, receive, &status));

  uint64_t bytes = status.len;
  check(spinwire_allreduce(core, SPINWIRE_WORLD, &bytes, &bytes, 1, SPINWIRE_U64, SPINWIRE_SUM,
                           NULL));
  printf("rank %u heard %.*s from rank %u; %u bytes in all\n", rank, (int)status.len, inbox,
         status.rank, (unsigned)bytes);
  check(spinwire_close(core));
}
