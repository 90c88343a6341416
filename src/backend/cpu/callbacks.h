// Prints the functions that the library's own kernels call, and the kernel of a scatter.
#pragma once

#include "backend/source/printer.h"

// A tn_matrices' offset function.
void tn_print_cpu_offset(tn_printer *p, const char *name, const tn_step *step, tn_dim offset);

// A tn_tile_epilogue that stores a MATMUL or CONV step's output.
void tn_print_cpu_epilogue(tn_printer *p, const char *name, const tn_step *step, int lanes);

// A tn_score_map for an ATTENTION step.
void tn_print_cpu_score(tn_printer *p, const char *name, const tn_step *step);

// A tn_span_of_query, for attention whose score has spans.
void tn_print_cpu_span(tn_printer *p, const char *name, const tn_step *step);

// A kernel like tn_print_cpu_map's, of one unit: its updates are applied in order.
void tn_print_cpu_scatter(tn_printer *p, const char *name, const tn_step *step);
