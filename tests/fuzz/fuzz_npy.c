// A .npy file, as an input for a tensor or a sequence. Its last two bytes also pick the port.
#include "arrays.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    if (size < 2) return 0;
    pool memory = {0};
    value_set set = some_ports(&memory, data[size - 2] % 2, data[size - 1]);
    if (read_contents(&set, -1, "x.npy", (bytes){data, size})) use_values(&set);
    pool_release(&memory);
    return 0;
}
