// MPI's datatypes and operations, in spinwire's terms.
#include "layer.h"

enum family { SIGNED, UNSIGNED, FLOATING, COMPLEX, BYTE };

// The commonest come first. Their sizes are MPI's to say.
static struct known {
  MPI_Datatype type;
  enum family family;
  int size;
} KNOWN[] = {
    {MPI_DOUBLE, FLOATING, 0},
    {MPI_INT, SIGNED, 0},
    {MPI_FLOAT, FLOATING, 0},
    {MPI_BYTE, BYTE, 0},
    {MPI_LONG, SIGNED, 0},
    {MPI_LONG_LONG, SIGNED, 0},
    {MPI_DOUBLE_PRECISION, FLOATING, 0},
    {MPI_INTEGER, SIGNED, 0},
    {MPI_REAL, FLOATING, 0},
    {MPI_UNSIGNED, UNSIGNED, 0},
    {MPI_UNSIGNED_LONG, UNSIGNED, 0},
    {MPI_UNSIGNED_LONG_LONG, UNSIGNED, 0},
    {MPI_INT64_T, SIGNED, 0},
    {MPI_UINT64_T, UNSIGNED, 0},
    {MPI_INT32_T, SIGNED, 0},
    {MPI_UINT32_T, UNSIGNED, 0},
    {MPI_INT16_T, SIGNED, 0},
    {MPI_UINT16_T, UNSIGNED, 0},
    {MPI_INT8_T, SIGNED, 0},
    {MPI_UINT8_T, UNSIGNED, 0},
    {MPI_SHORT, SIGNED, 0},
    {MPI_UNSIGNED_SHORT, UNSIGNED, 0},
    {MPI_SIGNED_CHAR, SIGNED, 0},
    {MPI_UNSIGNED_CHAR, UNSIGNED, 0},
    {MPI_C_DOUBLE_COMPLEX, COMPLEX, 0},
    {MPI_C_FLOAT_COMPLEX, COMPLEX, 0},
    {MPI_DOUBLE_COMPLEX, COMPLEX, 0},
    {MPI_COMPLEX, COMPLEX, 0},
// An MPI that was built without Fortran may lack these.
#if defined MPI_REAL4 && defined MPI_REAL8 && defined MPI_INTEGER4 && defined MPI_INTEGER8
    {MPI_REAL4, FLOATING, 0},
    {MPI_REAL8, FLOATING, 0},
    {MPI_INTEGER4, SIGNED, 0},
    {MPI_INTEGER8, SIGNED, 0},
#endif
};
static const struct known *const END = KNOWN + sizeof KNOWN / sizeof *KNOWN;

void start_datatypes(void) {
  for (struct known *known = KNOWN; known < END; known++)
    if (known->type != MPI_DATATYPE_NULL) PMPI_Type_size(known->type, &known->size);
}

static const struct known *find(MPI_Datatype type) {
  for (const struct known *known = KNOWN; known < END; known++)
    if (known->type == type) return known->size > 0 ? known : NULL;
  return NULL;
}

MPI_Count size_of(MPI_Datatype type) {
  const struct known *known = find(type);
  if (known) return known->size;
  MPI_Count size;
  return type != MPI_DATATYPE_NULL && PMPI_Type_size_x(type, &size) == MPI_SUCCESS ? size : -1;
}

// 0 if there is none.
static spinwire_type type_of(enum family family, size_t width) {
  static const spinwire_type TYPES[][9] = {
      [SIGNED] = {[1] = SPINWIRE_I8, [2] = SPINWIRE_I16, [4] = SPINWIRE_I32, [8] = SPINWIRE_I64},
      [UNSIGNED] = {[1] = SPINWIRE_U8, [2] = SPINWIRE_U16, [4] = SPINWIRE_U32, [8] = SPINWIRE_U64},
      [FLOATING] = {[4] = SPINWIRE_F32, [8] = SPINWIRE_F64},
      [COMPLEX] = {[4] = SPINWIRE_F32, [8] = SPINWIRE_F64},
      [BYTE] = {[1] = SPINWIRE_U8},
  };
  return width <= 8 ? TYPES[family][width] : 0;
}

// 0 if there is none, or MPI defines none for the family.
static spinwire_op op_of(enum family family, MPI_Op op) {
  bool is_ordered = family != COMPLEX && family != BYTE;
  bool has_bits = family != COMPLEX && family != FLOATING;
  if (op == MPI_SUM && family != BYTE) return SPINWIRE_SUM;
  if (op == MPI_MAX && is_ordered) return SPINWIRE_MAX;
  if (op == MPI_MIN && is_ordered) return SPINWIRE_MIN;
  if (op == MPI_PROD && is_ordered) return SPINWIRE_PRODUCT;
  if (op == MPI_BAND && has_bits) return SPINWIRE_BIT_AND;
  if (op == MPI_BOR && has_bits) return SPINWIRE_BIT_OR;
  if (op == MPI_BXOR && has_bits) return SPINWIRE_BIT_XOR;
  return 0;
}

bool translate(MPI_Datatype type, MPI_Op op, size_t count, struct reduction *reduction) {
  const struct known *known = find(type);
  if (!known) return false;
  // A complex sum is two real ones.
  int is_complex = known->family == COMPLEX;
  size_t width = (size_t)known->size >> is_complex;
  *reduction = (struct reduction){.type = type_of(known->family, width),
                                  .op = op_of(known->family, op),
                                  .count = count << is_complex,
                                  .width = width};
  return reduction->type && reduction->op;
}

// The way in which a type was made. Large counts are not looked into.
static int combiner_of(MPI_Datatype type) {
  int combiner;
#if MPI_VERSION >= 4
  MPI_Count counts[4];
  PMPI_Type_get_envelope_c(type, &counts[0], &counts[1], &counts[2], &counts[3], &combiner);
  return counts[2] ? MPI_UNDEFINED : combiner;
#else
  int counts[3];
  PMPI_Type_get_envelope(type, &counts[0], &counts[1], &counts[2], &combiner);
  return combiner;
#endif
}

// Filling its extent is not enough, since a derived type can do that in another order.
bool is_plain(MPI_Datatype type) {
  if (find(type)) return true;
  int size, count, combiner = combiner_of(type);
  MPI_Aint start, extent;
  if (combiner == MPI_COMBINER_NAMED) {
    PMPI_Type_get_extent(type, &start, &extent);
    PMPI_Type_size(type, &size);
    return start == 0 && extent == size;
  }
  if (combiner != MPI_COMBINER_CONTIGUOUS) return false;
  MPI_Datatype inner;
  PMPI_Type_get_contents(type, 1, 0, 1, &count, &start, &inner);
  bool is_inner_plain = is_plain(inner);
  // Those that MPI has made for Fortran's kinds count as predefined, and may not be freed.
  combiner = combiner_of(inner);
  if (combiner != MPI_COMBINER_NAMED && combiner != MPI_COMBINER_F90_REAL &&
      combiner != MPI_COMBINER_F90_INTEGER && combiner != MPI_COMBINER_F90_COMPLEX)
    PMPI_Type_free(&inner);
  return is_inner_plain;
}
