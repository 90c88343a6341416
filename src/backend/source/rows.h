// A map step seen as rows, which both generators of fused kernels share. A row's reduces are done
// first, one pass each with the lanes along the reduced axis, and then its columns are written.
#pragma once

#include "backend/source/printer.h"

typedef struct tn_rows {
    tn_dims outer;  // the axes that pick a row
    tn_dim columns; // how many elements a row has; its axis is number outer.rank
    tn_expr *body, *byproduct;
    tn_exprs reduces; // each after those that it needs
} tn_rows;

// A step with no reduces to share has its last axis for columns. Where each element has a reduce of
// its own, the elements are rows if the reduced axis is the contiguous one, or if there are at most
// `few`.
tn_rows tn_find_rows(const tn_step *step, int64_t few);

// Rows that the first `depth` axes pick, with no reduces shared.
tn_rows tn_rows_at(const tn_step *step, int depth);

// The same, sharing each reduce that depends on those axes alone.
tn_rows tn_shared_rows(const tn_step *step, int depth);

// For rows with no reduces to share: those that each element has of its own, each after those that
// it needs. None unless one is long and all elements' are as long as one another's.
tn_exprs tn_column_reduces(const tn_rows *rows);

// Binds the axes of `outer` from `row`, a variable that counts them in order.
void tn_bind_row(tn_printer *p, tn_dims outer, const char *row);
