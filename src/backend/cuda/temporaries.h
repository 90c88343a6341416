// Values that lie in a candidate's workspace, between its kernels or around its call to a library.
#pragma once

#include "backend/backend.h"

typedef struct tn_temporaries {
    int count;
    const tn_value *values[4];
    tn_dim offsets[4]; // in bytes
    tn_dim bytes;      // where the last ends
} tn_temporaries;

// Places a value after the others.
void tn_add_temporary(tn_temporaries *temporaries, const tn_value *value);

// Where a value lies in the workspace; NULL if it is none of them.
tn_dim tn_temporary_offset(const tn_temporaries *temporaries, const tn_value *value);

// Of one of them, or of any other value.
char *tn_address_among(const tn_temporaries *temporaries, const tn_value *value,
                       const tn_frame *frame);
