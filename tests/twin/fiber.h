// Stacks that take turns on one host thread.
#pragma once

#include <stddef.h>

#ifndef __x86_64__
#include <ucontext.h>
#endif

// A zeroed one stands for the host thread's own stack.
typedef struct twin_fiber {
#ifdef __x86_64__
    void *stack_pointer;
#else
    ucontext_t context;
#endif
    void (*entry)(void);
    const void *stack;
    size_t stack_bytes;
} twin_fiber;

// Makes the next switch to the fiber call `entry`, which must not return. Whatever the fiber was
// doing is abandoned, and its stack is reused.
void twin_start_fiber(twin_fiber *fiber, void (*entry)(void));

void twin_switch(twin_fiber *from, twin_fiber *to);
