// Tensor maps, held to the limits that the driver's manual gives.
#include <string.h>

#include "api.h"
#include "include/twin.h"

_Static_assert(sizeof(twin_tensor_map) <= TN_TENSOR_MAP_BYTES, "it stands in for the driver's");

static int refuse(const char *what) {
    return twin_refuse(TWIN_INVALID_VALUE, "a tensor map has a wrong %s", what);
}

static unsigned element_bytes(int type) {
    switch (type) {
    case TN_CU_TENSOR_MAP_DATA_TYPE_UINT8: return 1;
    case TN_CU_TENSOR_MAP_DATA_TYPE_UINT16: return 2;
    case TN_CU_TENSOR_MAP_DATA_TYPE_TFLOAT32:
    case TN_CU_TENSOR_MAP_DATA_TYPE_UINT32: return 4;
    case TN_CU_TENSOR_MAP_DATA_TYPE_UINT64: return 8;
    default: return 0;
    }
}

// Completes a map whose box is set, and writes it out.
static int encode(void *target, twin_tensor_map map, int type, void *address, const uint64_t *sizes,
                  const uint64_t *strides, const uint32_t *steps, int swizzle) {
    if (twin_architecture() < 90) return refuse("GPU");
    if ((uintptr_t)target % 64 || !address || (uintptr_t)address % 16) return refuse("address");
    map.address = address;
    map.rounds = type == TN_CU_TENSOR_MAP_DATA_TYPE_TFLOAT32;
    map.strides[0] = element_bytes(type);
    map.swizzle_bytes = (unsigned char)(swizzle ? 16 << swizzle : 0);
    unsigned long long row_bytes = map.box[0] * map.strides[0];
    if (!row_bytes || row_bytes % 16 || (swizzle && row_bytes > map.swizzle_bytes))
        return refuse("row length");
    for (int i = 0; i < map.rank; i++) {
        if (!sizes[i] || sizes[i] > UINT32_MAX) return refuse("size");
        if (i && (strides[i - 1] % 16 || strides[i - 1] >> 40)) return refuse("stride");
        if (!steps[i] || steps[i] > 8) return refuse("step");
        map.sizes[i] = (unsigned)sizes[i];
        map.steps[i] = (unsigned char)steps[i];
        if (i) map.strides[i] = strides[i - 1];
    }
    memset(target, 0, TN_TENSOR_MAP_BYTES);
    memcpy(target, &map, sizeof map);
    return 0;
}

int cuTensorMapEncodeTiled(void *map, int type, uint32_t rank, void *address, const uint64_t *sizes,
                           const uint64_t *strides, const uint32_t *box, const uint32_t *steps,
                           int interleave, int swizzle, int promotion, int fill) {
    (void)promotion;
    if (rank < 1 || rank > 5 || interleave || fill) return refuse("rank or mode");
    twin_tensor_map made = {.rank = (unsigned char)rank};
    for (uint32_t i = 0; i < rank; i++) {
        if (!box[i] || box[i] > 256) return refuse("box");
        made.box[i] = (unsigned short)box[i];
    }
    return encode(map, made, type, address, sizes, strides, steps, swizzle);
}

int cuTensorMapEncodeIm2col(void *map, int type, uint32_t rank, void *address,
                            const uint64_t *sizes, const uint64_t *strides, const int *lower_corner,
                            const int *upper_corner, uint32_t channels, uint32_t pixels,
                            const uint32_t *steps, int interleave, int swizzle, int promotion,
                            int fill) {
    (void)promotion;
    if (rank < 3 || rank > 5 || interleave || fill) return refuse("rank or mode");
    if (channels > 256 || !pixels || pixels > 1024) return refuse("box");
    twin_tensor_map made = {.rank = (unsigned char)rank,
                            .box = {(unsigned short)channels, (unsigned short)pixels},
                            .im2col = 1};
    int limit = rank == 3 ? 32768 : rank == 4 ? 128 : 16;
    for (uint32_t i = 0; i < rank - 2; i++) {
        int lower = lower_corner[i], upper = upper_corner[i];
        if (lower < -limit || lower >= limit || upper < -limit || upper >= limit ||
            (int64_t)sizes[i + 1] + upper <= lower)
            return refuse("corner");
        made.lower_corner[i] = (short)lower;
        made.upper_corner[i] = (short)upper;
    }
    return encode(map, made, type, address, sizes, strides, steps, swizzle);
}
