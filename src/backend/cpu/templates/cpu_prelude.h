// What the CPU's printed kernels need besides scalar.h.

typedef struct tn_arguments {
    tn_slot slot[1 << 20]; // as many as the step has
} tn_arguments;

#if defined(__clang__)
#define TN_INDEPENDENT _Pragma("clang loop vectorize(assume_safety)")
#define TN_UNROLLED
#else
#define TN_INDEPENDENT _Pragma("GCC ivdep")
#define TN_UNROLLED _Pragma("GCC unroll 16")
#endif

// GCC would fill and copy arrays of totals with string instructions, which are slow to start.
// Before version 12, this pragma drops the command line's options.
#if __GNUC__ >= 12 && !defined(__clang__)
#pragma GCC optimize("no-tree-loop-distribute-patterns")
#endif
