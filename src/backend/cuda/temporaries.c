#include "backend/cuda/temporaries.h"

enum { ALIGNMENT = 256 };

static tn_dim aligned(tn_dim bytes) {
    return tn_times(tn_ceil_quotient(bytes, tn_size(bytes->ir, ALIGNMENT)), ALIGNMENT);
}

void tn_add_temporary(tn_temporaries *temporaries, const tn_value *value) {
    TN_ASSERT(temporaries->count < TN_COUNT(temporaries->values));
    tn_dim start = temporaries->count ? temporaries->bytes : aligned(temporaries->bytes);
    temporaries->values[temporaries->count] = value;
    temporaries->offsets[temporaries->count++] = start;
    temporaries->bytes = tn_add(start, aligned(tn_stored_bytes(value)));
}

tn_dim tn_temporary_offset(const tn_temporaries *temporaries, const tn_value *value) {
    for (int i = 0; i < temporaries->count; i++)
        if (temporaries->values[i] == value) return temporaries->offsets[i];
    return NULL;
}

char *tn_address_among(const tn_temporaries *temporaries, const tn_value *value,
                       const tn_frame *frame) {
    tn_dim offset = tn_temporary_offset(temporaries, value);
    if (offset) return (char *)frame->workspace + tn_evaluate_size(offset, frame->symbols);
    return frame->buffers[value->buffer];
}
