// Reading, converting and printing host tensors of any element type.
#pragma once

#include "pool.h"

#include <stdio.h>
#include <tenon/tenon.h>

typedef enum family { FLOATS, COMPLEX_NUMBERS, INTEGERS, BOOLEANS, STRINGS } family;
family family_of(tn_type type);

int64_t element_count(const tn_tensor *tensor);

bool convert_tensor(pool *memory, const tn_tensor *tensor, tn_type type, tn_tensor *converted);

// The same values, exactly, as float64, complex128, int64, uint64 or strings.
bool widen_tensor(pool *memory, const tn_tensor *tensor, tn_tensor *wide);

bool has_nan(const tn_tensor *tensor);

// An element of a widened tensor of real numbers.
double real_element(const tn_tensor *wide, int64_t index);

// Prints an element of a widened tensor, a float to `digits` significant digits.
void print_element(FILE *stream, const tn_tensor *wide, int64_t index, int digits);

// Such as "[2, 7]".
void print_sizes(FILE *stream, const int64_t *sizes, int rank);

// Such as "float32[2, 7]".
void print_type(FILE *stream, const tn_tensor *tensor);

// Such as "1.5 MB".
void print_byte_count(FILE *stream, double count);
