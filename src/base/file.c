#include "base/file.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/text.h"

static _Noreturn void fail(const char *action, const char *path, int code) {
    char buffer[128];
    tn_raise(code == ENOMEM ? TN_OUT_OF_MEMORY : TN_IO_ERROR, "cannot %s %s: %s", action, path,
             strerror_r(code, buffer, sizeof(buffer)));
}

static void unmap(void *argument) {
    tn_bytes *mapping = argument;
    munmap((void *)mapping->data, mapping->size);
}

tn_bytes tn_map_file(tn_arena *arena, const char *path) {
    tn_bytes *mapping = TN_NEW(arena, tn_bytes, 1);
    // Without O_NONBLOCK, opening a pipe would wait for a writer.
    int descriptor = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (descriptor < 0) fail("open", path, errno);
    struct stat status = {0};
    if (fstat(descriptor, &status) != 0 || !S_ISREG(status.st_mode)) {
        close(descriptor);
        tn_raise(TN_IO_ERROR, "cannot read %s: it is %s", path,
                 S_ISDIR(status.st_mode) ? "a folder, not a file" : "not a regular file");
    }
    size_t size = (size_t)status.st_size;
    void *data = size ? mmap(NULL, size, PROT_READ, MAP_PRIVATE, descriptor, 0) : "";
    int code = errno;
    close(descriptor);
    if (data == MAP_FAILED) fail("map", path, code);
    *mapping = (tn_bytes){data, size};
    if (size) tn_defer(arena, unmap, mapping);
    return *mapping;
}

void tn_evict_mapped(const void *data, size_t size) {
    size_t page = (size_t)sysconf(_SC_PAGESIZE);
    size_t skipped = (page - (uintptr_t)data % page) % page;
    if (size >= skipped + page)
        madvise((char *)data + skipped, (size - skipped) / page * page, MADV_DONTNEED);
}

struct tn_output_file {
    const char *path;      // as the caller spelt it
    const char *target;    // past any symbolic link; NULL for a device or pipe
    const char *folder;    // the target's
    const char *temporary; // its name until it is committed, or NULL
    const char *nameless;  // while it has no name, a path in /proc that leads to it
    tn_arena *arena;
    FILE *stream;
};

static void abandon(void *argument) {
    tn_output_file *file = argument;
    if (file->stream) (void)fclose(file->stream);
    if (file->temporary) unlink(file->temporary);
}

static const char *new_name(const tn_output_file *file) {
    static atomic_uint serial;
    return tn_format(file->arena, "%s.tenon-%d-%u.partial", file->folder, (int)getpid(),
                     atomic_fetch_add(&serial, 1));
}

// A file with no name goes with its process, so a kill leaves nothing behind. Not every file system
// has them.
static void open_nameless(tn_output_file *file) {
    enum { PATH_BYTES = 32 };
    char *path = TN_NEW(file->arena, char, PATH_BYTES);
    int descriptor = open(file->folder, O_TMPFILE | O_WRONLY | O_CLOEXEC, 0666);
    if (descriptor < 0) return;
    (void)snprintf(path, PATH_BYTES, "/proc/self/fd/%d", descriptor);
    if (access(path, F_OK) == 0) file->stream = fdopen(descriptor, "wb");
    if (file->stream)
        file->nameless = path;
    else
        close(descriptor);
}

static void give_name(tn_output_file *file) {
    while (file->nameless) {
        const char *name = new_name(file);
        if (linkat(AT_FDCWD, file->nameless, AT_FDCWD, name, AT_SYMLINK_FOLLOW) == 0) {
            file->temporary = name;
            file->nameless = NULL;
        } else if (errno != EEXIST) {
            fail("write", file->path, errno);
        }
    }
}

static void open_temporary(tn_arena *arena, tn_output_file *file) {
    char resolved[PATH_MAX];
    file->target = realpath(file->path, resolved) ? tn_format(arena, "%s", resolved) : file->path;
    const char *slash = strrchr(file->target, '/');
    file->folder =
        slash ? tn_format(arena, "%.*s", (int)(slash + 1 - file->target), file->target) : "./";
    open_nameless(file);
    while (!file->stream) {
        const char *name = new_name(file);
        file->stream = fopen(name, "wbxe");
        if (file->stream)
            file->temporary = name;
        else if (errno != EEXIST)
            fail("write", file->path, errno);
    }
}

tn_output_file *tn_create_file(tn_arena *arena, const char *path) {
    tn_output_file *file = TN_NEW(arena, tn_output_file, 1);
    file->path = tn_format(arena, "%s", path);
    file->arena = arena;
    tn_defer(arena, abandon, file);
    struct stat old;
    bool exists = stat(path, &old) == 0;
    if (exists && !S_ISREG(old.st_mode)) {
        // Something like /dev/null is written to, never replaced.
        file->stream = fopen(path, "wbe");
        if (!file->stream) fail("write", path, errno);
        return file;
    }
    open_temporary(arena, file);
    if (exists) fchmod(fileno(file->stream), old.st_mode & 0777);
    return file;
}

void tn_write_file(tn_output_file *file, const void *data, size_t size) {
    if (size && fwrite(data, 1, size, file->stream) != size) fail("write", file->path, errno);
}

// Makes a rename last. Some file systems cannot, and the data is safe either way.
static void sync_folder(const char *folder) {
    int descriptor = open(folder, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (descriptor < 0) return;
    fsync(descriptor);
    close(descriptor);
}

void tn_flush_file(tn_output_file *file, bool durable) {
    FILE *stream = file->stream;
    if (fflush(stream) != 0 || (durable && file->target && fsync(fileno(stream)) != 0))
        fail("write", file->path, errno);
    give_name(file);
}

void tn_commit_file(tn_output_file *file, bool durable) {
    tn_flush_file(file, durable);
    FILE *stream = file->stream;
    file->stream = NULL;
    if (fclose(stream) != 0) fail("write", file->path, errno);
    if (!file->temporary) return;
    if (rename(file->temporary, file->target) != 0) fail("write", file->path, errno);
    file->temporary = NULL;
    if (durable) sync_folder(file->folder);
}
