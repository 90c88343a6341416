#include "files.h"

#include "report.h"

#include <errno.h>
#include <libgen.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

bool read_file(pool *memory, const char *path, bytes *contents) {
    FILE *stream = fopen(path, "rbe");
    if (!stream) return fail("cannot open %s: %s", path, strerror(errno));

    // One byte more than a regular file holds, to meet its end; a pipe's buffer doubles.
    struct stat status;
    bool regular = fstat(fileno(stream), &status) == 0 && S_ISREG(status.st_mode);
    size_t capacity = regular ? (size_t)status.st_size + 1 : 1 << 16;
    uint8_t *data = pool_allocate(memory, capacity, 1);
    size_t size = 0;
    while ((size += fread(data + size, 1, capacity - size, stream)) == capacity) {
        data = memcpy(pool_allocate(memory, capacity, 2), data, size);
        capacity *= 2;
    }
    bool read = !ferror(stream) || fail("cannot read %s: %s", path, strerror(errno));
    fclose(stream);
    *contents = (bytes){data, size};
    return read;
}

bool path_exists(const char *path) {
    return access(path, F_OK) == 0;
}

bool is_folder(const char *path) {
    struct stat status;
    return stat(path, &status) == 0 && S_ISDIR(status.st_mode);
}

static bool is_same(const char *first, const char *second, mode_t kind) {
    struct stat a, b;
    return stat(first, &a) == 0 && stat(second, &b) == 0 && (a.st_mode & S_IFMT) == kind &&
           a.st_dev == b.st_dev && a.st_ino == b.st_ino;
}

bool is_same_file(const char *first, const char *second) {
    return is_same(first, second, S_IFREG);
}

bool is_same_folder(const char *first, const char *second) {
    return is_same(first, second, S_IFDIR);
}

static bool is_special(const char *path) {
    struct stat status;
    return stat(path, &status) == 0 && !S_ISREG(status.st_mode);
}

// Such as /dev/stdout. If that leads to a regular file, replacing it would lose what was printed.
static bool is_standard_output(const char *path) {
    return is_same_file(path, "/dev/stdout");
}

static char *folder_of(pool *memory, const char *path) {
    return dirname(pool_format(memory, "%s", path));
}

bool check_writable(pool *memory, const char *path) {
    if (is_folder(path)) return fail("cannot write %s: it is a folder", path);
    if (is_standard_output(path)) return true;
    return access(is_special(path) ? path : folder_of(memory, path), W_OK) == 0 ||
           fail("cannot write %s: %s", path, strerror(errno));
}

bool create_file(pool *memory, const char *path, output_file *file) {
    *file = (output_file){.path = path};
    if (is_standard_output(path)) {
        fflush(stdout);
        int copy = dup(STDOUT_FILENO);
        file->stream = copy < 0 ? NULL : fdopen(copy, "wb");
    } else if (is_special(path)) {
        file->stream = fopen(path, "wbe");
    } else {
        char *target = realpath(path, NULL); // write through a symbolic link, and keep the link
        if (target) file->path = pool_format(memory, "%s", target);
        free(target);
        file->temporary = pool_format(memory, "%s/.tenon-%d-%.6f.tmp",
                                      folder_of(memory, file->path), (int)getpid(), seconds_now());
        file->stream = fopen(file->temporary, "wbxe");
        struct stat old;
        if (file->stream && stat(file->path, &old) == 0)
            fchmod(fileno(file->stream), old.st_mode & ACCESSPERMS);
    }
    return file->stream || fail("cannot write %s: %s", path, strerror(errno));
}

bool commit_file(output_file *file) {
    bool written = fflush(file->stream) == 0 && !ferror(file->stream);
    int cause = errno;
    bool closed = fclose(file->stream) == 0;
    if (written && closed && (!file->temporary || rename(file->temporary, file->path) == 0))
        return true;
    record_failure("cannot write %s: %s", file->path, strerror(written ? errno : cause));
    if (file->temporary) unlink(file->temporary);
    return false;
}

void abandon_file(output_file *file) {
    fclose(file->stream);
    if (file->temporary) unlink(file->temporary);
}
