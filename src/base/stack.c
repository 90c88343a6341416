// A borrowed stack is a mapping with a guard at its low end. A few are kept between calls, so that
// borrowing one usually costs no system call.
#include "base/stack.h"

#include <pthread.h>
#include <stdatomic.h>
#include <sys/mman.h>

#include "base/limits.h"

// ASan has to be told of a change of stack. These are null unless it is in the process.
// NOLINTBEGIN(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp)
__attribute__((weak)) void __sanitizer_start_switch_fiber(void **fake_stack, const void *bottom,
                                                          size_t size);
__attribute__((weak)) void
__sanitizer_finish_switch_fiber(void *fake_stack, const void **old_bottom, size_t *old_size);
// NOLINTEND(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp)

#define GUARD_BYTES ((size_t)256 << 10)
#define MAPPED_BYTES (2 * TN_STACK_BYTES)

static _Atomic(char *) spares[16];

// Calls `body` with the stack pointer at `top`. Debuggers follow the frame pointer back.
__attribute__((visibility("hidden"))) void tn_call_at(void *argument, void (*body)(void *),
                                                      void *top);
#define DEFINE_CALL_AT(instructions)                                                               \
    __asm__(".pushsection .text\n .balign 16\n .globl tn_call_at\n .hidden tn_call_at\n"           \
            ".type tn_call_at, %function\n tn_call_at:\n .cfi_startproc\n" instructions            \
            "ret\n .cfi_endproc\n .size tn_call_at, . - tn_call_at\n .popsection")
#if defined(__x86_64__)
DEFINE_CALL_AT("push %rbp\n .cfi_def_cfa_offset 16\n .cfi_offset %rbp, -16\n"
               "mov %rsp, %rbp\n .cfi_def_cfa_register %rbp\n"
               "mov %rdx, %rsp\n call *%rsi\n"
               "leave\n .cfi_def_cfa %rsp, 8\n");
#elif defined(__aarch64__)
DEFINE_CALL_AT("stp x29, x30, [sp, -16]!\n mov x29, sp\n"
               ".cfi_def_cfa x29, 16\n .cfi_offset x29, -16\n .cfi_offset x30, -8\n"
               "mov sp, x2\n blr x1\n"
               "mov sp, x29\n ldp x29, x30, [sp], 16\n .cfi_def_cfa sp, 0\n");
#else
// Other processors stay on the thread's own stack.
void tn_call_at(void *argument, void (*body)(void *), void *top) {
    (void)top;
    body(argument);
}
#endif

// Nothing is known of a stack that is not the thread's own, such as a coroutine's.
static bool has_room(void) {
    static _Thread_local struct { uintptr_t low, high; } own;
    pthread_attr_t attributes;
    if (!own.high && pthread_getattr_np(pthread_self(), &attributes) == 0) {
        void *low = NULL;
        size_t size = 0;
        pthread_attr_getstack(&attributes, &low, &size);
        pthread_attr_destroy(&attributes);
        own.low = (uintptr_t)low;
        own.high = own.low + size;
    }
    if (!own.high) own.high = 1;
    uintptr_t here = (uintptr_t)__builtin_frame_address(0);
    return here >= own.low + TN_STACK_BYTES && here < own.high;
}

static char *take_stack(void) {
    for (int i = 0; i < TN_COUNT(spares); i++) {
        char *spare = spares[i] ? atomic_exchange(&spares[i], NULL) : NULL;
        if (spare) return spare;
    }
    char *stack = mmap(NULL, MAPPED_BYTES, PROT_READ | PROT_WRITE,
                       MAP_PRIVATE | MAP_ANONYMOUS | MAP_STACK | MAP_NORESERVE, -1, 0);
    if (stack == MAP_FAILED) return NULL;
    mprotect(stack, GUARD_BYTES, PROT_NONE);
    return stack;
}

static void return_stack(char *stack) {
    for (int i = 0; i < TN_COUNT(spares); i++) {
        char *none = NULL;
        if (atomic_compare_exchange_strong(&spares[i], &none, stack)) return;
    }
    munmap(stack, MAPPED_BYTES);
}

typedef struct call {
    void (*body)(void *);
    void *argument;
    const void *outer_bottom;
    size_t outer_size;
} call;

static void call_under_asan(void *argument) {
    call *c = argument;
    __sanitizer_finish_switch_fiber(NULL, &c->outer_bottom, &c->outer_size);
    c->body(c->argument);
    __sanitizer_start_switch_fiber(NULL, c->outer_bottom, c->outer_size);
}

bool tn_call_with_stack(void (*body)(void *), void *argument) {
    if (has_room()) {
        body(argument);
        return true;
    }
    char *stack = take_stack();
    if (!stack) return false;
    if (__sanitizer_start_switch_fiber) {
        call c = {.body = body, .argument = argument};
        void *fake_stack = NULL;
        __sanitizer_start_switch_fiber(&fake_stack, stack, MAPPED_BYTES);
        tn_call_at(&c, call_under_asan, stack + MAPPED_BYTES);
        __sanitizer_finish_switch_fiber(fake_stack, NULL, NULL);
    } else {
        tn_call_at(argument, body, stack + MAPPED_BYTES);
    }
    return_stack(stack);
    return true;
}
