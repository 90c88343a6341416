// Stands in for libFuzzer with any compiler: runs a target once on each file that is named.
#include "cli/files.h"
#include "cli/report.h"
#include "target.h"

size_t LLVMFuzzerMutate(uint8_t *data, size_t size, size_t capacity) {
    if (size) data[rand() % size] ^= 1 << rand() % 8;
    return size < capacity ? size : capacity;
}

int main(int count, char **paths) {
    for (int i = 1; i < count; i++) {
        pool memory = {0};
        bytes file;
        if (!read_file(&memory, paths[i], &file)) return report_failure();
        fprintf(stderr, "%s\n", paths[i]);
        LLVMFuzzerTestOneInput(file.data, file.size);
        pool_release(&memory);
    }
    printf("replayed %d\n", count - 1);
    return 0;
}
