#include "saved.h"

#include "npy.h"
#include "report.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

static int by_name(const void *a, const void *b) {
    return strcmp(((const zip_member *)a)->name, ((const zip_member *)b)->name);
}

bool open_saved(pool *memory, const char *path, saved_tensors *saved) {
    saved->path = path;
    int descriptor = open(path, O_RDONLY | O_CLOEXEC);
    if (descriptor < 0) return fail("cannot open %s: %s", path, strerror(errno));
    struct stat status;
    void *data = fstat(descriptor, &status) == 0
                     ? mmap(NULL, (size_t)status.st_size, PROT_READ, MAP_PRIVATE, descriptor, 0)
                     : MAP_FAILED;
    close(descriptor);
    if (data != MAP_FAILED) saved->file = (bytes){data, (size_t)status.st_size};
    if (data == MAP_FAILED || !is_zip(saved->file)) return fail("%s is not an .npz file", path);
    if (!read_zip_directory(memory, saved->file, &saved->directory))
        return fail_more("in %s", path);
    if (!saved->directory.count) return fail("%s holds no arrays", path);
    qsort(saved->directory.members, saved->directory.count, sizeof(zip_member), by_name);
    return true;
}

void close_saved(saved_tensors *saved) {
    if (saved->file.data) munmap((void *)saved->file.data, saved->file.size);
    pool_release(&saved->latest);
    *saved = (saved_tensors){0};
}

bool read_saved(saved_tensors *saved, const char *name, tn_tensor *tensor) {
    pool_release(&saved->latest);
    zip_member key = {.name = pool_format(&saved->latest, "%s.npy", name)};
    zip_member *member =
        bsearch(&key, saved->directory.members, saved->directory.count, sizeof key, by_name);
    if (!member) return true;
    bytes contents;
    npy_array array;
    if (!read_zip_member(&saved->latest, saved->file, member, &contents) ||
        !parse_npy(&saved->latest, contents, &array))
        return fail_more("in %s, in %s", member->name, saved->path);
    member->trusted = true;
    if (array.untyped)
        return fail("'%s' in %s has a type that NumPy does not name; save it as float32", name,
                    saved->path);
    *tensor = array.tensor;
    return true;
}
