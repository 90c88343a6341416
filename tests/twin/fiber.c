// On x86-64 a switch saves six registers; elsewhere it is swapcontext. AddressSanitizer is told of
// each one, or it would take the new stack for stray memory.
#include "fiber.h"

#include <stdlib.h>
#include <sys/mman.h>

#include "sanitizer.h"

enum { STACK_BYTES = 256 << 10, GUARD_BYTES = 64 << 10 };

static twin_fiber *leaving, *entering;

#ifdef __x86_64__
void twin_swap_stacks(void **from, void *to);
__asm__(".text\n"
        ".globl twin_swap_stacks\n"
        ".hidden twin_swap_stacks\n"
        ".type twin_swap_stacks, @function\n"
        "twin_swap_stacks:\n"
        "push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15\n"
        "mov %rsp, (%rdi)\n"
        "mov %rsi, %rsp\n"
        "pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp\n"
        "ret\n");
#endif

static void finish_switch(void *fake_stack) {
#ifdef TWIN_SANITIZE
    __sanitizer_finish_switch_fiber(fake_stack, &leaving->stack, &leaving->stack_bytes);
#else
    (void)fake_stack;
#endif
}

static void begin(void) {
    finish_switch(NULL);
    entering->entry();
    abort();
}

void twin_start_fiber(twin_fiber *fiber, void (*entry)(void)) {
    if (!fiber->stack) {
        char *pages = mmap(NULL, GUARD_BYTES + STACK_BYTES, PROT_READ | PROT_WRITE,
                           MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
        if (pages == MAP_FAILED || mprotect(pages, GUARD_BYTES, PROT_NONE)) abort();
        fiber->stack = pages + GUARD_BYTES;
        fiber->stack_bytes = STACK_BYTES;
    }
    twin_allow(fiber->stack, STACK_BYTES);
    fiber->entry = entry;
#ifdef __x86_64__
    // Stacks whose tops are a power of two apart would all compete for the same few cache sets.
    static unsigned stagger;
    char *top = (char *)fiber->stack + STACK_BYTES - (size_t)(stagger++ % 61) * 64;
    void (**frame)(void) = (void (**)(void))top - 8; // six registers, `begin`, and no caller
    for (int i = 0; i < 8; i++) frame[i] = i == 6 ? begin : NULL;
    fiber->stack_pointer = (void *)frame;
#else
    getcontext(&fiber->context);
    fiber->context.uc_stack = (stack_t){.ss_sp = (void *)fiber->stack, .ss_size = STACK_BYTES};
    makecontext(&fiber->context, begin, 0);
#endif
}

void twin_switch(twin_fiber *from, twin_fiber *to) {
    void *fake_stack = NULL;
    leaving = from;
    entering = to;
#ifdef TWIN_SANITIZE
    __sanitizer_start_switch_fiber(&fake_stack, to->stack, to->stack_bytes);
#endif
#ifdef __x86_64__
    twin_swap_stacks(&from->stack_pointer, to->stack_pointer);
#else
    swapcontext(&from->context, &to->context);
#endif
    finish_switch(fake_stack);
}
