// An .npz file: as it is, and then with its members' checksums repaired.
#include <string.h>
#include <zlib.h>

#include "arrays.h"
#include "cli/zip.h"

static void read_archive(pool *memory, bytes file) {
    value_set set = some_ports(memory, TN_TENSOR, file.size);
    if (read_archived_values(&set, file)) use_values(&set);
}

// Returns whether anything changed.
static bool repair_checksums(pool *memory, uint8_t *data, size_t size) {
    enum { CHECKSUM_AT = 16 };
    bytes file = {data, size};
    zip_directory directory;
    if (!read_zip_directory(memory, file, &directory)) return false;
    bool changed = false;
    uint8_t *entry = data;
    for (int i = 0; i < directory.count; i++, entry++) {
        entry = memmem(entry, size - (size_t)(entry - data), "PK\1\2", 4);
        if (!entry || (size_t)(entry - data) + CHECKSUM_AT + 4 > size) break;
        bytes contents = {0};
        if (read_zip_member(memory, file, &directory.members[i], &contents) || !contents.size)
            continue;
        uint32_t checksum = crc32_z(0, contents.data, contents.size);
        memcpy(entry + CHECKSUM_AT, &checksum, sizeof checksum);
        changed = true;
    }
    return changed;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    if (!is_zip((bytes){data, size})) return 0;
    pool memory = {0};
    read_archive(&memory, (bytes){data, size});
    uint8_t *copy = memcpy(pool_allocate(&memory, size, 1), data, size);
    if (repair_checksums(&memory, copy, size)) read_archive(&memory, (bytes){copy, size});
    pool_release(&memory);
    return 0;
}
