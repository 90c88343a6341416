#include "debug/spool.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/text.h"

enum { MOST_IN_MEMORY = 32 << 20 };

static const char *folder(void) {
    const char *named = getenv("TMPDIR");
    return named && *named ? named : "/tmp";
}

static _Noreturn void fail(void) {
    tn_raise(TN_IO_ERROR, "cannot keep tensors in %s: %s\n  set TMPDIR to a folder with more room",
             folder(), strerror(errno));
}

static void close_file(void *argument) {
    const tn_spool *spool = argument;
    if (spool->file >= 0) close(spool->file);
}

tn_spool *tn_new_spool(tn_arena *arena) {
    tn_spool *spool = TN_COPY(arena, tn_spool, (&(tn_spool){.arena = arena, .file = -1}), 1);
    tn_defer(arena, close_file, spool);
    return spool;
}

tn_spooled tn_spool_tensor(tn_spool *spool, const tn_tensor *tensor) {
    size_t bytes = tn_bytes_of(tensor);
    if (tensor->type == TN_STRING || spool->in_memory + bytes <= MOST_IN_MEMORY || !bytes) {
        spool->in_memory += bytes;
        return (tn_spooled){tn_copy_tensor(spool->arena, tensor, tensor->type), 0};
    }
    if (spool->file < 0) {
        char *path = tn_format(spool->arena, "%s/tenon-XXXXXX", folder());
        spool->file = mkostemp(path, O_CLOEXEC);
        if (spool->file < 0) fail();
        unlink(path);
    }
    tn_spooled spooled = {{tensor->type, tensor->rank,
                           TN_COPY(spool->arena, int64_t, tensor->shape, tensor->rank), NULL,
                           TN_HOST_MEMORY},
                          spool->file_size};
    for (size_t done = 0; done < bytes;) {
        ssize_t size = write(spool->file, (const char *)tensor->data + done, bytes - done);
        if (size < 0 && errno != EINTR) fail();
        if (size > 0) done += (size_t)size;
    }
    spool->file_size += (int64_t)bytes;
    return spooled;
}

tn_tensor tn_unspool(const tn_spool *spool, const tn_spooled *spooled, tn_arena *arena) {
    tn_tensor tensor = spooled->tensor;
    if (tensor.data) return tensor;
    tensor = tn_new_tensor(arena, tensor.type, tensor.rank, tensor.shape);
    for (size_t done = 0, bytes = tn_bytes_of(&tensor); done < bytes;) {
        ssize_t size = pread(spool->file, (char *)tensor.data + done, bytes - done,
                             spooled->offset + (int64_t)done);
        if (size == 0 || (size < 0 && errno != EINTR)) fail();
        if (size > 0) done += (size_t)size;
    }
    return tensor;
}
