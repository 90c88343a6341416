// NumPy's .npy format.
#pragma once

#include "files.h"

#include <tenon/tenon.h>

typedef struct npy_array {
    tn_tensor tensor;
    // NumPy saves the types of ml_dtypes (bfloat16, float8, int4...) without saying which. Such
    // elements are given as uint8 or uint16, and their bits mean what the reader expects.
    bool untyped;
} npy_array;

bool is_npy(bytes file);

// The array is row-major and little-endian, whatever the file is, and strings are UTF-8.
bool parse_npy(pool *memory, bytes file, npy_array *array);

// The two parts of a tensor's .npy file; `body` may be the tensor's own data. A type that NumPy
// lacks is widened, with a note that mentions `name`.
bool format_npy(pool *memory, const char *name, const tn_tensor *tensor, bytes *header,
                bytes *body);
