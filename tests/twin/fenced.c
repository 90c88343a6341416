#include "fenced.h"

#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "sanitizer.h"

// Of the bytes that alignment leaves around the memory. As a float it is NaN too.
static const unsigned char padding[2] = {0xfe, 0x7f};

static size_t round_up(size_t x, size_t multiple) {
    return (x + multiple - 1) / multiple * multiple;
}

twin_fenced twin_allocate(size_t bytes, size_t alignment) {
    size_t page = (size_t)sysconf(_SC_PAGESIZE), inner = round_up(bytes, page);
    twin_fenced memory = {.bytes = bytes, .page_bytes = inner + 2 * page};
    memory.pages = mmap(NULL, memory.page_bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (memory.pages == MAP_FAILED) return (twin_fenced){0};
    unsigned char *first = memory.pages + page, *end = first + inner;
    if (mprotect(first, inner, PROT_READ | PROT_WRITE)) {
        munmap(memory.pages, memory.page_bytes);
        return (twin_fenced){0};
    }
    memory.start = end - round_up(bytes, alignment);
    for (unsigned char *at = first; at < memory.start; at++) *at = padding[(at - first) % 2];
    memset(memory.start, TWIN_POISON, bytes);
    for (unsigned char *at = memory.start + bytes; at < end; at++) *at = padding[(at - first) % 2];
    twin_forbid(first, (size_t)(memory.start - first));
    twin_forbid(memory.start + bytes, (size_t)(end - memory.start) - bytes);
    return memory;
}

bool twin_release(twin_fenced memory) {
    size_t page = (size_t)sysconf(_SC_PAGESIZE);
    unsigned char *first = memory.pages + page, *end = memory.pages + memory.page_bytes - page;
    twin_allow(first, (size_t)(end - first));
    bool whole = true;
    for (unsigned char *at = first; at < memory.start; at++)
        whole &= *at == padding[(at - first) % 2];
    for (unsigned char *at = memory.start + memory.bytes; at < end; at++)
        whole &= *at == padding[(at - first) % 2];
    munmap(memory.pages, memory.page_bytes);
    return whole;
}
