#include "backend/cpu/step_code.h"
#include "backend/cpu/winograd.h"

static tn_device *open_device(tn_arena *arena, const tn_device *common) {
    tn_cpu_device *device = TN_NEW(arena, tn_cpu_device, 1);
    device->isa = tn_choose_isa();
    device->codes = tn_choose_code_set(device->isa);
    uint32_t code_types = device->codes ? TN_TYPE_BIT(device->codes->left) : 0;
    device->common = *common;
    device->common.name = tn_format(arena, "CPU (%s)", device->isa->name);
    device->common.memory = TN_HOST_MEMORY;
    // Nothing here depends on the count of threads, so that stored code serves any.
    device->common.target = (tn_target){
        .matmul_types = TN_TYPE_BIT(TN_FLOAT32),
        .conv_types = TN_TYPE_BIT(TN_FLOAT32),
        .attention_types = TN_TYPE_BIT(TN_FLOAT32),
        .code_types = code_types,
        .conv_code_types = code_types,
        .code_alignment = 4,
        .depthwise_code_taps = code_types & TN_TYPE_BIT(TN_UINT8) ? INT16_MAX : 0,
        .groups_codes = true,
        .mends_edges = true,
        .packed_panel = device->isa->panel,
        .fixed_point = device->codes && device->codes->fixed_point,
        .attention_width = 512,
        .relative_row_bytes = INT16_MAX,
        .alignment = 1,
        .panel = device->isa->panel,
        .depthwise_window = INT64_MAX,
        .repeated_channels = 2,
        .group_width = device->isa->lanes,
        .group_types = TN_TYPE_BIT(TN_FLOAT32) | TN_TYPE_BIT(TN_INT8),
        .winograd = tn_winograd_factors,
        .parallelism = 256,
        .skips_masked_keys = true,
        .fuses = true,
    };
    return &device->common;
}

static tn_queue *open_queue(tn_arena *arena, tn_device *device) {
    tn_queue *queue = &TN_NEW(arena, tn_cpu_queue, 1)->common;
    queue->device = device;
    queue->fault = TN_NEW(arena, tn_fault, 1);
    return queue;
}

const tn_backend tn_cpu_backend = {
    .name = "cpu",
    .open = open_device,
    .open_queue = open_queue,
    .compile = tn_cpu_compile,
    .launch = tn_cpu_launch,
};
