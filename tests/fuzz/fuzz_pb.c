// One of ONNX's .pb data files, read as a tensor, a sequence and both kinds of optional.
#include "arrays.h"
#include "cli/tensors.h"

// The command exits if it cannot copy a tensor, and a sparse one may be of any size.
static bool is_huge(const uint8_t *data, size_t size, tn_kind kind) {
    tn_proto *proto;
    tn_status status = tn_proto_parse(data, size, kind, &proto);
    EXPECT(status != TN_INTERNAL);
    bool huge = status == TN_OUT_OF_MEMORY;
    for (int i = 0; proto && i < proto->count; i++)
        huge |= element_count(&proto->tensors[i]) > 1 << 14;
    tn_proto_destroy(proto);
    return huge;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    for (tn_kind kind = TN_TENSOR; kind <= TN_OPTIONAL_SEQUENCE; kind++) {
        if (is_huge(data, size, kind)) continue;
        pool memory = {0};
        value_set set = some_ports(&memory, kind, size);
        if (read_contents(&set, 0, "x.pb", (bytes){data, size})) use_values(&set);
        pool_release(&memory);
    }
    return 0;
}
