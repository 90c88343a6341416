// What a compiled kernel and the twin's library know of each other. Both C and C++ read this file.
#pragma once

typedef struct twin_dim3 {
    unsigned x, y, z;
} twin_dim3;

// One CUDA thread.
typedef struct twin_thread {
    twin_dim3 thread_index, block_index;
    unsigned number;       // within its block
    unsigned cluster_rank; // its block's
    unsigned char *shared;
} twin_thread;

// The threads that meet in an operation.
typedef enum twin_scope {
    TWIN_WARP,
    TWIN_WARPGROUP,
    TWIN_BLOCK,
    TWIN_CLUSTER,
    TWIN_SCOPES
} twin_scope;

// What happens once all have met. Each thread brings a record; one that has ended brings NULL.
typedef void twin_operation(void *const *records);

typedef struct twin_shuffle {
    unsigned long long value, result;
    int source;
} twin_shuffle;

typedef struct twin_matrix_load {
    const void *row;
    unsigned *result;
} twin_matrix_load;

typedef struct twin_mma {
    float *d;
    const unsigned *a;
    unsigned b[2];
} twin_mma;

// For the four sums that a thread has in a tile of a product: two columns of two rows.
typedef float twin_floats __attribute__((vector_size(16)));
typedef unsigned twin_words __attribute__((vector_size(16)));

// Each word's low half, as a float16 or a bfloat16.
static inline twin_floats twin_widen(twin_words bits, int bfloat) {
    if (bfloat) return (twin_floats)(bits << 16);
    twin_floats moved = (twin_floats)((bits & 0x8000) << 16 | (bits & 0x7fff) << 13);
    twin_words is_special = (twin_words)((bits & 0x7c00) == 0x7c00);
    return (twin_floats)((twin_words)(moved * 0x1p112f) | (is_special & 0x7f800000));
}

// What the twin's cuTensorMapEncode functions write. Innermost dimension first; strides in bytes.
typedef struct twin_tensor_map {
    unsigned char *address;
    unsigned long long strides[5];
    unsigned sizes[5];
    unsigned short box[5]; // for im2col: the channels and the pixels
    short lower_corner[3], upper_corner[3];
    unsigned char steps[5];
    unsigned char rank, swizzle_bytes, im2col, rounds;
} twin_tensor_map;

// The launch in progress, and what its threads may ask for.
typedef struct twin_machine {
    twin_thread *thread; // the one that is running
    twin_dim3 block_size, grid_size;
    unsigned shared_bytes;
    unsigned cluster_blocks;
    unsigned char *const *cluster_shared; // each block's shared memory, by rank
    int waited;                           // some thread has waited for the previous kernel
    int prefetched;

    // `operation` and `record` are NULL for a plain barrier.
    void (*meet)(twin_scope scope, twin_operation *operation, void *record);
    // Lets other threads run until ready(state) holds.
    void (*wait_until)(int (*ready)(const void *state), const void *state);
    // Ends the launch with an error, and does not return.
    void (*fault)(const char *format, ...);
    void (*copy_async)(void *shared, const void *global, int valid);
    void (*commit_copies)(void);
    void (*wait_for_copies)(int pending);
    unsigned short (*to_float16)(float x), (*to_bfloat16)(float x);
    twin_operation *shuffle, *ballot; // of twin_shuffle
    twin_operation *load_matrices, *load_matrices_transposed;
    twin_operation *mma_float16, *mma_bfloat16, *mma_tf32;
} twin_machine;

// A compiled program exports one, as `twin_kernel_entry`.
typedef struct twin_kernel {
    const char *name;
    unsigned argument_bytes;
    unsigned most_threads;
    twin_machine **machine; // set before it runs
    void (*run)(const void *arguments);
} twin_kernel;
