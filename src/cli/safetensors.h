// The safetensors format: the length of a header, the header in JSON, and the tensors' bytes.
#pragma once

#include "files.h"

#include <tenon/tenon.h>

typedef struct weight_list {
    tn_named_tensor *items;
    int count;
} weight_list;

bool is_safetensors(bytes file);

// Appends each tensor. Their data points into `file`.
bool parse_safetensors(pool *memory, bytes file, weight_list *weights);
