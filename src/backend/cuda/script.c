#include "backend/cuda/script.h"

#include <string.h>

// What no patch can change.
typedef struct identity {
    const void *kind; // a kernel's function
    size_t bytes;
    unsigned threads, attribute_count;
    unsigned attributes[TN_MOST_LAUNCH_ATTRIBUTES][4]; // each one's id and values
} identity;

struct tn_script_line {
    identity identity;
    void *node; // NULL unless it is a kernel
    unsigned grid[3], shared_bytes;
    void *data; // its arguments, or its facts
};

static bool are_identical(const identity *a, const identity *b) {
    return a->kind == b->kind && a->bytes == b->bytes && a->threads == b->threads &&
           a->attribute_count == b->attribute_count &&
           !memcmp(a->attributes, b->attributes, sizeof a->attributes);
}

static identity identify(const tn_launch_config *config, void *function, size_t bytes) {
    identity found = {function, bytes, config->block[0],
                      .attribute_count = config->attribute_count};
    for (unsigned i = 0; i < config->attribute_count; i++) {
        found.attributes[i][0] = (unsigned)config->attributes[i].id;
        memcpy(&found.attributes[i][1], config->attributes[i].value, 3 * sizeof(unsigned));
    }
    return found;
}

static tn_script_line *add_line(tn_script *script, identity own, const void *data) {
    TN_PUSH(script->arena, script->lines,
            (tn_script_line){own, .data = TN_COPY(script->arena, char, data, own.bytes)});
    return &script->lines.items[script->lines.count - 1];
}

// NULL, and the patch has failed, unless the next line is for such work.
static tn_script_line *next_line(tn_script *script, identity own) {
    script->failed = script->failed || script->next == script->lines.count ||
                     !are_identical(&script->lines.items[script->next].identity, &own);
    return script->failed ? NULL : &script->lines.items[script->next++];
}

// A line always tells what its node does now, so a patch that fails leaves a sound script.
static void patch_kernel(tn_cuda_queue *queue, const tn_launch_config *config, void *function,
                         void *arguments, size_t bytes) {
    tn_script *script = queue->script;
    tn_script_line *line = next_line(script, identify(config, function, bytes));
    if (!line ||
        (!memcmp(line->grid, config->grid, sizeof line->grid) &&
         line->shared_bytes == config->shared_bytes && !memcmp(line->data, arguments, bytes)))
        return;
    tn_kernel_node node = {function, .shared_bytes = config->shared_bytes,
                           .parameters = (void *[]){arguments}};
    memcpy(node.grid, config->grid, sizeof node.grid);
    memcpy(node.block, config->block, sizeof node.block);
    script->failed = queue->device->driver.cuGraphExecKernelNodeSetParams_v2(
                         script->executable, line->node, &node) != 0;
    if (script->failed) return;
    memcpy(line->grid, config->grid, sizeof line->grid);
    line->shared_bytes = config->shared_bytes;
    memcpy(line->data, arguments, bytes);
}

void tn_queue_kernel(tn_cuda_queue *queue, const tn_launch_config *config, void *function,
                     void *arguments, size_t bytes) {
    if (tn_is_patching(queue)) {
        patch_kernel(queue, config, function, arguments, bytes);
        return;
    }
    TN_DRIVER(queue->device, cuLaunchKernelEx, config, function, (void *[]){arguments}, NULL);
    queue->base.launches++;
    if (!queue->script) return;
    void *const *latest = NULL;
    size_t count = 0;
    int status;
    TN_DRIVER(queue->device, cuStreamGetCaptureInfo_v2, config->stream, &status, NULL, NULL,
              &latest, &count);
    TN_ASSERT(count == 1);
    tn_script_line *line = add_line(queue->script, identify(config, function, bytes), arguments);
    line->node = latest[0];
    memcpy(line->grid, config->grid, sizeof line->grid);
    line->shared_bytes = config->shared_bytes;
}

bool tn_admit_work(tn_cuda_queue *queue, const void *kind, const void *facts, size_t bytes) {
    identity own = {.kind = kind, .bytes = bytes};
    if (!tn_is_patching(queue)) {
        if (queue->script) add_line(queue->script, own, facts);
        return true;
    }
    const tn_script_line *line = next_line(queue->script, own);
    queue->script->failed = !line || memcmp(line->data, facts, bytes) != 0;
    return false;
}

bool tn_scripts_match(const tn_script *a, const tn_script *b) {
    for (int i = 0; i < a->lines.count && a->lines.count == b->lines.count; i++)
        if (!are_identical(&a->lines.items[i].identity, &b->lines.items[i].identity)) return false;
    return a->lines.count == b->lines.count;
}

void tn_inherit_nodes(tn_script *fresh, const tn_script *old) {
    for (int i = 0; i < old->lines.count; i++)
        fresh->lines.items[i].node = old->lines.items[i].node;
}
