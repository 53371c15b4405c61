// Tests of the C library, as a C program sees it. Ranks are threads of one process.
#define _GNU_SOURCE
#include <pthread.h>
#include <spinwire.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define ASSERT(holds) assert_at(holds, #holds, __FILE__, __LINE__)
#define OK(call) ASSERT((call) == SPINWIRE_OK)
#define AGAIN(call) ASSERT((call) == SPINWIRE_AGAIN)
#define FAILS(result, words, call)                                                                 \
  ASSERT((call) == SPINWIRE_##result && strstr(spinwire_error_message(), words))

// Defines a test, which `main` finds by itself.
#define TEST(name)                                                                                 \
  static void name(void);                                                                          \
  __attribute__((constructor)) static void add_##name(void) { add_test(#name, name); }             \
  static void name(void)

// Defines a test that runs on each core of a job.
#define JOB(ranks, name)                                                                           \
  static void on_##name(spinwire_core *core, uint32_t rank);                                       \
  TEST(name) { run_job(ranks, on_##name); }                                                        \
  static void on_##name(spinwire_core *core, uint32_t rank)

#define MILLISECOND 1000000

void assert_at(bool holds, const char *what, const char *file, int line);
void add_test(const char *name, void (*test)(void));
void run_job(uint32_t ranks, void (*program)(spinwire_core *core, uint32_t rank));
void on_another_thread(void *(*work)(void *), void *arg);
// A job of one core, with one setting changed.
spinwire_core *open_with(const char *name, const char *value);
uint64_t counter(spinwire_core *core, const char *name);
