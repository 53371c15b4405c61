// MPI's waits and tests, which also end the layer's non-blocking collectives.
#include "layer.h"

#define TEST(name, parameters, arguments)                                                          \
  int MPI_##name parameters {                                                                      \
    poll_requests();                                                                               \
    return REAL(name) arguments;                                                                   \
  }                                                                                                \
  ALSO_PMPI(name);

// While a collective is running, a wait is a loop of tests.
#define WAIT(name, parameters, arguments, test, has_ended)                                         \
  int MPI_##name parameters {                                                                      \
    for (int flag = 0; poll_requests();) {                                                         \
      int code = test;                                                                             \
      if (code != MPI_SUCCESS || flag || (has_ended)) return code;                                 \
    }                                                                                              \
    return REAL(name) arguments;                                                                   \
  }                                                                                                \
  ALSO_PMPI(name);

// clang-format off
TEST(Test, (MPI_Request *it, int *flag, MPI_Status *status), (it, flag, status))
TEST(Request_get_status, (MPI_Request it, int *flag, MPI_Status *status), (it, flag, status))
TEST(Testall, (int count, MPI_Request all[], int *flag, MPI_Status *statuses),
     (count, all, flag, statuses))
TEST(Testany, (int count, MPI_Request all[], int *index, int *flag, MPI_Status *status),
     (count, all, index, flag, status))
TEST(Testsome, (int count, MPI_Request all[], int *ended, int indices[], MPI_Status *statuses),
     (count, all, ended, indices, statuses))

#if MPI_VERSION * 10 + MPI_SUBVERSION >= 41
TEST(Request_get_status_all, (int count, const MPI_Request all[], int *flag, MPI_Status *statuses),
     (count, all, flag, statuses))
TEST(Request_get_status_any,
     (int count, const MPI_Request all[], int *index, int *flag, MPI_Status *status),
     (count, all, index, flag, status))
TEST(Request_get_status_some,
     (int count, const MPI_Request all[], int *ended, int indices[], MPI_Status *statuses),
     (count, all, ended, indices, statuses))
#endif

WAIT(Wait, (MPI_Request *it, MPI_Status *status), (it, status), REAL(Test)(it, &flag, status), false)
WAIT(Waitall, (int count, MPI_Request all[], MPI_Status *statuses), (count, all, statuses),
     REAL(Testall)(count, all, &flag, statuses), false)
WAIT(Waitany, (int count, MPI_Request all[], int *index, MPI_Status *status),
     (count, all, index, status), REAL(Testany)(count, all, index, &flag, status), false)
WAIT(Waitsome, (int count, MPI_Request all[], int *ended, int indices[], MPI_Status *statuses),
     (count, all, ended, indices, statuses), REAL(Testsome)(count, all, ended, indices, statuses),
     *ended != 0)
// clang-format on
