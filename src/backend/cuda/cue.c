#include "backend/cuda/cue.h"

const char *tn_pace_name(tn_pace pace) {
    static const char *const names[TN_PACE_COUNT] = {
        [TN_PACE_PLAIN] = "plain", [TN_PACE_ROOMY] = "roomy", [TN_PACE_PAIRED] = "paired"};
    return names[pace];
}

tn_stored_weights tn_weights_of(const tn_step *step) {
    const tn_value *value = step->views[1].value;
    int64_t bytes;
    if (!tn_is_product(step) || !value->fixed || !tn_known(tn_stored_bytes(value), &bytes))
        return (tn_stored_weights){0};
    return (tn_stored_weights){value->buffer, (size_t)bytes};
}

tn_stored_weights tn_weights_after(tn_steps steps, int index) {
    enum { SOON = 8 };
    tn_stored_weights found = {0};
    if (steps.items[index]->outputs.items[0]->fixed) return found;
    for (int i = index + 1, passed = 0; i < steps.count && passed < SOON && !found.bytes; i++) {
        if (steps.items[i]->outputs.items[0]->fixed) continue;
        found = tn_weights_of(steps.items[i]);
        passed++;
    }
    return found;
}

unsigned tn_spent_bit(const tn_step *step, const tn_value *value) {
    enum { MOST_READS = 16 };
    for (int i = 0; i < step->reads.count && i < MOST_READS; i++)
        if (step->reads.items[i] == value) return 2u << i;
    return 0;
}

tn_cue tn_cue_for(tn_pace pace, tn_stored_weights next, const tn_frame *frame) {
    return (tn_cue){pace, next.bytes ? frame->buffers[next.buffer] : NULL,
                    .next_bytes = next.bytes};
}
