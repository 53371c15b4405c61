// spinwire: reliable tagged messages, collectives and calls over shared memory, RDMA and UDP.
//
// This file is generated from the library's source. These rules hold for all of it:
//
// - A function returns SPINWIRE_OK or an error, and spinwire_error_message() then says more. The
//   core stays usable. What a function writes through its last arguments is zero after an error,
//   unless it says otherwise.
// - A pointer may be NULL only where that is said, and for a buffer of no bytes. Otherwise that is
//   SPINWIRE_ERR_ARGUMENT. A buffer needs no alignment.
// - A core belongs to the thread that opened it. From another, functions give
//   SPINWIRE_ERR_WRONG_THREAD, unless they are marked "any thread".
// - Requests, claims, groups and calls are numbers, and never 0. One that has ended, or is another core's,
//   gives SPINWIRE_ERR_STALE. A handle that is a pointer must not be used once it has been freed.
// - A callback gets back the `arg` that came with it. It must return: no exception and no longjmp
//   may leave it. Within it, its core takes only the functions marked "any thread" or, if it is
//   given the core, "also in a callback". Others give SPINWIRE_ERR_IN_CALLBACK.

#ifndef SPINWIRE_H
#define SPINWIRE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

// The type of a struct of `size` bytes, below 64 KiB. Only an op from spinwire_op_new() reduces it.
#define SPINWIRE_BYTES(size) (SPINWIRE_OPAQUE + (spinwire_type)(size))

// A method of one version of a class of service. The numbers are the program's, of 32, 16 and 16
// bits.
#define SPINWIRE_PROCEDURE(service, version, method) \
  ((uint64_t)(uint32_t)(service) << 32 | (uint64_t)(uint16_t)(version) << 16 | (uint16_t)(method))

// This header's release, with three digits for each part: 1002003 is 1.2.3.
#define SPINWIRE_RELEASE 1000

// As a time-out: none.
#define SPINWIRE_FOREVER UINT64_MAX

// As the source of a receive: any rank, this core included.
#define SPINWIRE_ANY_RANK UINT32_MAX

// As the tag of a receive: any. All other values are the program's.
#define SPINWIRE_ANY_TAG UINT64_MAX

// As the index of a member: none, as beyond the edge of a grid.
#define SPINWIRE_NOBODY (UINT32_MAX - 1)

// The most axes that an array may have.
#define SPINWIRE_MAX_AXES 4

// How an operation ended. Later releases may add errors.
enum spinwire_result
#if defined(__cplusplus) || __STDC_VERSION__ >= 202311L
  : int32_t
#endif // defined(__cplusplus) || __STDC_VERSION__ >= 202311L
 {
  // It did what was asked.
  SPINWIRE_OK = 0,
  // There is no message, value or room for now. This is no error, and has no message.
  SPINWIRE_AGAIN = 1,
  // A pointer is NULL, or an argument makes no sense.
  SPINWIRE_ERR_ARGUMENT = 2,
  // The request, group or call has ended, or is another core's.
  SPINWIRE_ERR_STALE = 3,
  // The core is another thread's, or another thread is using this end of a ring.
  SPINWIRE_ERR_WRONG_THREAD = 4,
  // A callback may not use this function.
  SPINWIRE_ERR_IN_CALLBACK = 5,
  // A setting is unknown, or has a value that cannot be used.
  SPINWIRE_ERR_SETTING = 6,
  // The job could not be formed, or a fabric could not be opened.
  SPINWIRE_ERR_SETUP = 7,
  // Memory has run out, or the core holds too many requests.
  SPINWIRE_ERR_NO_MEMORY = 8,
  // The core's time-out has passed.
  SPINWIRE_ERR_TIMED_OUT = 9,
  // It was cancelled before it finished.
  SPINWIRE_ERR_CANCELLED = 10,
  // The message was longer than the buffer, which holds its beginning.
  SPINWIRE_ERR_TRUNCATED = 11,
  // One end gave up on a long message or call midway.
  SPINWIRE_ERR_ABORTED = 12,
  // The wait could never end: no sender is left, or it is held up by its earlier messages.
  SPINWIRE_ERR_DEADLOCK = 13,
  // The peer, the connection or the ring's other end has closed.
  SPINWIRE_ERR_CLOSED = 14,
  // The peer crashed or fell silent.
  SPINWIRE_ERR_PEER_LOST = 15,
  // Contact with the rank or the service was never made.
  SPINWIRE_ERR_UNREACHABLE = 16,
  // A send that had returned is not known to have arrived.
  SPINWIRE_ERR_UNDELIVERED = 17,
  // Members of a group disagree on a collective. The group is revoked.
  SPINWIRE_ERR_MISMATCH = 18,
  // A member died, left or gave up. spinwire_group_shrink() makes a group of the rest.
  SPINWIRE_ERR_REVOKED = 19,
  // The peer has no such procedure.
  SPINWIRE_ERR_NO_PROCEDURE = 20,
  // The request or the reply is longer than its receiver ever takes.
  SPINWIRE_ERR_TOO_LARGE = 21,
  // The peer has no room for the call now.
  SPINWIRE_ERR_OVERLOADED = 22,
  // The service takes no more calls.
  SPINWIRE_ERR_DRAINING = 23,
  // The handler failed the call, or gave no answer.
  SPINWIRE_ERR_HANDLER = 24,
  // A fault in the library. Close the core.
  SPINWIRE_ERR_INTERNAL = 25,
  // A started send was given up after its bytes had left, and may still be received.
  SPINWIRE_ERR_IN_DOUBT = 26,
  // A message's length is no whole number of elements, so its sender has used another type.
  SPINWIRE_ERR_PARTIAL_ELEMENT = 27,
  // The key is wrong or another core's, or its region has been revoked.
  SPINWIRE_ERR_KEY = 28,
  // A one-sided operation does not lie within its region.
  SPINWIRE_ERR_OUT_OF_BOUNDS = 29,
  // An atomic's address is no multiple of its size.
  SPINWIRE_ERR_MISALIGNED = 30,
  // The region was exposed without the right that the operation needs.
  SPINWIRE_ERR_NOT_ALLOWED = 31,
};
#ifndef __cplusplus
#if __STDC_VERSION__ >= 202311L
typedef enum spinwire_result spinwire_result;
#else
typedef int32_t spinwire_result;
#endif // __STDC_VERSION__ >= 202311L
#endif // __cplusplus

// How much a line of the log matters.
enum spinwire_level
#if defined(__cplusplus) || __STDC_VERSION__ >= 202311L
  : int32_t
#endif // defined(__cplusplus) || __STDC_VERSION__ >= 202311L
 {
  // Something has failed.
  SPINWIRE_LOG_ERROR = 1,
  // Something is not as it should be.
  SPINWIRE_LOG_WARN = 2,
  // A core has joined, or the like.
  SPINWIRE_LOG_INFO = 3,
  // Details of connections.
  SPINWIRE_LOG_DEBUG = 4,
  // Each datagram.
  SPINWIRE_LOG_TRACE = 5,
};
#ifndef __cplusplus
#if __STDC_VERSION__ >= 202311L
typedef enum spinwire_level spinwire_level;
#else
typedef int32_t spinwire_level;
#endif // __STDC_VERSION__ >= 202311L
#endif // __cplusplus

// News of a peer. Later releases may add kinds, which a program passes over.
enum spinwire_event
#if defined(__cplusplus) || __STDC_VERSION__ >= 202311L
  : int32_t
#endif // defined(__cplusplus) || __STDC_VERSION__ >= 202311L
 {
  // A connection has been made, or a rank has had its first call from or to this core.
  SPINWIRE_PEER_JOINED = 1,
  // The connection has been closed.
  SPINWIRE_PEER_LEFT = 2,
  // The peer has crashed or fallen silent.
  SPINWIRE_PEER_LOST = 3,
};
#ifndef __cplusplus
#if __STDC_VERSION__ >= 202311L
typedef enum spinwire_event spinwire_event;
#else
typedef int32_t spinwire_event;
#endif // __STDC_VERSION__ >= 202311L
#endif // __cplusplus

// How a process joins its job and sets up its cores. One thread at a time may change it.
typedef struct spinwire_config spinwire_config;

// One rank of a job: a thread's own queues.
typedef struct spinwire_core spinwire_core;

// A process's cores that have joined their job, and wait for threads.
typedef struct spinwire_job spinwire_job;

// An address at which clients find a service. Any thread may use it.
typedef struct spinwire_listener spinwire_listener;

// The end of a ring that pointers come out of. Any thread may use it, but one at a time.
typedef struct spinwire_receiver spinwire_receiver;

// The end of a ring that pointers go in by. Any thread may use it, but one at a time.
typedef struct spinwire_sender spinwire_sender;

// Takes one line of the log, without a newline. Any thread may call it, and several at once.
typedef void (*spinwire_logger)(void *arg, spinwire_level level, const char *line);

// Fills `all` with the `len` bytes at `own` of every process, in order, as MPI_Allgather does.
// Returns 0, or anything else if it has failed.
typedef int (*spinwire_exchange)(void *arg, const void *own, size_t len, void *all);

// Keeps something else going while a core waits.
typedef void (*spinwire_hook)(void *arg);

// Describes a message. Wherever an operation fills one in, it may be given NULL.
typedef struct spinwire_status {
  // Its tag.
  uint64_t tag;
  // Its length in bytes. After SPINWIRE_ERR_TRUNCATED, that is more than was received.
  size_t len;
  // The rank in the job of who sent it or, for a send, of who it went to.
  uint32_t rank;
  // That rank's index in the message's group. It is 0 after an error.
  uint32_t index;
  // Its length in elements. It is 0 after an error.
  size_t count;
} spinwire_status;

// A send, receive, collective, call or one-sided operation that has been started. It goes on while its thread does other
// things, until spinwire_wait() or spinwire_cancel() releases it. Errors come from those. A
// collective with an op from spinwire_op_new() goes on only within operations on its core.
//
// One that was made with SPINWIRE_PREPARE is idle at first, and again wherever another would be
// released. spinwire_start() runs it, and only spinwire_request_free() releases it.
typedef uint64_t spinwire_request;

// Options of a function: 0, or those that it names, joined with `|`.
typedef uint32_t spinwire_flags;

// Ranks that exchange messages and run collectives together, as one member holds them. The other end
// of a message goes by its index in the group. A root goes by its rank in the
// job, and blocks and counts are in the order of the members.
typedef uint64_t spinwire_group;

// What a collective's buffers hold: SPINWIRE_I8 or the like, or SPINWIRE_BYTES(size).
typedef uint64_t spinwire_type;

// Combines the elements in `len` bytes of `lower` with those of `higher`, one by one, into `out`,
// which may be either of them. `lower` comes from lower members. It runs on the core's thread.
// The pointers are aligned as the program's buffers and malloc() are.
typedef void (*spinwire_combine)(void *arg,
                                 const void *lower,
                                 const void *higher,
                                 void *out,
                                 size_t len);

// How elements are combined: SPINWIRE_SUM or the like, or one from spinwire_op_new().
typedef uint64_t spinwire_op;

// The elements of a message, and where they lie. Only the four functions below fill one in. It owns
// nothing, and a mistake in it is reported by the operation that gets it.
//
// A message is its elements in order, so the two ends need not have the same layout.
typedef struct spinwire_data {
  const void *start;
  spinwire_type element;
  uint32_t layout;
  uint32_t axes;
  size_t first;
  size_t extents[SPINWIRE_MAX_AXES];
  size_t strides[SPINWIRE_MAX_AXES];
} spinwire_data;

// A piece of a gather or scatter list. It is laid out as a `struct iovec` is.
typedef struct spinwire_piece {
  // Its first byte.
  void *start;
  // Its length in bytes.
  size_t len;
} spinwire_piece;

// A message that spinwire_group_probe() has kept from every other receive.
typedef uint64_t spinwire_claim;

// Which collective a spinwire_collective is.
typedef uint32_t spinwire_kind;

// The arguments of any collective, for spinwire_launch(). Start from all zeroes, and set those that the
// function of the same name has.
typedef struct spinwire_collective {
  // SPINWIRE_ALLREDUCE or the like.
  spinwire_kind kind;
  // The root's rank in the job.
  uint32_t root;
  // A broadcast has its data as both input and output.
  const void *input;
  // If it is `input`, the collective is in place.
  void *output;
  // The elements in a vector or a block.
  size_t count;
  // That of the elements.
  spinwire_type type;
  // What a reduction combines them with.
  spinwire_op op;
  // The elements in each block of the input: for scatterv, alltoallv and reduce_scatterv.
  const size_t *input_counts;
  // The same for the output: for gatherv, allgatherv and alltoallv.
  const size_t *output_counts;
  // The element at which each of those blocks of the input starts, except for reduce_scatterv. With
  // NULL, they follow each other without gaps.
  const size_t *input_displacements;
  // The same for the output. Its blocks must not overlap, and what lies between them is left alone.
  const size_t *output_displacements;
  // Zeroes, for later releases.
  uint64_t reserved[4];
} spinwire_collective;

// One connection of one core: to a rank of its job, a service or a client. Once that has ended,
// its calls give SPINWIRE_ERR_CLOSED, and a peer that comes again has another number.
typedef uint64_t spinwire_peer;

// What is called, from SPINWIRE_PROCEDURE(). Every core answers the highest number by itself, with
// no bytes, so that cannot be registered.
typedef uint64_t spinwire_procedure;

// Takes the end of a call. After an error, the spinwire_error_ functions tell of it. That, and
// `reply`, last until this returns.
typedef void (*spinwire_on_reply)(void *arg,
                                  spinwire_core *core,
                                  spinwire_result result,
                                  const void *reply,
                                  size_t len);

// A call that spinwire_start_call() has started, until its callback runs.
typedef uint64_t spinwire_outgoing;

// A call that has come to this core, until it is answered. The number may visit other threads, but
// only its core can answer.
typedef uint64_t spinwire_incoming;

// Serves a procedure, and must not block. `request` has no alignment, and lasts until this
// returns. By then the call is answered or deferred; otherwise its caller gets
// SPINWIRE_ERR_HANDLER, unless it is one-way.
//
// Handlers, and all other callbacks, run on the core's thread whenever the core polls or waits: in
// spinwire_idle(), a receive or a collective alike. spinwire_hold_handlers() keeps them from that.
typedef void (*spinwire_handler)(void *arg,
                                 spinwire_core *core,
                                 spinwire_incoming call,
                                 spinwire_peer peer,
                                 const void *request,
                                 size_t len);

// Takes news of a peer. `reason` says who has gone and why, and lasts until this returns.
typedef void (*spinwire_on_event)(void *arg,
                                  spinwire_core *core,
                                  spinwire_peer peer,
                                  spinwire_event event,
                                  const char *reason);

// Sees the first `head_len` bytes of a request of `len`, which is more than 8 KiB, before the rest is
// sent. It runs where a handler could, and must not block.
//
// It returns SPINWIRE_OK to take the request. If it sets `*buffer` to room for `len` bytes, the
// request is received there, and that is the program's again when the handler starts.
// SPINWIRE_ERR_OVERLOADED and SPINWIRE_ERR_TOO_LARGE refuse it with that error. Any other number
// gives the caller SPINWIRE_ERR_HANDLER, with that number as its code.
typedef int32_t (*spinwire_admit)(void *arg,
                                  spinwire_peer peer,
                                  const void *head,
                                  size_t head_len,
                                  size_t len,
                                  void **buffer);

// Takes back a buffer from a spinwire_admit, whose call has ended before its handler could run. It
// may run on any thread, and must neither block nor use the library.
typedef void (*spinwire_give_back)(void *arg, void *buffer);

// Takes the end of a part of a call's bulk. The buffer is the program's again, and the call is still to
// be answered.
typedef void (*spinwire_on_part)(void *arg,
                                 spinwire_core *core,
                                 spinwire_incoming call,
                                 spinwire_result result);

// What others may do to a region: one or more of the following, joined with `|`.
typedef uint32_t spinwire_rights;

// Memory that other cores may read and write with no call on this one's part, until
// spinwire_region_revoke().
typedef uint64_t spinwire_region;

// What another core attaches with. Send it as bytes. It is a secret, and gives the region's rights.
typedef struct spinwire_key {
  // They mean nothing to the program.
  uint8_t bytes[16];
} spinwire_key;

// A region as another core reaches it. Offsets in it count bytes.
typedef uint64_t spinwire_remote;

// A region with all rights on each member of a group, and every member's access to all of them. They
// may differ in length. No lock or epoch has to be opened first.
typedef uint64_t spinwire_window;

// Takes a pointer that was sent and will never be received, on the thread of either end.
typedef void (*spinwire_discard)(void *value);

// How long memory stays registered with an RDMA device.
typedef uint32_t spinwire_pinning;

// SPINWIRE_MIN and SPINWIRE_MAX give the best value, with the lowest index that has it.
typedef struct spinwire_located_i64 {
  // The value.
  int64_t value;
  // Where it came from, such as a rank.
  uint64_t index;
} spinwire_located_i64;

// SPINWIRE_MIN and SPINWIRE_MAX give the best value, with the lowest index that has it.
typedef struct spinwire_located_f64 {
  // The value.
  double value;
  // Where it came from, such as a rank.
  uint64_t index;
} spinwire_located_f64;

// Makes a request that can be started many times, and does not start it. Its buffers are the
// library's only while it runs.
#define SPINWIRE_PREPARE 1

// A send ends only once a receive has matched it, however short it is.
#define SPINWIRE_SYNCHRONOUS 2

// Polls once, and returns SPINWIRE_AGAIN in place of waiting.
#define SPINWIRE_NO_WAIT 4

// A halo is also exchanged with the diagonal neighbours.
#define SPINWIRE_CORNERS 8

// The group of all the job's ranks.
#define SPINWIRE_WORLD 1

// The type of int8_t.
#define SPINWIRE_I8 1

// The type of int16_t.
#define SPINWIRE_I16 2

// The type of int32_t.
#define SPINWIRE_I32 3

// The type of int64_t.
#define SPINWIRE_I64 4

// The type of uint8_t.
#define SPINWIRE_U8 5

// The type of uint16_t.
#define SPINWIRE_U16 6

// The type of uint32_t.
#define SPINWIRE_U32 7

// The type of uint64_t.
#define SPINWIRE_U64 8

// The type of an IEEE float of 16 bits.
#define SPINWIRE_F16 9

// The type of a bfloat16.
#define SPINWIRE_BF16 10

// The type of float.
#define SPINWIRE_F32 11

// The type of double.
#define SPINWIRE_F64 12

// The type of spinwire_located_i64.
#define SPINWIRE_LOCATED_I64 13

// The type of spinwire_located_f64.
#define SPINWIRE_LOCATED_F64 14

// For SPINWIRE_BYTES().
#define SPINWIRE_OPAQUE 256

// a + b. Integers wrap.
#define SPINWIRE_SUM 101

// a * b. Integers wrap.
#define SPINWIRE_PRODUCT 102

// The least. Among floats, a NaN on either side gives NaN.
#define SPINWIRE_MIN 103

// The greatest. Among floats, a NaN on either side gives NaN.
#define SPINWIRE_MAX 104

// a & b
#define SPINWIRE_BIT_AND 105

// a | b
#define SPINWIRE_BIT_OR 106

// a ^ b
#define SPINWIRE_BIT_XOR 107

// As spinwire_barrier().
#define SPINWIRE_BARRIER 1

// As spinwire_broadcast().
#define SPINWIRE_BROADCAST 2

// As spinwire_allreduce().
#define SPINWIRE_ALLREDUCE 3

// As spinwire_reduce().
#define SPINWIRE_REDUCE 4

// As spinwire_scan().
#define SPINWIRE_SCAN 5

// As spinwire_exclusive_scan().
#define SPINWIRE_EXCLUSIVE_SCAN 6

// As spinwire_gather().
#define SPINWIRE_GATHER 7

// As spinwire_gatherv().
#define SPINWIRE_GATHERV 8

// As spinwire_scatter().
#define SPINWIRE_SCATTER 9

// As spinwire_scatterv().
#define SPINWIRE_SCATTERV 10

// As spinwire_allgather().
#define SPINWIRE_ALLGATHER 11

// As spinwire_allgatherv().
#define SPINWIRE_ALLGATHERV 12

// As spinwire_alltoall().
#define SPINWIRE_ALLTOALL 13

// As spinwire_alltoallv().
#define SPINWIRE_ALLTOALLV 14

// As spinwire_reduce_scatter().
#define SPINWIRE_REDUCE_SCATTER 15

// As spinwire_reduce_scatterv().
#define SPINWIRE_REDUCE_SCATTERV 16

// On a grid, both buffers have two blocks of `count` for each axis: for the lower neighbour, and for
// the upper. Each member sends its blocks, and gets those for it. One for no neighbour is left alone.
#define SPINWIRE_NEIGHBOUR_ALLTOALL 17

// The same, with both lists of counts.
#define SPINWIRE_NEIGHBOUR_ALLTOALLV 18

// To get from it.
#define SPINWIRE_MAY_READ 1

// To put into it.
#define SPINWIRE_MAY_WRITE 2

// To use atomics and spinwire_accumulate() on it.
#define SPINWIRE_MAY_UPDATE 4

// As the op of an atomic or an accumulate: the operand replaces the element.
#define SPINWIRE_REPLACE 108

// As the op of an atomic: the element is only read, and there is no operand.
#define SPINWIRE_NO_OP 109

// Until the room is needed.
#define SPINWIRE_PIN_CACHED 0

// Until it is invalidated.
#define SPINWIRE_PIN_PERSISTENT 1

// Only while it is being sent.
#define SPINWIRE_PIN_BYPASS 2

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

// Why the last operation of this thread's that failed did so. Never NULL, and valid until another
// fails.
const char *spinwire_error_message(void);

// The other rank that this thread's last error is about, or else SPINWIRE_ANY_RANK.
uint32_t spinwire_error_rank(void);

// After an error of spinwire_call(), spinwire_notify() or a started call: whether the peer may
// have run it. If not, it is safe to make it again.
bool spinwire_error_may_have_run(void);

// After SPINWIRE_ERR_HANDLER, the code that the handler gave spinwire_fail(), or else 0.
uint64_t spinwire_error_handler_code(void);

// Sends the process's log to `logger`, or with NULL to standard error as at first. Once this has
// returned, the earlier one is no longer running.
//
// The `log` setting of the last job that was joined says how much is logged. A logger must return
// promptly, and should not use the library.
spinwire_result spinwire_set_logger(spinwire_logger logger, void *arg);

// The library's release, such as "1.2.3".
const char *spinwire_version(void);

// Reads the file that SPINWIRE_CONFIG names and the SPINWIRE_ variables, and looks for the
// launcher that started this process.
spinwire_result spinwire_config_new(spinwire_config **config);

// Frees it, unless it is NULL. Cores that it has set up go on.
void spinwire_config_free(spinwire_config *config);

// Changes a setting, such as "peer_timeout" to "30s". Names and values are those of the variables,
// with or without the prefix. Some values are found to be wrong only when the job is joined.
spinwire_result spinwire_config_set(spinwire_config *config,
                                    const char *name,
                                    const char *value);

// Reads a setting that is a number, a size in bytes, a time in nanoseconds, or a switch as 0 or 1.
spinwire_result spinwire_config_get(const spinwire_config *config,
                                    const char *name,
                                    uint64_t *value);

// Makes this process a job of its own, whatever started it: a client, say.
spinwire_result spinwire_config_alone(spinwire_config *config);

// Has the job formed through `allgather` and no launcher, with this as `process` of `processes`.
//
// It is called while the job is joined, on that thread, and as often in every process, also if one
// of them cannot join. What it carries includes the job's secret, unless the `key` setting adds to
// that.
spinwire_result spinwire_config_exchange(spinwire_config *config,
                                         uint32_t process,
                                         uint32_t processes,
                                         spinwire_exchange allgather,
                                         void *arg);

// Joins the job with one core, on this thread. With a NULL `config`, the environment decides.
//
// The thread's affinity is left alone, unless the `pin` setting is on. A process may join any
// number of jobs.
spinwire_result spinwire_open(const spinwire_config *config, spinwire_core **core);

// Joins the job with as many cores as the `cores` setting says, and gives that number. `config`
// may be NULL. Until a core is opened, its peers wait for it.
spinwire_result spinwire_join(const spinwire_config *config,
                              spinwire_job **job,
                              uint32_t *cores);

// Opens the process's core number `index` on this thread, which may be any. Cores open and close
// independently of each other, and a thread may have several.
spinwire_result spinwire_job_open(spinwire_job *job,
                                  uint32_t index,
                                  spinwire_core **core);

// Frees it, unless it is NULL. Cores that are open go on, and the others count as lost.
void spinwire_job_free(spinwire_job *job);

// Delivers what has been sent, tells the peers that the core has closed, and frees it with its
// requests, groups and buffers. Receives are cancelled, and collectives are let finish. After the
// core's time-out it gives up, and peers count it as lost, as they do if a process exits with a
// core open.
//
// The core is gone whatever this returns, except for SPINWIRE_ERR_WRONG_THREAD and
// SPINWIRE_ERR_IN_CALLBACK. If its thread ends first, its peers wait for it for ever.
spinwire_result spinwire_close(spinwire_core *core);

// The core's number in its job, or SPINWIRE_ANY_RANK for NULL. Any thread.
uint32_t spinwire_rank(spinwire_core *core);

// The number of ranks in the job, or 0 for NULL. Any thread.
uint32_t spinwire_size(spinwire_core *core);

// Makes the core this thread's, unless it is pinned to another. The program sees to it, as by a
// mutex, that the earlier thread's operations have all returned.
spinwire_result spinwire_take_over(spinwire_core *core);

// From now on, each operation that waits gives SPINWIRE_ERR_TIMED_OUT after so many nanoseconds.
// At first that is SPINWIRE_FOREVER. Also in a callback.
//
// A blocking collective that times out revokes its group. A send or receive that does has sent or
// received nothing.
spinwire_result spinwire_set_timeout(spinwire_core *core, uint64_t nanoseconds);

// Has every operation that waits for more than a few microseconds run `hook` again and again, on
// the core's thread. The core stands still meanwhile, so it must return promptly. A core that
// sleeps wakes for it every 200 microseconds. NULL removes it. spinwire_connect() may not run it,
// nor does a wait for a local peer that has been stopped in the middle of a write.
spinwire_result spinwire_while_waiting(spinwire_core *core,
                                       spinwire_hook hook,
                                       void *arg);

// Makes one pass of the core's loop, and runs the callbacks that are due.
spinwire_result spinwire_poll(spinwire_core *core);

// Like spinwire_poll(), but if the `idle` setting is "sleep", it waits until something has
// happened since it last returned. A loop looks at all that it cares for, and then idles.
spinwire_result spinwire_idle(spinwire_core *core);

// Ends spinwire_idle(), or makes the descriptor readable. Any thread, and also a signal handler.
spinwire_result spinwire_wake(spinwire_core *core);

// A descriptor for the program's own poll or epoll loop, if the `idle` setting is "sleep". Never
// read from it or close it.
spinwire_result spinwire_descriptor(spinwire_core *core, int *descriptor);

// Returns SPINWIRE_OK if the program may now wait for the descriptor to be readable, with no other
// operation in between. SPINWIRE_AGAIN means that something has happened: poll, look, and arm
// again.
spinwire_result spinwire_arm(spinwire_core *core);

// Sends a message, and returns when `data` may be used again. Up to 8 KiB, that is without waiting
// for a receive. Messages between two ranks arrive exactly once, and are matched in order.
spinwire_result spinwire_send(spinwire_core *core,
                              uint32_t to,
                              uint64_t tag,
                              const void *data,
                              size_t len);

// Waits for the oldest message that fits `from` and `tag`, and writes it to `buffer`.
spinwire_result spinwire_recv(spinwire_core *core,
                              uint32_t from,
                              uint64_t tag,
                              void *buffer,
                              size_t capacity,
                              spinwire_status *status);

// Waits for a message that fits, and describes it without receiving it.
spinwire_result spinwire_probe(spinwire_core *core,
                               uint32_t from,
                               uint64_t tag,
                               spinwire_status *status);

// Like spinwire_probe(), but polls once and then returns SPINWIRE_AGAIN if there is none.
spinwire_result spinwire_try_probe(spinwire_core *core,
                                   uint32_t from,
                                   uint64_t tag,
                                   spinwire_status *status);

// Starts a send. `data` must stay as it is until the request has been released.
//
// It needs no further call to leave. The first eight to each peer since the last poll go at once.
// Later short ones may be packed together, and arrive within about 200 microseconds. To pack them
// all behind one doorbell, use spinwire_batch_begin().
spinwire_result spinwire_isend(spinwire_core *core,
                               uint32_t to,
                               uint64_t tag,
                               const void *data,
                               size_t len,
                               spinwire_request *request);

// Starts a receive. `buffer` is the library's until the request has been released.
spinwire_result spinwire_irecv(spinwire_core *core,
                               uint32_t from,
                               uint64_t tag,
                               void *buffer,
                               size_t capacity,
                               spinwire_request *request);

// Waits until every message and one-way call so far has reached its peer. Reports, once, those
// that could not be delivered.
spinwire_result spinwire_flush(spinwire_core *core);

// Opens a batch scope. Until its end, sends and started calls are packed together, and leave behind
// one doorbell. They leave earlier if they fill a batch, and at any operation that polls or waits.
// Scopes may be nested.
spinwire_result spinwire_batch_begin(spinwire_core *core);

// Ends the innermost batch scope. It is an error if there is none.
spinwire_result spinwire_batch_end(spinwire_core *core);

// Names the fabric that carries messages to `rank`: "shm", "verbs", "udp", "xdp", or else "none".
spinwire_result spinwire_fabric_to(spinwire_core *core,
                                   uint32_t rank,
                                   const char **name);

// Waits for a request to end, releases it, and returns how it ended. After SPINWIRE_ERR_TIMED_OUT
// it is not released, and goes on. A collective and a one-sided operation have no status, and a call
// only a length. An idle
// request gives SPINWIRE_OK.
spinwire_result spinwire_wait(spinwire_core *core,
                              spinwire_request request,
                              spinwire_status *status);

// Returns SPINWIRE_OK if spinwire_wait() would return at once, and otherwise SPINWIRE_AGAIN, after
// polling once. It does not release the request.
spinwire_result spinwire_test(spinwire_core *core, spinwire_request request);

// Ends a request now, and releases it. Returns SPINWIRE_ERR_CANCELLED, or else how
// it had already ended. If a local peer has been stopped while it writes to the buffer, this waits
// for it.
//
// The bytes of a send of 8 to 64 KiB leave before it is matched, and a longer one may be read by RDMA.
// So this first hears from its peer whether it was too late.
// With no answer for a second, it returns SPINWIRE_ERR_IN_DOUBT.
//
// A collective cannot be cancelled: revoke its group, and wait.
spinwire_result spinwire_cancel(spinwire_core *core,
                                spinwire_request request,
                                spinwire_status *status);

// Starts an idle request, and returns at once. It allocates nothing.
spinwire_result spinwire_start(spinwire_core *core, spinwire_request request);

// Releases an idle request. One that is running must be waited for or cancelled first.
spinwire_result spinwire_request_free(spinwire_core *core, spinwire_request request);

// Waits until one of the requests has ended, and gives the lowest such index. It releases none.
// Those that are 0 or idle are passed over.
spinwire_result spinwire_wait_any(spinwire_core *core,
                                  const spinwire_request *requests,
                                  size_t count,
                                  size_t *index);

// Does spinwire_wait() for each of the requests, and returns the first error. Those that are 0 are
// passed over, and those that it releases become 0. Callbacks run meanwhile.
//
// `statuses` and `outcomes` may be NULL. Otherwise they get one entry for each request, also after an
// error. After SPINWIRE_ERR_TIMED_OUT, the requests with that outcome go on.
spinwire_result spinwire_wait_all(spinwire_core *core,
                                  spinwire_request *requests,
                                  size_t count,
                                  spinwire_status *statuses,
                                  spinwire_result *outcomes);

// Polls once, writes to `indices` the index of each request that has ended, and gives their number.
// It releases none. Those that are 0 or idle are passed over. `indices` has room for `count`.
spinwire_result spinwire_test_some(spinwire_core *core,
                                   const spinwire_request *requests,
                                   size_t count,
                                   size_t *indices,
                                   size_t *ended);

// Has `token` put in the core's completion queue when a running request ends, or now if it has
// ended. That happens once, and in place of any earlier token for it. The token goes if its request
// is waited for or cancelled first.
spinwire_result spinwire_set_token(spinwire_core *core,
                                   spinwire_request request,
                                   uint64_t token);

// Waits for a token in the completion queue, and takes it. Tokens come in the order in which their
// requests ended, at a cost that does not grow with what is pending. spinwire_wait() for that request
// then returns at once. Callbacks run meanwhile. It takes SPINWIRE_NO_WAIT.
spinwire_result spinwire_next_token(spinwire_core *core,
                                    spinwire_flags flags,
                                    uint64_t *token);

// A blocking collective that makes a new group of the same members, with any grid that it has. A library does that to keep its
// messages and collectives apart from its caller's.
spinwire_result spinwire_group_dup(spinwire_core *core,
                                   spinwire_group parent,
                                   spinwire_group *group);

// A blocking collective that puts the members of `parent` with each `colour` into a new group.
// They are in order of `key`, and where that is equal as they were.
spinwire_result spinwire_group_split(spinwire_core *core,
                                     spinwire_group parent,
                                     uint64_t colour,
                                     int64_t key,
                                     spinwire_group *group);

// A blocking collective that makes a new group of the listed members of `parent`, by their ranks in
// the job and in that order. Every member calls it with the same list, and those not in it get 0.
spinwire_result spinwire_group_subgroup(spinwire_core *core,
                                        spinwire_group parent,
                                        const uint32_t *members,
                                        size_t count,
                                        spinwire_group *group);

// Makes a group of the listed ranks, for a program whose members can already talk to each other.
//
// Only they call it, with the same list, and with a `label` that none of them has given another
// group. It sends nothing, so the program sees to it that all have returned before any uses it.
spinwire_result spinwire_group_of(spinwire_core *core,
                                  const uint32_t *members,
                                  size_t count,
                                  uint64_t label,
                                  spinwire_group *group);

// Makes a new group of the members that remain, and revokes `parent`. It waits until each member
// has called it, died, closed or freed the group. All that return get the same members.
spinwire_result spinwire_group_shrink(spinwire_core *core,
                                      spinwire_group parent,
                                      spinwire_group *group);

// Fails the group's pending and later collectives on every member, with SPINWIRE_ERR_REVOKED.
spinwire_result spinwire_group_revoke(spinwire_core *core, spinwire_group group);

// Gives the number of members, and this core's place among them. Either may be NULL.
spinwire_result spinwire_group_size(spinwire_core *core,
                                    spinwire_group group,
                                    size_t *size,
                                    size_t *index);

// Gives the rank in the job of the member at `index`.
spinwire_result spinwire_group_member(spinwire_core *core,
                                      spinwire_group group,
                                      size_t index,
                                      uint32_t *rank);

// Gives the index of the member that has this rank in the job, or else SPINWIRE_NOBODY.
spinwire_result spinwire_group_index_of(spinwire_core *core,
                                        spinwire_group group,
                                        uint32_t rank,
                                        uint32_t *index);

// Leaves a group, once its requests and claims are released. It does not wait. Messages that have not
// been received there are dropped.
spinwire_result spinwire_group_free(spinwire_core *core,
                                    spinwire_group group);

// A blocking collective that makes a new group of the same members, as a grid with up to 16 axes. The
// last varies fastest. Along a `periodic` axis, the last point and the first are neighbours. NULL
// stands for none.
//
// The extents in `shape` multiply to the group's size. Each that is 0 is chosen, so that those are as
// even as can be and the largest comes first.
spinwire_result spinwire_grid_new(spinwire_core *core,
                                  spinwire_group parent,
                                  size_t axes,
                                  const size_t *shape,
                                  const bool *periodic,
                                  spinwire_group *grid);

// A blocking collective that gives the grid of the members that differ from this core only along the
// `count` listed axes, such as its row. They are in rising order.
spinwire_result spinwire_grid_along(spinwire_core *core,
                                    spinwire_group parent,
                                    const size_t *axes,
                                    size_t count,
                                    spinwire_group *grid);

// Gives the number of members along each axis, and the coordinates of this core. Either may be NULL.
spinwire_result spinwire_grid_shape(spinwire_core *core,
                                    spinwire_group grid,
                                    size_t *shape,
                                    size_t *coordinates);

// Gives the coordinates of the member at `index`.
spinwire_result spinwire_grid_coordinates(spinwire_core *core,
                                          spinwire_group grid,
                                          uint32_t index,
                                          size_t *coordinates);

// Gives the index of the member at `coordinates`, which wrap round along a periodic axis, or else
// SPINWIRE_NOBODY.
spinwire_result spinwire_grid_index_at(spinwire_core *core,
                                       spinwire_group grid,
                                       const ptrdiff_t *coordinates,
                                       uint32_t *index);

// Gives the index of the member that is so many steps from this core along an axis, or else
// SPINWIRE_NOBODY.
spinwire_result spinwire_grid_shift(spinwire_core *core,
                                    spinwire_group grid,
                                    size_t axis,
                                    ptrdiff_t steps,
                                    uint32_t *index);

// A collective that exchanges the ghost cells of `array` with the neighbours in a grid. It takes
// SPINWIRE_CORNERS and SPINWIRE_PREPARE, and with a NULL `request` it blocks. Unless it is prepared, it
// is planned anew each time, which allocates.
//
// The array has the grid's axes, and may have further ones, up to four in all. Along each it has `shape`
// elements, of which `widths` at both ends are ghost cells. The outer layers of the rest go to the
// neighbours, and ghost cells with no neighbour are left alone. While it runs, the program may read all
// but the ghost cells.
spinwire_result spinwire_halo(spinwire_core *core,
                              spinwire_group grid,
                              void *array,
                              size_t axes,
                              const size_t *shape,
                              const size_t *widths,
                              spinwire_type type,
                              spinwire_flags flags,
                              spinwire_request *request);

// Makes an op that lasts as long as the core. It must be associative, and need not commute.
// Members whose ops have different names get SPINWIRE_ERR_MISMATCH.
spinwire_result spinwire_op_new(spinwire_core *core,
                                const char *name,
                                spinwire_combine combine,
                                void *arg,
                                spinwire_op *op);

// `count` elements in a row. Any thread.
spinwire_data spinwire_contiguous(const void *start, size_t count, spinwire_type type);

// So many `blocks` of `block` elements, which start `stride` elements apart and do not overlap. A
// column of a matrix is spinwire_vector(&matrix[column], rows, 1, columns, type). Any thread.
spinwire_data spinwire_vector(const void *start,
                                     size_t blocks,
                                     size_t block,
                                     size_t stride,
                                     spinwire_type type);

// A part of an array, such as a face. Along each of the `axes`, the array has `shape` elements, and
// the part has `extents` from `starts` on. The last axis varies fastest. Any thread.
spinwire_data spinwire_subarray(const void *array,
                                       size_t axes,
                                       const size_t *shape,
                                       const size_t *starts,
                                       const size_t *extents,
                                       spinwire_type type);

// The elements in `count` pieces, one after another. Those of a receive do not overlap. An operation
// copies the list, so only the pieces have to stay. Any thread.
spinwire_data spinwire_list(const spinwire_piece *pieces,
                                   size_t count,
                                   spinwire_type type);

// Sends a message to the member at index `to`, and returns when its elements may be used again, as
// spinwire_send() does. It takes SPINWIRE_SYNCHRONOUS.
//
// For this and the functions below: a message fits only receives in its own group, and those of
// SPINWIRE_WORLD are the same as spinwire_send()'s. To or from SPINWIRE_NOBODY, an operation succeeds
// at once and does nothing.
spinwire_result spinwire_group_send(spinwire_core *core,
                                    spinwire_group group,
                                    uint32_t to,
                                    uint64_t tag,
                                    spinwire_data data,
                                    spinwire_flags flags);

// Waits for the oldest message from the member at index `from`, or SPINWIRE_ANY_RANK, whose tag agrees
// with `tag` in the bits that are not set in `ignore`. One that ends within an element gives
// SPINWIRE_ERR_PARTIAL_ELEMENT.
spinwire_result spinwire_group_recv(spinwire_core *core,
                                    spinwire_group group,
                                    uint32_t from,
                                    uint64_t tag,
                                    uint64_t ignore,
                                    spinwire_data buffer,
                                    spinwire_status *status);

// Sends one message and receives another, whose status it gives. Members that do this with each other
// never deadlock, whatever the lengths.
spinwire_result spinwire_group_sendrecv(spinwire_core *core,
                                        spinwire_group group,
                                        uint32_t to,
                                        uint64_t send_tag,
                                        spinwire_data data,
                                        uint32_t from,
                                        uint64_t receive_tag,
                                        spinwire_data buffer,
                                        spinwire_status *status);

// Starts a spinwire_group_send(), as spinwire_isend() does. It takes SPINWIRE_SYNCHRONOUS and
// SPINWIRE_PREPARE.
spinwire_result spinwire_group_isend(spinwire_core *core,
                                     spinwire_group group,
                                     uint32_t to,
                                     uint64_t tag,
                                     spinwire_data data,
                                     spinwire_flags flags,
                                     spinwire_request *request);

// Starts a spinwire_group_recv(), as spinwire_irecv() does. It takes SPINWIRE_PREPARE.
spinwire_result spinwire_group_irecv(spinwire_core *core,
                                     spinwire_group group,
                                     uint32_t from,
                                     uint64_t tag,
                                     uint64_t ignore,
                                     spinwire_data buffer,
                                     spinwire_flags flags,
                                     spinwire_request *request);

// Waits for a message that fits, and describes it without receiving it. Its count is in elements of
// `type`. It takes SPINWIRE_NO_WAIT.
//
// Unless `claim` is NULL, this is a matched probe: the message is kept for spinwire_recv_claimed(), and
// to its sender it is matched.
spinwire_result spinwire_group_probe(spinwire_core *core,
                                     spinwire_group group,
                                     uint32_t from,
                                     uint64_t tag,
                                     uint64_t ignore,
                                     spinwire_type type,
                                     spinwire_flags flags,
                                     spinwire_status *status,
                                     spinwire_claim *claim);

// Receives a claimed message, as spinwire_group_recv() does, and releases the claim.
spinwire_result spinwire_recv_claimed(spinwire_core *core,
                                      spinwire_claim claim,
                                      spinwire_data buffer,
                                      spinwire_status *status);

// Starts a spinwire_recv_claimed().
spinwire_result spinwire_irecv_claimed(spinwire_core *core,
                                       spinwire_claim claim,
                                       spinwire_data buffer,
                                       spinwire_request *request);

// Drops a claimed message. A sender that still has its bytes gets SPINWIRE_ERR_ABORTED.
spinwire_result spinwire_claim_free(spinwire_core *core, spinwire_claim claim);

// No member gets past it until all have reached it.
//
// For this and every collective below: all members make a group's collectives in the same order.
// With a NULL `request` the operation blocks. Otherwise it starts the collective, whose buffers
// are the library's until the request is released. Counts are in elements, and `n` is the group's
// size. A buffer that a member does not need may be NULL. If `input` is `output`, the operation is
// in place; otherwise they must not overlap. A collective that fails, even for a bad argument,
// revokes its group. spinwire_launch() prepares one, and takes displacements.
spinwire_result spinwire_barrier(spinwire_core *core,
                                 spinwire_group group,
                                 spinwire_request *request);

// Replaces `data` on every member with that of `root`.
spinwire_result spinwire_broadcast(spinwire_core *core,
                                   spinwire_group group,
                                   void *data,
                                   size_t count,
                                   spinwire_type type,
                                   uint32_t root,
                                   spinwire_request *request);

// Every output becomes all inputs, combined element by element, with the same bits on each.
spinwire_result spinwire_allreduce(spinwire_core *core,
                                   spinwire_group group,
                                   const void *input,
                                   void *output,
                                   size_t count,
                                   spinwire_type type,
                                   spinwire_op op,
                                   spinwire_request *request);

// Like spinwire_allreduce(), for the root's output alone.
spinwire_result spinwire_reduce(spinwire_core *core,
                                spinwire_group group,
                                const void *input,
                                void *output,
                                size_t count,
                                spinwire_type type,
                                spinwire_op op,
                                uint32_t root,
                                spinwire_request *request);

// Member i's output becomes the inputs of members 0 to i, combined.
spinwire_result spinwire_scan(spinwire_core *core,
                              spinwire_group group,
                              const void *input,
                              void *output,
                              size_t count,
                              spinwire_type type,
                              spinwire_op op,
                              spinwire_request *request);

// Like spinwire_scan(), without the member's own input. Member 0's output is left alone.
spinwire_result spinwire_exclusive_scan(spinwire_core *core,
                                        spinwire_group group,
                                        const void *input,
                                        void *output,
                                        size_t count,
                                        spinwire_type type,
                                        spinwire_op op,
                                        spinwire_request *request);

// The root's output, of `n` blocks of `count`, gets each member's input. In place, the root has
// its own block filled in.
spinwire_result spinwire_gather(spinwire_core *core,
                                spinwire_group group,
                                const void *input,
                                void *output,
                                size_t count,
                                spinwire_type type,
                                uint32_t root,
                                spinwire_request *request);

// spinwire_gather() with `n` counts, which only the root needs. Here and in every such collective,
// blocks follow each other without gaps.
spinwire_result spinwire_gatherv(spinwire_core *core,
                                 spinwire_group group,
                                 const void *input,
                                 size_t count,
                                 void *output,
                                 const size_t *counts,
                                 spinwire_type type,
                                 uint32_t root,
                                 spinwire_request *request);

// Each member's output becomes its one of the `n` blocks of `count` in the root's input. In place,
// the root's stay as they are.
spinwire_result spinwire_scatter(spinwire_core *core,
                                 spinwire_group group,
                                 const void *input,
                                 void *output,
                                 size_t count,
                                 spinwire_type type,
                                 uint32_t root,
                                 spinwire_request *request);

// spinwire_scatter() with `n` counts, which only the root needs.
spinwire_result spinwire_scatterv(spinwire_core *core,
                                  spinwire_group group,
                                  const void *input,
                                  const size_t *counts,
                                  void *output,
                                  size_t count,
                                  spinwire_type type,
                                  uint32_t root,
                                  spinwire_request *request);

// Every output, of `n` blocks of `count`, gets each member's input. In place, a member has its own
// block filled in.
spinwire_result spinwire_allgather(spinwire_core *core,
                                   spinwire_group group,
                                   const void *input,
                                   void *output,
                                   size_t count,
                                   spinwire_type type,
                                   spinwire_request *request);

// spinwire_allgather() with `n` counts.
spinwire_result spinwire_allgatherv(spinwire_core *core,
                                    spinwire_group group,
                                    const void *input,
                                    void *output,
                                    const size_t *counts,
                                    spinwire_type type,
                                    spinwire_request *request);

// Both buffers have `n` blocks of `count`. Member i's block j becomes member j's block i.
spinwire_result spinwire_alltoall(spinwire_core *core,
                                  spinwire_group group,
                                  const void *input,
                                  void *output,
                                  size_t count,
                                  spinwire_type type,
                                  spinwire_request *request);

// spinwire_alltoall() with the `n` counts that this member sends, and the `n` that it receives.
spinwire_result spinwire_alltoallv(spinwire_core *core,
                                   spinwire_group group,
                                   const void *input,
                                   const size_t *sent,
                                   void *output,
                                   const size_t *received,
                                   spinwire_type type,
                                   spinwire_request *request);

// A blocking spinwire_alltoallv() that exchanges the counts itself, and writes them to `received`.
//
// `*output` is NULL or from malloc(), with room for `*capacity` elements. If that is too little, it is
// enlarged with realloc(), and both are updated. It stays the program's to free, also after an error.
spinwire_result spinwire_alltoallv_into(spinwire_core *core,
                                        spinwire_group group,
                                        const void *input,
                                        const size_t *sent,
                                        void **output,
                                        size_t *capacity,
                                        size_t *received,
                                        spinwire_type type);

// Inputs have `n` blocks of `count`. Member i's output becomes everyone's block i, combined. In
// place, the result replaces block i.
spinwire_result spinwire_reduce_scatter(spinwire_core *core,
                                        spinwire_group group,
                                        const void *input,
                                        void *output,
                                        size_t count,
                                        spinwire_type type,
                                        spinwire_op op,
                                        spinwire_request *request);

// spinwire_reduce_scatter() with `n` counts.
spinwire_result spinwire_reduce_scatterv(spinwire_core *core,
                                         spinwire_group group,
                                         const void *input,
                                         void *output,
                                         const size_t *counts,
                                         spinwire_type type,
                                         spinwire_op op,
                                         spinwire_request *request);

// Runs or starts any collective, by the rules at spinwire_barrier(). Beyond what the other functions
// do, it takes displacements, exchanges with neighbours, and SPINWIRE_PREPARE. The struct and its lists
// need not stay once this has returned.
spinwire_result spinwire_launch(spinwire_core *core,
                                spinwire_group group,
                                const spinwire_collective *collective,
                                spinwire_flags flags,
                                spinwire_request *request);

// Connects to the service at "HOST:PORT", through the best fabric that the two share. `key` is the
// service's. It tries once.
spinwire_result spinwire_connect(spinwire_core *core,
                                 const char *address,
                                 const char *key,
                                 spinwire_peer *peer);

// Like spinwire_connect(), to the shard that owns `number`, such as the hash of a key. That is the one
// with the index `number % *count`. A service without shards has a count of 1.
spinwire_result spinwire_connect_shard(spinwire_core *core,
                                       const char *address,
                                       const char *key,
                                       uint64_t number,
                                       spinwire_peer *peer,
                                       uint32_t *count);

// Ends the connection to a service or a client, and with it the calls either way.
spinwire_result spinwire_disconnect(spinwire_core *core, spinwire_peer peer);

// Gives another rank of the job as a peer to call.
spinwire_result spinwire_peer_of(spinwire_core *core,
                                 uint32_t rank,
                                 spinwire_peer *peer);

// Calls a procedure, which runs at most once, and waits for its reply. That lasts until the core's
// next spinwire_call() has returned.
spinwire_result spinwire_call(spinwire_core *core,
                              spinwire_peer peer,
                              spinwire_procedure procedure,
                              const void *request,
                              size_t len,
                              const void **reply,
                              size_t *reply_len);

// Like spinwire_call(), for a request in pieces and a reply that lands in the program's memory. Nothing
// long is copied aside. The reply's pieces overlap no others. One that they cannot hold gives
// SPINWIRE_ERR_TOO_LARGE.
spinwire_result spinwire_call_vectored(spinwire_core *core,
                                       spinwire_peer peer,
                                       spinwire_procedure procedure,
                                       const spinwire_piece *request,
                                       size_t request_count,
                                       const spinwire_piece *reply,
                                       size_t reply_count,
                                       size_t *reply_len);

// Copies `data` and starts a call as a request, which can be waited for together with messages and
// collectives. The core's time-out as it is now holds for the call.
//
// `reply` is the library's until the request has been released, and then has the reply, whose length
// is in the status. A longer one than `capacity` gives SPINWIRE_ERR_TRUNCATED.
spinwire_result spinwire_icall(spinwire_core *core,
                               spinwire_peer peer,
                               spinwire_procedure procedure,
                               const void *data,
                               size_t len,
                               void *reply,
                               size_t capacity,
                               spinwire_request *request);

// Makes a one-way call. spinwire_flush() waits until all have been handled, and reports the first
// that failed.
spinwire_result spinwire_notify(spinwire_core *core,
                                spinwire_peer peer,
                                spinwire_procedure procedure,
                                const void *request,
                                size_t len);

// Copies the request and starts a call, with the core's time-out as it is now. `call` may be NULL.
// Also in a callback.
//
// Unless this fails, `on_reply` runs exactly once: where a handler could, or else in
// spinwire_close(). Replies come in any order.
spinwire_result spinwire_start_call(spinwire_core *core,
                                    spinwire_peer peer,
                                    spinwire_procedure procedure,
                                    const void *request,
                                    size_t len,
                                    spinwire_on_reply on_reply,
                                    void *arg,
                                    spinwire_outgoing *call);

// Gives up a call, whose callback then gets SPINWIRE_ERR_CANCELLED unless the reply is already
// here. The peer may still run it. Also in a callback.
spinwire_result spinwire_cancel_call(spinwire_core *core, spinwire_outgoing call);

// Listens at "HOST:PORT", where port 0 takes a free one. Clients need the same `key`, which may be
// empty only on a loopback address, and then admits only this user.
spinwire_result spinwire_listen(const char *address,
                                const char *key,
                                spinwire_listener **listener);

// The address that it listens at, with the real port. It lasts as long as the listener.
const char *spinwire_listener_address(const spinwire_listener *listener);

// Frees it and its address, unless it is NULL. Clients that have connected stay.
void spinwire_listener_free(spinwire_listener *listener);

// Has this core take a share of the listener's clients, until it drains or closes.
spinwire_result spinwire_serve(spinwire_core *core,
                               const spinwire_listener *listener);

// Like spinwire_serve(), as shard `index` of `count`, which spinwire_connect_shard() chooses among.
// Clients are kept waiting until every shard serves.
spinwire_result spinwire_serve_shard(spinwire_core *core,
                                     const spinwire_listener *listener,
                                     uint32_t index,
                                     uint32_t count);

// Keeps handlers and all other callbacks from running, until spinwire_release_handlers(). Requests wait
// meanwhile. Holds may be nested.
spinwire_result spinwire_hold_handlers(spinwire_core *core);

// Ends one spinwire_hold_handlers().
spinwire_result spinwire_release_handlers(spinwire_core *core);

// Has `handler` serve a procedure on this core, in place of any earlier one. With NULL, none does.
spinwire_result spinwire_register(spinwire_core *core,
                                  spinwire_procedure procedure,
                                  spinwire_handler handler,
                                  void *arg);

// Lets a call be answered after its handler has returned. It must be answered in the end, even if
// it is one-way or no longer wanted. Also in a callback.
spinwire_result spinwire_defer(spinwire_core *core, spinwire_incoming call);

// Answers a call with a copy of `reply`. If nobody waits for that, it is dropped. Also in a
// callback.
spinwire_result spinwire_reply(spinwire_core *core,
                               spinwire_incoming call,
                               const void *reply,
                               size_t len);

// Answers a call with SPINWIRE_ERR_HANDLER, and a code of the program's. Also in a callback.
spinwire_result spinwire_fail(spinwire_core *core,
                              spinwire_incoming call,
                              uint64_t code);

// Answers a call that has had no effect with SPINWIRE_ERR_OVERLOADED, so that its caller knows
// that it can try again. Also in a callback.
spinwire_result spinwire_refuse(spinwire_core *core, spinwire_incoming call);

// Returns SPINWIRE_OK if anyone still waits for the answer to a call, and otherwise
// SPINWIRE_ERR_CANCELLED. Also in a callback.
spinwire_result spinwire_check_wanted(spinwire_core *core, spinwire_incoming call);

// Gives the nanoseconds until a call's caller gives up, or SPINWIRE_FOREVER if that has no deadline.
// A call that is past its deadline is never started. Also in a callback.
spinwire_result spinwire_time_left(spinwire_core *core,
                                   spinwire_incoming call,
                                   uint64_t *nanoseconds);

// Has `on_event` told of each peer that joins or leaves from now on, in place of any earlier one.
// With NULL, nobody is.
spinwire_result spinwire_watch_peers(spinwire_core *core,
                                     spinwire_on_event on_event,
                                     void *arg);

// Takes no more clients, and refuses new calls as never run. Returns SPINWIRE_AGAIN for as long as
// earlier ones have not been answered.
spinwire_result spinwire_drain(spinwire_core *core);

// spinwire_register(), for a procedure whose long requests `admit` sees first. `give_back` may be
// NULL. All three callbacks get `arg`.
spinwire_result spinwire_register_admitting(spinwire_core *core,
                                            spinwire_procedure procedure,
                                            spinwire_handler handler,
                                            spinwire_admit admit,
                                            spinwire_give_back give_back,
                                            void *arg);

// Like spinwire_call(), and offers the handler `bulk_len` bytes at `bulk`: to write if `is_writable`, and
// otherwise to read. They may be any number, and move only when the handler asks for them.
spinwire_result spinwire_call_with_bulk(spinwire_core *core,
                                        spinwire_peer peer,
                                        spinwire_procedure procedure,
                                        const void *request,
                                        size_t len,
                                        void *bulk,
                                        size_t bulk_len,
                                        bool is_writable,
                                        const void **reply,
                                        size_t *reply_len);

// Describes the memory that a call's caller has offered. With none, the length is 0. Also in a callback.
spinwire_result spinwire_bulk_of(spinwire_core *core,
                                 spinwire_incoming call,
                                 size_t *len,
                                 bool *is_writable);

// Starts to read `len` bytes of a call's bulk, from byte `offset` on, and defers the call. Also in a
// callback.
//
// Unless this fails, `on_part` runs exactly once: where a handler could, or else in spinwire_close().
// Until then `into` is the library's, and the call can be neither answered nor given another part.
spinwire_result spinwire_bulk_read(spinwire_core *core,
                                   spinwire_incoming call,
                                   size_t offset,
                                   void *into,
                                   size_t len,
                                   spinwire_on_part on_part,
                                   void *arg);

// Like spinwire_bulk_read(), to write the bulk.
spinwire_result spinwire_bulk_write(spinwire_core *core,
                                    spinwire_incoming call,
                                    size_t offset,
                                    const void *from,
                                    size_t len,
                                    spinwire_on_part on_part,
                                    void *arg);

// Exposes the program's own memory, which stays valid until the region is revoked or the core has
// closed without an error. Local peers reach it through the kernel, so spinwire_region_alloc() is faster.
spinwire_result spinwire_expose(spinwire_core *core,
                                void *memory,
                                size_t len,
                                spinwire_rights rights,
                                spinwire_region *region,
                                spinwire_key *key);

// Exposes `len` bytes of zeroes, aligned as malloc()'s are, which local peers reach by loads and stores.
// Revoking frees them. A forked child must not touch them.
spinwire_result spinwire_region_alloc(spinwire_core *core,
                                      size_t len,
                                      spinwire_rights rights,
                                      void **memory,
                                      spinwire_region *region,
                                      spinwire_key *key);

// Takes a region back, and releases it. From the return on, nobody else can reach its memory, and
// their operations give SPINWIRE_ERR_KEY. It waits to hear from the peers that have attached.
//
// After an error the memory is still in use, and the region is not released. Call this again.
spinwire_result spinwire_region_revoke(spinwire_core *core, spinwire_region region);

// Attaches to the region that `rank` has exposed under this key. That takes a round trip, so keep the
// result. The rank may be this core's own.
spinwire_result spinwire_attach(spinwire_core *core,
                                uint32_t rank,
                                const spinwire_key *key,
                                spinwire_remote *remote);

// The same for a region of a service or a client.
spinwire_result spinwire_attach_peer(spinwire_core *core,
                                     spinwire_peer peer,
                                     const spinwire_key *key,
                                     spinwire_remote *remote);

// Gives the number of bytes in the region.
spinwire_result spinwire_remote_len(spinwire_core *core,
                                    spinwire_remote remote,
                                    size_t *len);

// Releases a remote that is no window's. Its operations go on.
spinwire_result spinwire_detach(spinwire_core *core, spinwire_remote remote);

// A blocking collective that makes a window, with memory as from spinwire_region_alloc().
spinwire_result spinwire_window_alloc(spinwire_core *core,
                                      spinwire_group group,
                                      size_t len,
                                      void **memory,
                                      spinwire_window *window);

// The same with the program's own memory, as for spinwire_expose(). After an error, other members may
// reach that until the core has closed.
spinwire_result spinwire_window_new(spinwire_core *core,
                                    spinwire_group group,
                                    void *memory,
                                    size_t len,
                                    spinwire_window *window);

// Gives the region of the member at `index`, which may be this one. It lasts as long as the window.
spinwire_result spinwire_window_at(spinwire_core *core,
                                   spinwire_window window,
                                   uint32_t index,
                                   spinwire_remote *remote);

// A blocking collective. Once it returns, every member's earlier operations have been done. If it
// fails, so does every later use of the window.
spinwire_result spinwire_window_fence(spinwire_core *core, spinwire_window window);

// A fence, and then spinwire_region_revoke() for this member's region. After an error the memory may
// still be in use, and the window is not released. Call this again, which skips the fence.
spinwire_result spinwire_window_free(spinwire_core *core,
                                     spinwire_window window);

// Writes `data` at `offset`, and ends when `data` may be used again. It is sure to be there only after
// a flush. Puts and gets with no flush between them may be done in any order.
//
// This and the operations below block if `request` is NULL. One that is out of bounds, misaligned or
// not allowed touches nothing. One that times out or is cancelled may have been done, or partly so.
spinwire_result spinwire_put(spinwire_core *core,
                             spinwire_remote remote,
                             size_t offset,
                             const void *data,
                             size_t len,
                             spinwire_request *request);

// Fills `buffer` from `offset` on.
spinwire_result spinwire_get(spinwire_core *core,
                             spinwire_remote remote,
                             size_t offset,
                             void *buffer,
                             size_t len,
                             spinwire_request *request);

// A blocking put, and then an empty message with this tag to the region's rank. Once that has been
// received, this put and all earlier ones to that rank are there. For a window, the message is in the
// group that it was made from.
spinwire_result spinwire_put_notify(spinwire_core *core,
                                    spinwire_remote remote,
                                    size_t offset,
                                    const void *data,
                                    size_t len,
                                    uint64_t tag);

// Combines `count` elements from `offset` on with `data`, each atomically. It ends as a put does.
//
// This and the atomics take integers and floats of up to 64 bits, at addresses that are multiples of
// their size. All of one size on one element are atomic against each other, whichever cores and
// transports they come from. Those through one remote stay in order.
spinwire_result spinwire_accumulate(spinwire_core *core,
                                    spinwire_remote remote,
                                    size_t offset,
                                    const void *data,
                                    size_t count,
                                    spinwire_type type,
                                    spinwire_op op,
                                    spinwire_request *request);

// Combines one element with `operand`, and gives what it was. SPINWIRE_SUM makes that a fetch-and-add,
// and SPINWIRE_REPLACE a swap. The operand is read at once, and a request writes `old` when it is
// waited for.
spinwire_result spinwire_fetch_op(spinwire_core *core,
                                  spinwire_remote remote,
                                  size_t offset,
                                  const void *operand,
                                  void *old,
                                  spinwire_type type,
                                  spinwire_op op,
                                  spinwire_request *request);

// Replaces one element with `operand` if it has the bits of `expected`, and gives what it was.
spinwire_result spinwire_compare_swap(spinwire_core *core,
                                      spinwire_remote remote,
                                      size_t offset,
                                      const void *expected,
                                      const void *operand,
                                      void *old,
                                      spinwire_type type,
                                      spinwire_request *request);

// Waits until every one-sided operation of this core's on that region's core has been done there. It
// reports the first failure among them that nothing else has.
spinwire_result spinwire_remote_flush(spinwire_core *core,
                                      spinwire_remote remote);

// The same for every peer.
spinwire_result spinwire_flush_remotes(spinwire_core *core);

// Makes a ring for up to `capacity` pointers, between a core and an ordinary thread or two of
// either. It takes no lock. `discard` may be NULL.
spinwire_result spinwire_ring_new(size_t capacity,
                                  spinwire_discard discard,
                                  spinwire_sender **sender,
                                  spinwire_receiver **receiver);

// Sends a pointer, which may be NULL, or returns SPINWIRE_AGAIN if the ring is full. After any
// result but SPINWIRE_OK, the pointer is still the caller's.
spinwire_result spinwire_ring_try_send(spinwire_sender *sender, void *value);

// Like spinwire_ring_try_send(), but waits for room. It is for a thread that has no core.
spinwire_result spinwire_ring_send(spinwire_sender *sender, void *value);

// Gives the oldest pointer. If there is none, it returns SPINWIRE_AGAIN, or SPINWIRE_ERR_CLOSED
// once the sender has been freed.
spinwire_result spinwire_ring_try_recv(spinwire_receiver *receiver, void **value);

// Like spinwire_ring_try_recv(), but waits for a pointer. It is for a thread that has no core.
spinwire_result spinwire_ring_recv(spinwire_receiver *receiver, void **value);

// From now on, once an operation has found the ring full, `core` is woken when there is room.
spinwire_result spinwire_sender_wakes(spinwire_sender *sender,
                                      spinwire_core *core);

// From now on, once an operation has found the ring empty, `core` is woken when a pointer comes. A
// core that sleeps needs this, and reads until the ring is empty before it idles.
spinwire_result spinwire_receiver_wakes(spinwire_receiver *receiver,
                                        spinwire_core *core);

// Frees this end, unless it is NULL. What it has sent can still be received.
void spinwire_sender_free(spinwire_sender *sender);

// Frees this end, unless it is NULL, and discards what is in the ring.
void spinwire_receiver_free(spinwire_receiver *receiver);

// Gives `len` zeroes of the fastest kind for long messages: local peers copy them without the
// kernel, and they are registered with the core's RDMA device. This takes system calls, so use
// them again. They last until spinwire_free() or spinwire_close(), and a forked child must not
// touch them.
spinwire_result spinwire_alloc(spinwire_core *core, size_t len, void **memory);

// Frees what spinwire_alloc() gave, unless it is NULL. No request may be using it.
spinwire_result spinwire_free(spinwire_core *core, void *memory);

// Registers the program's own memory, so that long sends from it need no copy on verbs. That is
// never needed, and where it cannot be done they are copied.
//
// Until spinwire_invalidate_memory() or spinwire_close(), it must not be freed, unmapped, remapped
// or discarded with madvise(). Otherwise a later send may carry what the old pages hold.
spinwire_result spinwire_register_memory(spinwire_core *core,
                                         const void *memory,
                                         size_t len,
                                         spinwire_pinning pinning);

// Ends each registration by spinwire_register_memory() that overlaps these addresses.
spinwire_result spinwire_invalidate_memory(spinwire_core *core,
                                           const void *memory,
                                           size_t len);

// Reads the counter with this name, such as "retransmits". Any thread. A level, such as
// "open_receives", is that at the last spinwire_update_levels() or look of a monitor.
spinwire_result spinwire_counter(spinwire_core *core,
                                 const char *name,
                                 uint64_t *value);

// The name of each counter from 0 on, and then NULL. A later release may order them differently.
const char *spinwire_counter_name(size_t index);

// Brings the levels among this core's counters up to date.
spinwire_result spinwire_update_levels(spinwire_core *core);

// Gives the counters of all this process's cores in Prometheus's text format, to be freed by
// spinwire_text_free(). It takes some milliseconds, and up to a second if a core sleeps.
spinwire_result spinwire_prometheus(char **text);

// Frees it, unless it is NULL. Its length must be as it was.
void spinwire_text_free(char *text);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* SPINWIRE_H */
