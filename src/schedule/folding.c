// A few bytes of a model can ask for a constant of any size, or for any amount of work on one. So
// the prepare plan is held to its limits before any of it runs.
#include <math.h>

#include "schedule/steps.h"

static double size_of(tn_dim x) {
    return x ? (double)tn_hint(x) : 1;
}

static _Noreturn void refuse(const tn_step *step) {
    tn_note_origin(step->node->origin);
    tn_reraise(TN_UNSUPPORTED);
}

void tn_check_folding(const tn_program *program) {
    const tn_buffer *buffers = program->buffers.items;
    double held = 0, most = (double)TN_MAX_FOLDED_BYTES;
    for (int i = 0; i < program->buffers.count; i++)
        if (buffers[i].value->constant) most += TN_MAX_FOLDED_GROWTH * size_of(buffers[i].bytes);
    for (int s = 0; s < program->prepare.steps.count; s++) {
        const tn_step *step = program->prepare.steps.items[s];
        for (int i = 0; i < step->outputs.count; i++)
            held += size_of(buffers[step->outputs.items[i]->buffer].bytes);
        if (held > most) {
            tn_error(
                TN_UNSUPPORTED,
                "the constants that the model computes would take %.1f GB; the limit is %.1f GB",
                held / 1e9, most / 1e9);
            refuse(step);
        }
        double operations = tn_step_trips(step, NULL);
        if (operations > ldexp(1, TN_MAX_FOLDED_OPERATIONS_LOG2)) {
            tn_error(
                TN_UNSUPPORTED,
                "a constant that the model computes would take 2^%.0f operations; the limit is "
                "2^%d",
                ceil(log2(operations)), TN_MAX_FOLDED_OPERATIONS_LOG2);
            refuse(step);
        }
        for (int i = 0; i < step->frees.count; i++)
            if (!step->frees.items[i]->constant)
                held -= size_of(buffers[step->frees.items[i]->buffer].bytes);
    }
}
