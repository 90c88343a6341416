// A blob's file is its checksum and then its bytes. It is written under a name of its own and
// renamed, so no lock is needed, and the checksum catches what a crash or a bad disk leaves. A
// file's modification time is its last use.
#include "base/disk_cache.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <limits.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

enum { NAME_CAPACITY = 80, KEY_DIGITS = 32, DISK_BLOCK = 4096 };
#define DEFAULT_LIMIT (UINT64_C(2) << 30)

// Blobs get a folder of their own, whose mode and contents are Tenon's to manage.
static bool find_folder(const char *folder, char path[PATH_MAX]) {
    const char *below = "";
    if (!folder) folder = secure_getenv("TENON_CACHE");
    if (!folder) {
        folder = secure_getenv("XDG_CACHE_HOME");
        below = "/tenon";
        if (!folder || folder[0] != '/') {
            folder = secure_getenv("HOME");
            below = "/.cache/tenon";
        }
    }
    return folder && folder[0] && snprintf(path, PATH_MAX, "%s%s/blobs", folder, below) < PATH_MAX;
}

static void make_folders(char *path) {
    for (char *slash = strchr(path + 1, '/'); slash; slash = strchr(slash + 1, '/')) {
        *slash = 0;
        mkdir(path, 0700);
        *slash = '/';
    }
    mkdir(path, 0700);
}

tn_disk_cache tn_disk_cache_open(const char *folder) {
    tn_disk_cache cache = {.folder = -1, .limit = DEFAULT_LIMIT};
    char path[PATH_MAX];
    if (!find_folder(folder, path)) return cache;
    if (access(path, F_OK) != 0) make_folders(path);
    cache.folder = open(path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (cache.folder < 0) return cache;
    struct stat status;
    if (fstat(cache.folder, &status) != 0 || (status.st_uid != geteuid() && status.st_uid != 0) ||
        status.st_mode & (S_IWGRP | S_IWOTH))
        tn_disk_cache_close(&cache);
    return cache;
}

void tn_disk_cache_close(tn_disk_cache *cache) {
    if (cache->folder >= 0) close(cache->folder);
    cache->folder = -1;
}

static void name_blob(char name[NAME_CAPACITY], tn_blob_kind kind, tn_hash key) {
    (void)snprintf(name, NAME_CAPACITY, "%016" PRIx64 "%016" PRIx64 ".%d", key.high, key.low,
                   (int)kind);
}

static tn_hash checksum(tn_blob_kind kind, tn_hash key, const void *data, size_t size) {
    return tn_hash_bytes(tn_hash_integer(key, kind), data, size);
}

static bool transfer(int descriptor, void *data, size_t size, bool writing) {
    for (char *next = data; size;) {
        ssize_t moved = writing ? write(descriptor, next, size) : read(descriptor, next, size);
        if (moved < 0 && errno == EINTR) continue;
        if (moved <= 0) return false;
        next += moved;
        size -= (size_t)moved;
    }
    return true;
}

static tn_bytes read_checked(int descriptor, tn_blob_kind kind, tn_hash key) {
    struct stat status;
    tn_hash expected;
    if (fstat(descriptor, &status) != 0 || status.st_size < (off_t)sizeof(expected) ||
        !transfer(descriptor, &expected, sizeof(expected), false))
        return (tn_bytes){0};
    size_t size = (size_t)status.st_size - sizeof(expected);
    uint8_t *data = calloc(size + 1, 1);
    if (data && transfer(descriptor, data, size, false) &&
        tn_hash_equal(checksum(kind, key, data, size), expected))
        return (tn_bytes){data, size};
    free(data);
    return (tn_bytes){0};
}

tn_bytes tn_disk_cache_read(const tn_disk_cache *cache, tn_blob_kind kind, tn_hash key) {
    if (cache->folder < 0) return (tn_bytes){0};
    char name[NAME_CAPACITY];
    name_blob(name, kind, key);
    int descriptor = openat(cache->folder, name, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (descriptor < 0) return (tn_bytes){0};
    tn_bytes bytes = read_checked(descriptor, kind, key);
    if (bytes.data) futimens(descriptor, NULL);
    close(descriptor);
    return bytes;
}

static uint64_t size_on_disk(uint64_t size) {
    return (size + DISK_BLOCK - 1) / DISK_BLOCK * DISK_BLOCK;
}

// Containers that share a cache may also share process numbers, so a name may be taken.
static int create_temporary(const tn_disk_cache *cache, const char *name,
                            char temporary[2 * NAME_CAPACITY]) {
    static atomic_uint serial;
    for (;;) {
        (void)snprintf(temporary, (size_t)2 * NAME_CAPACITY, "%s.%d-%u", name, (int)getpid(),
                       atomic_fetch_add(&serial, 1));
        int descriptor =
            openat(cache->folder, temporary, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
        if (descriptor >= 0 || errno != EEXIST) return descriptor;
    }
}

void tn_disk_cache_write(const tn_disk_cache *cache, tn_blob blob) {
    if (cache->folder < 0) return;
    char name[NAME_CAPACITY], temporary[2 * NAME_CAPACITY];
    name_blob(name, blob.kind, blob.key);
    int descriptor = create_temporary(cache, name, temporary);
    if (descriptor < 0) return;
    tn_hash sum = checksum(blob.kind, blob.key, blob.bytes.data, blob.bytes.size);
    bool written = transfer(descriptor, &sum, sizeof(sum), true) &&
                   transfer(descriptor, (void *)blob.bytes.data, blob.bytes.size, true);
    if (close(descriptor) != 0 || !written ||
        renameat(cache->folder, temporary, cache->folder, name) != 0)
        unlinkat(cache->folder, temporary, 0);

    // The checksum serves as a die, so that short-lived processes need no shared tally.
    if (sum.low % (cache->limit / 16 + 1) < size_on_disk(sizeof(sum) + blob.bytes.size))
        tn_disk_cache_trim(cache);
}

typedef struct cached_file {
    char name[NAME_CAPACITY];
    int64_t used; // in nanoseconds
    uint64_t size;
} cached_file;

typedef struct listing {
    cached_file *files;
    size_t count;
    size_t capacity;
    uint64_t total;
} listing;

// Temporary files count too, so those that a crash left behind go in their turn.
static void list_file(listing *list, int folder, const char *name) {
    struct stat status;
    size_t length = strlen(name);
    if (strspn(name, "0123456789abcdef") != KEY_DIGITS || name[KEY_DIGITS] != '.' ||
        length >= NAME_CAPACITY || fstatat(folder, name, &status, AT_SYMLINK_NOFOLLOW) != 0)
        return;
    if (list->count == list->capacity) {
        size_t capacity = 2 * list->capacity + 256;
        cached_file *files = realloc(list->files, capacity * sizeof(cached_file));
        if (!files) return;
        list->files = files;
        list->capacity = capacity;
    }
    cached_file *file = &list->files[list->count++];
    memcpy(file->name, name, length + 1);
    file->used =
        (int64_t)((uint64_t)status.st_mtim.tv_sec * 1000000000 + (uint64_t)status.st_mtim.tv_nsec);
    file->size = size_on_disk((uint64_t)status.st_size);
    list->total += file->size;
}

static int compare_use(const void *left, const void *right) {
    const cached_file *a = left, *b = right;
    return (a->used > b->used) - (a->used < b->used);
}

void tn_disk_cache_trim(const tn_disk_cache *cache) {
    int descriptor = openat(cache->folder, ".", O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (descriptor < 0) return;
    DIR *folder = fdopendir(descriptor);
    if (!folder) {
        close(descriptor);
        return;
    }
    listing list = {0};
    for (const struct dirent *entry = readdir(folder); entry; entry = readdir(folder))
        list_file(&list, cache->folder, entry->d_name);
    closedir(folder);
    if (list.files && list.total > cache->limit) {
        qsort(list.files, list.count, sizeof(cached_file), compare_use);
        for (size_t i = 0; i < list.count && list.total > cache->limit / 4 * 3; i++) {
            unlinkat(cache->folder, list.files[i].name, 0);
            list.total -= list.files[i].size;
        }
    }
    free(list.files);
}
