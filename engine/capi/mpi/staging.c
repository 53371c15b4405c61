// MPI's buffers as bytes without gaps: where they lie if they are that already, and otherwise in a
// copy.
#include "layer.h"

#include <limits.h>
#include <stdlib.h>
#include <string.h>

static const char BAD_COUNT[] = "a count or a datatype makes no sense",
                  NO_MEMORY[] = "out of memory";

MPI_Count number_at(struct numbers numbers, int at) {
  if (!numbers.values) return -1;
  return numbers.width == sizeof(int) ? ((const int *)numbers.values)[at]
                                      : ((const int64_t *)numbers.values)[at];
}

MPI_Count bytes_in(MPI_Count count, MPI_Datatype type) {
  if (count == 0) return 0;
  MPI_Count size = size_of(type), len;
  return count < 0 || size < 0 || __builtin_mul_overflow(count, size, &len) ? -1 : len;
}

static MPI_Aint extent_of(MPI_Datatype type) {
  MPI_Aint start, extent = 0;
  if (type != MPI_DATATYPE_NULL) PMPI_Type_get_extent(type, &start, &extent);
  return extent;
}

// The base may be MPI_BOTTOM, which is null.
static char *plus(const void *base, MPI_Aint offset) {
  return (char *)((uintptr_t)base + (uintptr_t)offset);
}

// A message to self packs and unpacks any type, also at MPI_BOTTOM.
static bool convert(const struct staged *it, char *laid_out, char *bytes, size_t len, bool packs) {
  int result = it->size <= INT_MAX ? MPI_SUCCESS : MPI_ERR_COUNT;
  lock_core();
  while (len > 0 && result == MPI_SUCCESS) {
    int count = (int)((len < INT_MAX ? (MPI_Count)len : INT_MAX) / it->size),
        piece = count * (int)it->size;
    result = packs ? PMPI_Sendrecv(laid_out, count, it->type, 0, 0, bytes, piece, MPI_PACKED, 0, 0,
                                   layer.self, MPI_STATUS_IGNORE)
                   : PMPI_Sendrecv(bytes, piece, MPI_PACKED, 0, 0, laid_out, count, it->type, 0, 0,
                                   layer.self, MPI_STATUS_IGNORE);
    laid_out = plus(laid_out, count * it->extent), bytes += piece, len -= (size_t)piece;
  }
  unlock_core();
  return result == MPI_SUCCESS;
}

static const char *copy_blocks(const struct staged *it, bool packs) {
  char *bytes = it->copy;
  for (int block = 0; block < it->blocks; block++) {
    size_t len = it->lens ? it->lens[block] : it->len;
    char *laid_out = plus(it->base, it->lens ? it->offsets[block] : 0);
    if (len > 0 && !it->is_packed) memcpy(packs ? bytes : laid_out, packs ? laid_out : bytes, len);
    if (len > 0 && it->is_packed && !convert(it, laid_out, bytes, len, packs))
      return "MPI cannot use the datatype; is it committed?";
    bytes += len;
  }
  return NULL;
}

// Finds the blocks' lengths and places. Clears `is_dense` unless each follows the last.
static const char *measure_blocks(const struct buffer *buffer, struct staged *it, bool *is_dense) {
  if (!(it->lens = malloc((size_t)it->blocks * (sizeof *it->lens + sizeof *it->offsets))))
    return NO_MEMORY;
  it->offsets = (MPI_Aint *)(it->lens + it->blocks);
  for (int block = 0; block < it->blocks; block++) {
    MPI_Count count = number_at(buffer->counts, block);
    if (count < 0 || (count > 0 && it->size < 0) || !buffer->displacements.values ||
        __builtin_mul_overflow(count, it->size, &it->lens[block]))
      return BAD_COUNT;
    it->offsets[block] = (MPI_Aint)number_at(buffer->displacements, block) * it->extent;
    if (it->len == 0) it->bytes = plus(it->base, it->offsets[block]);
    if (it->lens[block] > 0 &&
        plus(it->base, it->offsets[block]) != plus(it->bytes, (MPI_Aint)it->len))
      *is_dense = false;
    if (__builtin_add_overflow(it->len, it->lens[block], &it->len)) return BAD_COUNT;
  }
  return NULL;
}

const char *stage(const struct buffer *buffer, int members, enum staging staging,
                  struct staged *it) {
  if (buffer->base == MPI_IN_PLACE) return "MPI_IN_PLACE is not allowed there";
  it->size = size_of(buffer->type);
  bool is_plain_type = it->size <= 0 || is_plain(buffer->type), is_dense = is_plain_type;
  it->extent = is_plain_type ? (MPI_Aint)it->size : extent_of(buffer->type);
  it->bytes = it->base = (char *)buffer->base;
  it->blocks = buffer->counts.width ? members : 1;
  if (buffer->counts.width) {
    const char *why = measure_blocks(buffer, it, &is_dense);
    if (why) return why;
  } else if (buffer->count < 0 || (buffer->count > 0 && it->size < 0) ||
             __builtin_mul_overflow(buffer->count * members, it->size, &it->len))
    return BAD_COUNT;
  // spinwire would take two buffers at one address for a call in place.
  if (it->len == 0) it->bytes = NULL;
  if (it->len == 0 || (is_dense && staging != TO_COPY)) return NULL;
  if (!(it->bytes = it->copy = malloc(it->len))) return NO_MEMORY;
  // The program may free its type before a non-blocking call has ended.
  if (!is_plain_type) it->is_packed = PMPI_Type_dup(buffer->type, &it->type) == MPI_SUCCESS;
  if (!is_plain_type && !it->is_packed) return BAD_COUNT;
  return staging == TO_WRITE ? NULL : copy_blocks(it, true);
}

const char *stage_block(const struct buffer *buffer, int member, struct staged *it) {
  MPI_Count place =
      has_blocks(buffer) ? number_at(buffer->displacements, member) : member * buffer->count;
  struct buffer block = {.base = plus(buffer->base, (MPI_Aint)place * extent_of(buffer->type)),
                         .count =
                             has_blocks(buffer) ? number_at(buffer->counts, member) : buffer->count,
                         .type = buffer->type};
  return stage(&block, 1, TO_COPY, it);
}

const char *stage_scratch(MPI_Count len, struct staged *it) {
  it->len = (size_t)len;
  return len == 0 || (it->bytes = it->copy = malloc(it->len)) ? NULL : NO_MEMORY;
}

const char *unstage(const struct staged *output) {
  return output->copy ? copy_blocks(output, false) : NULL;
}

void release_staged(struct staged *it) {
  if (it->is_packed) PMPI_Type_free(&it->type);
  if (it->copy) free(it->copy);
  if (it->lens) free(it->lens);
}
