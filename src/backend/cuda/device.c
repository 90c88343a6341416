// Finds the GPU, shares its primary context, and settles which forms of the kernels it gets.
#include "backend/cuda/device.h"

#include "backend/cuda/codes.h"
#include "backend/cuda/recurrence.h"

#include <math.h>
#include <string.h>

enum {
    OLDEST_ARCHITECTURE = 80,
    HOPPER = 90,
    FIRST_VERSION_TO_CAPTURE_OVERLAP = 12030,
    FIRST_VERSION_WITH_CARVEOUTS = 12050,
};

static const char *error_text(const tn_cuda_device *device, int result) {
    const char *text = NULL;
    return device->driver.cuGetErrorString(result, &text) == 0 && text ? text : "unknown error";
}

void tn_check_driver(const tn_cuda_device *device, const char *call, int result) {
    if (result == 0) return;
    tn_raise(result == TN_CUDA_ERROR_OUT_OF_MEMORY ? TN_OUT_OF_MEMORY : TN_DEVICE_ERROR,
             "%s failed: %s (CUDA error %d)", call, error_text(device, result), result);
}

static void enter(tn_device *base) {
    tn_cuda_device *device = (tn_cuda_device *)base;
    if (device->context) TN_DRIVER(device, cuCtxPushCurrent_v2, device->context);
}

static void leave(tn_device *base) {
    tn_cuda_device *device = (tn_cuda_device *)base;
    void *popped;
    if (device->context) device->driver.cuCtxPopCurrent_v2(&popped);
}

tn_status tn_in_context(tn_cuda_device *device, tn_work *body, void *argument) {
    int result = device->context ? device->driver.cuCtxPushCurrent_v2(device->context) : 0;
    if (result != 0)
        return tn_error(TN_DEVICE_ERROR, "cuCtxPushCurrent failed: %s", error_text(device, result));
    tn_status status = tn_protect(body, argument);
    leave(&device->base);
    return status;
}

void *tn_cuda_allocate(tn_device *base, size_t bytes) {
    const tn_hooks *hooks = base->hooks;
    if (!bytes) bytes = 1;
    if (hooks && hooks->allocate) return hooks->allocate(hooks->user, bytes);
    tn_cuda_device *device = (tn_cuda_device *)base;
    void *memory = NULL;
    int result = device->driver.cuMemAlloc_v2(&memory, bytes);
    if (result == TN_CUDA_ERROR_OUT_OF_MEMORY) return NULL;
    tn_check_driver(device, "cuMemAlloc", result);
    return memory;
}

void tn_cuda_release(tn_device *base, void *memory) {
    const tn_hooks *hooks = base->hooks;
    if (!memory) return;
    if (hooks && hooks->allocate)
        hooks->release(hooks->user, memory);
    else
        ((tn_cuda_device *)base)->driver.cuMemFree_v2(memory);
}

// The best-known GPU of an architecture. Rates are one multiprocessor's operations in a cycle.
typedef struct model {
    int architecture, multiprocessors, shared_kibibytes;
    int tensor_rate; // dense, on 16-bit operands
    int float_rate;
} model;

static const model *model_of(int architecture) {
    static const model known[] = {{80, 108, 163, 2048, 128}, {86, 84, 99, 1024, 256},
                                  {87, 16, 163, 2048, 256},  {89, 128, 99, 1024, 256},
                                  {90, 132, 227, 4096, 256}, {100, 148, 227, 8192, 256},
                                  {120, 170, 99, 1024, 256}};
    int row = 0;
    while (row + 1 < TN_COUNT(known) && known[row + 1].architecture <= architecture) row++;
    return &known[row];
}

// For float32 in the three products of tf32.cuh.
static double strict_rate(const model *own) {
    return own->tensor_rate / 6.0;
}

static tn_gpu typical_gpu(int architecture) {
    return (tn_gpu){.architecture = architecture,
                    .multiprocessors = model_of(architecture)->multiprocessors,
                    .shared_bytes = model_of(architecture)->shared_kibibytes * 1024};
}

static void find_gpu(void *argument) {
    tn_cuda_device *device = argument;
    tn_load_driver(&device->driver);
    int count = 0, result = device->driver.cuInit(0);
    if (result != 0) tn_raise(TN_UNAVAILABLE, "cuInit failed: %s", error_text(device, result));
    TN_DRIVER(device, cuDeviceGetCount, &count);
    if (count == 0) tn_raise(TN_UNAVAILABLE, "NVIDIA's driver sees none");
    if (device->base.gpu < 0 || device->base.gpu >= count)
        tn_raise(TN_INVALID_ARGUMENT, "there is no GPU %d: they are numbered from 0 to %d",
                 device->base.gpu, count - 1);
    TN_DRIVER(device, cuDeviceGet, &device->handle, device->base.gpu);
}

static int attribute(const tn_cuda_device *device, int name) {
    int value = 0;
    TN_DRIVER(device, cuDeviceGetAttribute, &value, name, device->handle);
    return value;
}

// At the highest clocks, which a GPU under a heavy load does not hold.
static void find_peaks(tn_cuda_device *device) {
    const model *own = model_of(device->architecture);
    double cycles =
        1e3 * attribute(device, TN_CU_DEVICE_ATTRIBUTE_CLOCK_RATE) * device->gpu.multiprocessors;
    double transfers = 2e3 * attribute(device, TN_CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE);
    bool tf32 = device->base.build->precision == TN_PRECISION_TF32;
    device->base.peak_bytes =
        transfers * attribute(device, TN_CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH) / 8;
    device->base.peak_operations[0] = cycles * own->tensor_rate * 2;
    device->base.peak_operations[1] = cycles * own->tensor_rate;
    device->base.peak_operations[2] =
        cycles * (tf32 ? own->tensor_rate / 2.0 : fmax(own->float_rate, strict_rate(own)));
}

static tn_pace read_pace(void) {
    const char *name = tn_cuda_setting("TENON_CUDA_PACE");
    if (!name) return TN_PACE_COUNT;
    for (tn_pace pace = 0; pace < TN_PACE_COUNT; pace++)
        if (strcmp(name, tn_pace_name(pace)) == 0) return pace;
    tn_raise(TN_INVALID_ARGUMENT, "TENON_CUDA_PACE is '%s', and not plain, roomy or paired", name);
}

static int read_lanes(void) {
    const char *count = tn_cuda_setting("TENON_CUDA_LANES");
    if (!count) return TN_LANES;
    if (count[0] < '1' || count[0] > '0' + TN_LANES || count[1])
        tn_raise(TN_INVALID_ARGUMENT, "TENON_CUDA_LANES is '%s', and not from 1 to %d", count,
                 TN_LANES);
    return count[0] - '0';
}

static void describe_gpu(tn_arena *arena, tn_cuda_device *device, int forced) {
    char name[256] = "";
    int version = 0;
    TN_DRIVER(device, cuDeviceGetName, name, (int)sizeof(name) - 1, device->handle);
    TN_DRIVER(device, cuDriverGetVersion, &version);
    device->architecture = 10 * attribute(device, TN_CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) +
                           attribute(device, TN_CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);
    if (device->architecture < OLDEST_ARCHITECTURE)
        tn_raise(TN_UNAVAILABLE, "%s is sm_%d, and Tenon needs sm_%d or later; use the cpu device",
                 name, device->architecture, OLDEST_ARCHITECTURE);
    tn_store_note(device->base.store, "driver", "a driver for CUDA %d.%d", version / 1000,
                  version % 1000 / 10);
    if (version / 1000 == TN_OLDEST_CUDA) device->cuda_major = TN_OLDEST_CUDA;
    device->cache_bytes = attribute(device, TN_CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE);
    device->base.name = tn_format(arena, "%s (sm_%d)", name, device->architecture);

    tn_gpu *gpu = &device->gpu;
    gpu->architecture = device->architecture;
    gpu->multiprocessors = attribute(device, TN_CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT);
    gpu->shared_bytes = attribute(device, TN_CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN);
    find_peaks(device);
    if (forced && forced < device->architecture) {
        int limit = typical_gpu(forced).shared_bytes;
        gpu->architecture = forced;
        if (limit < gpu->shared_bytes) gpu->shared_bytes = limit;
        device->base.name = tn_format(arena, "%s as sm_%d", device->base.name, forced);
    }

    const char *overlap = tn_cuda_setting("TENON_CUDA_PDL");
    device->overlaps = gpu->architecture >= HOPPER && version >= FIRST_VERSION_TO_CAPTURE_OVERLAP &&
                       !(overlap && strcmp(overlap, "0") == 0);
    device->takes_carveouts = version >= FIRST_VERSION_WITH_CARVEOUTS;
    device->forced_pace = read_pace();
}

static void close_device(void *argument) {
    tn_cuda_device *device = argument;
    bool entered = device->context && device->driver.cuCtxPushCurrent_v2(device->context) == 0;
    tn_arena_release(&device->arena);
    if (entered) leave(&device->base);
    if (device->context) device->driver.cuDevicePrimaryCtxRelease_v2(device->handle);
}

static bool takes_three_products(void) {
    const char *setting = tn_cuda_setting("TENON_CUDA_3XTF32");
    return !setting || strcmp(setting, "0") != 0;
}

static tn_target target_of(const tn_gpu *gpu) {
    uint32_t narrow = TN_TYPE_BIT(TN_FLOAT16) | TN_TYPE_BIT(TN_BFLOAT16);
    uint32_t tiled = narrow | (gpu->tf32 || gpu->strict_tiles ? TN_TYPE_BIT(TN_FLOAT32) : 0);
    uint32_t integers = TN_TYPE_BIT(TN_INT8) | TN_TYPE_BIT(TN_UINT8);
    uint32_t floats = TN_TYPE_BIT(TN_FLOAT8_E4M3FN) | TN_TYPE_BIT(TN_FLOAT8_E5M2);
    uint32_t codes = integers | (gpu->architecture >= 89 ? floats : 0);
    return (tn_target){
        .matmul_types = narrow | TN_TYPE_BIT(TN_FLOAT32) | TN_TYPE_BIT(TN_FLOAT64),
        .conv_types = narrow | TN_TYPE_BIT(TN_FLOAT32),
        .code_types = codes,
        .conv_code_types = codes,
        .code_alignment = 16,
        .cache_types = TN_TYPE_BIT(TN_INT8) | TN_TYPE_BIT(TN_UINT8) | TN_TYPE_BIT(TN_FLOAT8_E4M3FN),
        .score_code_types = gpu->has_wgmma ? floats : 0,
        .code_run = gpu->has_wgmma ? 128 : 0,
        .depthwise_code_taps = 9, // beyond it, tensor cores gain more on floats
        .mends_edges = true,
        .packed_panel = TN_PACKED_PANEL,
        .staggers = true,
        .unpacks_fp8 = true,
        .attention_types =
            gpu->tf32 || takes_three_products() ? narrow | TN_TYPE_BIT(TN_FLOAT32) : narrow,
        .tiled_types = tiled,
        .tf32 = gpu->tf32,
        .attention_width = 256,
        .packs_masks = true,
        .arranges_biases = true,
        .skips_masked_keys = true,
        .relative_row_bytes = 512,
        .quantizing_attention = true,
        .alignment = 8,
        .part_bytes = 2 * TN_PRODUCT_STEP,
        .summed_depth = 2048, // beyond it, storing an addend costs little, and libraries may win
        .part_channels = 32,
        .gates = true,
        .slices_channels = true,
        .sliced_channels = 32,
        .tiled_channels = 32,
        .widest_tile = 8,
        .depthwise_window = 128,
        .depthwise_by_rows = true,
        .repeated_channels = 8,
        .group_width = 64,
        .group_types = gpu->tf32 ? tiled : narrow, // joined groups share their infinities
        .joining_types = narrow,
        .recurrent_units = tn_widest_recurrence(gpu, 32),
        .narrow_recurrent_units = tn_widest_recurrence(gpu, 16),
        .few_pixels = 1024,
        .parallelism = (int64_t)gpu->multiprocessors * 1024,
        .fuses = true,
        .upright_length = 1024,
        .recomputed_cost = 20,
        .packs_positions = true,
        .byproducts = true,
        .bundled_elements = (int64_t)gpu->multiprocessors * 32768,
        .lanes = read_lanes(),
        .fuses_compact = true,
        .prefers_narrow_indices = true,
    };
}

static tn_device *open_device(tn_arena *arena, const tn_device *common) {
    tn_cuda_device *device = TN_NEW(arena, tn_cuda_device, 1);
    memcpy(&device->base, common, sizeof(*common));
    device->cuda_major = TN_LATEST_CUDA;
    tn_defer(arena, close_device, device);

    int forced = common->build->architecture;
    if (forced && forced < OLDEST_ARCHITECTURE)
        tn_raise(TN_INVALID_ARGUMENT, "sm_%d is too old: Tenon needs sm_%d or later", forced,
                 OLDEST_ARCHITECTURE);
    tn_status status = common->elsewhere ? TN_UNAVAILABLE : tn_protect(find_gpu, device);
    if (status == TN_UNAVAILABLE && !forced && common->build->architecture_count)
        forced = common->build->architectures[0];
    if (status == TN_UNAVAILABLE && forced) {
        device->base.absent = true;
        device->base.name = tn_format(arena, "no GPU (sm_%d)", forced);
        device->architecture = forced;
        device->gpu = typical_gpu(forced);
    } else if (status == TN_UNAVAILABLE) {
        tn_error(status, "there is no GPU to use: %s", tn_last_error());
        tn_error_note("use the cpu device, or name an architecture to build for a GPU elsewhere");
        tn_reraise(status);
    } else {
        tn_check(status);
        describe_gpu(arena, device, forced);
        void *context = NULL;
        TN_DRIVER(device, cuDevicePrimaryCtxRetain, &context, device->handle);
        device->context = context;
    }
    device->gpu.has_wgmma = device->architecture == HOPPER && device->gpu.architecture == HOPPER;
    device->gpu.deterministic = common->build->deterministic;
    device->gpu.lowers_precision = device->base.build->precision != TN_PRECISION_MODEL;
    device->gpu.tf32 = device->base.build->precision == TN_PRECISION_TF32;
    const model *own = model_of(device->gpu.architecture);
    device->gpu.strict_tiles = takes_three_products() && strict_rate(own) > own->float_rate;
    device->base.target = target_of(&device->gpu);
    device->base.memory = TN_DEVICE_MEMORY;
    return &device->base;
}

const tn_backend tn_cuda_backend = {
    .name = "cuda",
    .open = open_device,
    .open_queue = tn_cuda_open_queue,
    .compile = tn_cuda_compile,
    .launch = tn_cuda_launch,
    .label_at = tn_cuda_label_at,
    .enter = enter,
    .leave = leave,
    .allocate = tn_cuda_allocate,
    .release = tn_cuda_release,
    .copy = tn_cuda_copy,
    .wait = tn_cuda_wait,
    .record = tn_cuda_record,
    .patch = tn_cuda_patch,
    .branch = tn_cuda_branch,
    .join = tn_cuda_join,
    .replay = tn_cuda_replay,
    .discard = tn_cuda_discard,
    .time = tn_cuda_time,
};
