// What the kernels of map steps have in common.
#pragma once

#include "backend/cuda/candidate.h"
#include "backend/source/rows.h"

enum { TN_BUNDLE_THREADS = 128 };

// Where a map's code goes: into a kernel of its own, or with `bundle` into that one's text, as the
// function tn_member_N(args, block).
typedef struct tn_map_site {
    const tn_gpu *gpu;
    tn_printer *bundle;
    int member;
} tn_map_site;

// In a bundle, only for a map whose own kernel `can_share`.
tn_kernel tn_map_kernel_at(const tn_map_site *site, const tn_step *step);

// `threads` is what it has if it is alone.
tn_kernel tn_new_map_kernel(const tn_map_site *site, const tn_step *step, const char *name,
                            int threads);

// Opens its function, and lets the next kernel start. The variable `block` is its share of the
// work.
void tn_begin_map_kernel(const tn_map_site *site, tn_kernel *kernel, int resident_blocks);

// The same for a kernel with a thread for each of `count` items, the variable `item`.
void tn_begin_items(const tn_map_site *site, tn_kernel *kernel, tn_dim count, tn_expr *body);

// Enough lanes for 16-byte accesses to the narrowest of the large values, if they divide the
// extent.
int tn_vector_width(const tn_step *step, tn_dim extent);

// A block's cycles, for `elements` of a body. Each also costs a load or a store.
tn_dim tn_map_cycles(tn_dim elements, tn_expr *body);

// Computes the lanes of each output, and stores them as one vector.
void tn_print_store(tn_printer *p, const tn_step *step, const tn_rows *rows, tn_lanes lanes,
                    const char *offset);

// Binds the row of the vector that the variable `name` counts, and gives that vector's lanes.
tn_lanes tn_bind_item(tn_printer *p, const tn_rows *rows, const char *name, tn_dim items,
                      int width);

// Combines the totals of every `apart`-th thread, in runs of `threads`.
void tn_print_exchange(tn_printer *p, tn_expr *x, const char *total, int threads, int apart);
