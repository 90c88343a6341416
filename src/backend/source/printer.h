// Prints expressions as C or CUDA C, for the cpu and cuda back ends. Nothing from the model but
// numbers enters the text, and everything that differs between like steps is an argument, so that
// like steps print the same text and share one compiled kernel.
//
// Printed code follows templates/scalar.h. Each function sees `const tn_arguments *args`, whose
// `slot` array holds the step's addresses and symbolic values, and uses `tn_index` for indices.
#pragma once

#include "schedule/plan.h"

typedef union tn_slot {
    void *pointer;
    int64_t integer;
    double real;
} tn_slot;

// What goes in one slot: a value's address, a symbolic expression, or neither if the caller fills
// it.
typedef struct tn_parameter {
    const tn_value *value;
    tn_expr *expr;
    const tn_expr *user; // set if the slot serves that expression alone
} tn_parameter;

// Slot 0 is always the address of the queue's tn_fault.
typedef TN_VECTOR(tn_parameter) tn_signature;

// Fills `slots`, one for each parameter, leaving alone those that the caller fills.
void tn_fill_slots(const tn_signature *signature, const tn_frame *frame, volatile void *fault,
                   tn_slot *slots);

typedef enum tn_dialect { TN_DIALECT_C, TN_DIALECT_CUDA } tn_dialect;

typedef struct tn_printer {
    tn_ir *ir;
    tn_dialect dialect;
    bool wide;            // tn_index has 64 bits
    bool converts_halves; // in C: the prelude has tn_widen_float16 and tn_narrow_float16
    bool permutes_bytes;  // in C: the prelude has tn_look_up_bytes
    tn_text text;         // the finished functions, and whatever the caller prints between them
    tn_signature signature;
    struct tn_function *function; // the one being printed
} tn_printer;

// The caller puts scalar.h, `tn_arguments` and a typedef or macro for `tn_index` before the text.
tn_printer *tn_printer_create(tn_ir *ir, tn_dialect dialect, bool wide);

// The C type of a compute type, and of an element in memory.
const char *tn_c_type(tn_type type);
const char *tn_c_storage(tn_type type);

// ---- Anywhere: for a template's macros ----

// The slot that holds a value's address; and a new slot that the caller fills at each launch.
int tn_value_slot(tn_printer *p, const tn_value *value);
int tn_spare_slot(tn_printer *p);

// A symbolic expression as C: a literal, or a read of `args`, as for most float32 constants.
const char *tn_symbolic_text(tn_printer *p, tn_expr *x);

// ---- Whole functions, static and inlined ----

// tn_index NAME(const tn_arguments *args, tn_index batch): an index over axis 0, such as a view's
// offset.
void tn_print_index_function(tn_printer *p, const char *name, tn_dim x);

// void NAME(const tn_arguments *args, tn_index batch, tn_index row, tn_index column, float *values)
// replaces each of `lanes` values, which stand at consecutive columns, by `body` of it: an epilogue
// or attention's score, over a three-axis domain. All must be in range, `column` must be a multiple
// of `lanes`, and that a power of two. It only loads, by vectors where it can.
void tn_print_lanes_function(tn_printer *p, const char *name, tn_dims domain, tn_expr *body,
                             int lanes);

// ---- Statement by statement ----

// `header` is all before the opening brace.
TN_PRINTF(2) void tn_begin_function(tn_printer *p, const char *header, ...);
void tn_end_function(tn_printer *p);

TN_PRINTF(2) void tn_line(tn_printer *p, const char *format, ...);
// Opens a brace after the text, and closes it. What was computed inside is forgotten.
TN_PRINTF(2) void tn_open(tn_printer *p, const char *format, ...);
void tn_close(tn_printer *p);

// A variable name that is new in this function.
const char *tn_new_name(tn_printer *p, const char *prefix);

// The name of a pointer to a value's elements, of its tn_c_storage.
const char *tn_buffer_name(tn_printer *p, const tn_value *value);

// Says that `text` holds x, until the scope closes. Axes and tn_given must be bound before use.
// Binding an axis forgets what depended on it; binding a constant does nothing.
void tn_bind(tn_printer *p, tn_expr *x, const char *text);

// Prints the statements that compute x, and returns a variable or a literal.
const char *tn_emit(tn_printer *p, tn_expr *x);

// Computes, here, the parts of x that depend on none of `axes`, so that a loop over those need not.
void tn_hoist(tn_printer *p, tn_expr *x, uint64_t axes);

// A compute-typed variable converted for memory, and one element from memory converted back.
const char *tn_to_storage(tn_printer *p, const tn_value *value, const char *text);
const char *tn_from_storage(tn_printer *p, tn_type storage, const char *text);

// Emits x, and converts it for the value's memory.
const char *tn_emit_stored(tn_printer *p, const tn_value *value, tn_expr *x);

// `a` combined with `b`, both of `type`, as a C expression.
const char *tn_combine_text(tn_printer *p, tn_op op, tn_type type, const char *a, const char *b);

// An expression that the caller has at hand for each lane, as text that uses `lane`.
typedef struct tn_held {
    tn_expr *expr;
    const char *text;
} tn_held;

typedef TN_VECTOR(tn_held) tn_holdings;

// A run of consecutive positions along one axis.
typedef struct tn_lanes {
    tn_dim axis;
    const char *first; // a C expression; in CUDA, a multiple of `width`
    int width;         // at most this many
    const char *count; // a C expression for how many; NULL if always `width`
    tn_holdings held;
    bool unrolled; // in C: the loop's vectors are written out, so that arrays can be registers
    bool widens;   // in C: consecutive bytes are made words before the loop that reads them
} tn_lanes;

const char *tn_count_of_lanes(tn_printer *p, const tn_lanes *lanes);

// Whether a load is of bytes, which lie side by side as the lanes do.
bool tn_loads_consecutive_bytes(const tn_lanes *lanes, tn_expr *load);

// Whether it is such a load of float16s, which are converted before the loop that reads them.
bool tn_widens_halves(const tn_printer *p, const tn_lanes *lanes, tn_expr *load);
// Whether the lanes are enough to convert float16s apart from their loop.
bool tn_converts_halves(const tn_printer *p, const tn_lanes *lanes);

bool tn_is_held(const tn_lanes *lanes, tn_expr *x);

// Computes what the lanes share, runs reduces with the lanes innermost, fetches contiguous loads by
// vectors in CUDA, and then opens a loop over the lanes, whose variable is `lane`. Inside it, emit
// any of the `count` expressions and use the results; then tn_close. tn_given may be bound
// beforehand to text that uses `lane`.
void tn_open_lanes(tn_printer *p, tn_lanes lanes, tn_expr *const *exprs, int count);
