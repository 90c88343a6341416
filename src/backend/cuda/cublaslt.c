// Matmuls through cuBLASLt. It is column-major, so it computes the transposed product: its A is b,
// its B is a, and the rows of its D, along which a bias runs, are the output's columns.
#include <pthread.h>

#include "backend/cuda/library.h"

enum { RANKS = 4, MOST_ALIGNMENT = 16 };

typedef struct cublaslt {
    tn_cublaslt_api api;
    bool tf32;
    pthread_mutex_t lock; // for making the handle, which threads then share
    void *handle;
} cublaslt;

typedef struct plan {
    cublaslt *library;
    void *operation, *preference;
    void *layouts[3];      // A, B, and C and D together
    uint32_t alignment[3]; // of each of their columns, in bytes
    tn_cublaslt_choice choice;
    bool doubles;
} plan;

static void check(const cublaslt *library, tn_status status, const char *call, int result) {
    if (result)
        tn_raise(status, "%s failed: %s", call, library->api.cublasLtGetStatusString(result));
}

// While planning, a failure only declines the problem.
#define ASK(library, call, ...)                                                                    \
    check(library, TN_UNSUPPORTED, #call, (library)->api.call(__VA_ARGS__))
#define SET(library, kind, object, name, type, value)                                              \
    ASK(library, cublasLt##kind##SetAttribute, object, name, &(type){value}, sizeof(type))

static void close_library(void *argument) {
    cublaslt *library = argument;
    if (library->handle) library->api.cublasLtDestroy(library->handle);
    pthread_mutex_destroy(&library->lock);
}

static void *open_library(tn_arena *arena, const tn_cuda_device *device, int64_t *version) {
    cublaslt *library = TN_NEW(arena, cublaslt, 1);
    tn_load_cublaslt(&library->api, device->cuda_major);
    *version = (int64_t)library->api.cublasLtGetVersion();
    library->tf32 = device->gpu.tf32;
    pthread_mutex_init(&library->lock, NULL);
    tn_defer(arena, close_library, library);
    return library;
}

static void make_handle(cublaslt *library) {
    pthread_mutex_lock(&library->lock);
    void *handle = library->handle;
    int result = handle ? 0 : library->api.cublasLtCreate(&handle);
    if (result == 0 && !library->handle) library->handle = handle;
    pthread_mutex_unlock(&library->lock);
    check(library, TN_DEVICE_ERROR, "cublasLtCreate", result);
}

static void destroy_plan(void *argument) {
    const plan *p = argument;
    const tn_cublaslt_api *api = &p->library->api;
    if (p->operation) api->cublasLtMatmulDescDestroy(p->operation);
    if (p->preference) api->cublasLtMatmulPreferenceDestroy(p->preference);
    for (int i = 0; i < 3; i++)
        if (p->layouts[i]) api->cublasLtMatrixLayoutDestroy(p->layouts[i]);
}

static int data_type(int64_t type) {
    switch (type) {
    case TN_FLOAT16: return TN_CUDA_R_16F;
    case TN_BFLOAT16: return TN_CUDA_R_16BF;
    case TN_FLOAT64: return TN_CUDA_R_64F;
    default: return TN_CUDA_R_32F;
    }
}

// A batch of matrices as cuBLASLt is to see them.
typedef struct matrices {
    int64_t type;
    int64_t extents[2], strides[2]; // rows first
    int64_t count, spacing;
    int64_t alignment;
} matrices;

static bool runs_along(const matrices *m, int inner) {
    return (m->extents[inner] == 1 || m->strides[inner] == 1) &&
           (m->extents[1 - inner] == 1 || m->strides[1 - inner] >= m->extents[inner]);
}

// Returns the operation that turns what is stored into the matrices.
static int make_layout(plan *p, int index, matrices m) {
    int inner = !runs_along(&m, 0), outer = 1 - inner;
    if (!runs_along(&m, inner) || m.spacing < 0)
        tn_raise(TN_UNSUPPORTED, "cuBLASLt cannot take an operand's strides");
    int64_t leading = m.extents[outer] == 1 ? m.extents[inner] : m.strides[outer];
    ASK(p->library, cublasLtMatrixLayoutCreate, &p->layouts[index], data_type(m.type),
        (uint64_t)m.extents[inner], (uint64_t)m.extents[outer], leading);
    if (m.count > 1) {
        SET(p->library, MatrixLayout, p->layouts[index], TN_CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT,
            int32_t, (int32_t)m.count);
        SET(p->library, MatrixLayout, p->layouts[index],
            TN_CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, int64_t, m.spacing);
    }
    int64_t steps = leading | (m.count > 1 ? m.spacing : 0);
    int64_t bits = m.alignment | steps * (tn_type_bits((tn_type)m.type) / 8);
    p->alignment[index] = (uint32_t)(bits & -bits);
    return inner ? TN_CUBLAS_OP_T : TN_CUBLAS_OP_N;
}

static void make_layouts(plan *p, const tn_problem *problem) {
    int64_t batch = problem->matmul.batch, rows = problem->matmul.rows;
    int64_t columns = problem->matmul.columns, depth = problem->matmul.depth;
    if (depth == 0 || (batch | rows | columns | depth) > INT32_MAX)
        tn_raise(TN_UNSUPPORTED, "cuBLASLt cannot take these sizes");
    const int64_t *a = problem->matmul.strides[0], *b = problem->matmul.strides[1];
    const int64_t *alignment = problem->matmul.alignment, type = problem->input_type;
    int first = make_layout(
        p, 0, (matrices){type, {columns, depth}, {b[2], b[1]}, batch, b[0], alignment[1]});
    int second =
        make_layout(p, 1, (matrices){type, {depth, rows}, {a[2], a[1]}, batch, a[0], alignment[0]});
    make_layout(p, 2,
                (matrices){problem->output_type,
                           {columns, rows},
                           {1, columns},
                           batch,
                           rows * columns,
                           MOST_ALIGNMENT});
    SET(p->library, MatmulDesc, p->operation, TN_CUBLASLT_MATMUL_DESC_TRANSA, int32_t, first);
    SET(p->library, MatmulDesc, p->operation, TN_CUBLASLT_MATMUL_DESC_TRANSB, int32_t, second);
}

static void make_operation(plan *p, const tn_problem *problem) {
    cublaslt *library = p->library;
    bool tf32 = library->tf32 && problem->input_type == TN_FLOAT32;
    int compute = tf32 ? TN_CUBLAS_COMPUTE_32F_FAST_TF32 : TN_CUBLAS_COMPUTE_32F;
    ASK(library, cublasLtMatmulDescCreate, &p->operation,
        p->doubles ? TN_CUBLAS_COMPUTE_64F : compute, p->doubles ? TN_CUDA_R_64F : TN_CUDA_R_32F);

    static const uint32_t epilogues[2][2] = {
        {TN_CUBLASLT_EPILOGUE_DEFAULT, TN_CUBLASLT_EPILOGUE_RELU},
        {TN_CUBLASLT_EPILOGUE_BIAS, TN_CUBLASLT_EPILOGUE_RELU_BIAS}};
    bool bias = problem->bias_type != TN_UNDEFINED;
    SET(library, MatmulDesc, p->operation, TN_CUBLASLT_MATMUL_DESC_EPILOGUE, uint32_t,
        epilogues[bias][problem->relu]);
    if (!bias) return;
    // The heuristic reads only the alignment of this address.
    SET(library, MatmulDesc, p->operation, TN_CUBLASLT_MATMUL_DESC_BIAS_POINTER, uintptr_t,
        MOST_ALIGNMENT);
    if (problem->bias_type != problem->output_type)
        SET(library, MatmulDesc, p->operation, TN_CUBLASLT_MATMUL_DESC_BIAS_DATA_TYPE, int32_t,
            data_type(problem->bias_type));
}

static void make_preference(plan *p, const tn_problem *problem) {
    static const int names[] = {TN_CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES,
                                TN_CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES,
                                TN_CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES,
                                TN_CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES};
    ASK(p->library, cublasLtMatmulPreferenceCreate, &p->preference);
    for (int i = 0; i < TN_COUNT(names); i++)
        SET(p->library, MatmulPreference, p->preference, names[i], uint32_t,
            p->alignment[i < 2 ? i : 2]);
    SET(p->library, MatmulPreference, p->preference, TN_CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES,
        uint64_t, (uint64_t)problem->workspace_limit);
    // The other schemes round a split sum's parts to the output's type.
    SET(p->library, MatmulPreference, p->preference, TN_CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
        uint32_t, TN_CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE);
}

static void *make_plan(void *state, tn_arena *arena, const tn_problem *problem,
                       int64_t *workspace) {
    cublaslt *library = state;
    make_handle(library);
    plan *p = TN_NEW(arena, plan, 1);
    p->library = library;
    p->doubles = problem->input_type == TN_FLOAT64;
    tn_defer(arena, destroy_plan, p);
    make_operation(p, problem);
    make_layouts(p, problem);
    make_preference(p, problem);

    tn_cublaslt_choice choices[RANKS] = {0};
    bool any = problem->rank == TN_ANY_RANK;
    int count = 0, rank = any ? 0 : (int)problem->rank;
    ASK(library, cublasLtMatmulAlgoGetHeuristic, library->handle, p->operation, p->layouts[0],
        p->layouts[1], p->layouts[2], p->layouts[2], p->preference, any ? 1 : RANKS, choices,
        &count);
    if (rank >= count || choices[rank].status != 0)
        tn_raise(TN_UNSUPPORTED, "cuBLASLt has only %d algorithms for this", count);
    p->choice = choices[rank];
    *workspace = (int64_t)p->choice.workspace;
    return p;
}

static void run_plan(void *state, void *argument, const tn_operands *operands,
                     tn_cuda_queue *queue) {
    static const float floats[] = {0, 1};
    static const double doubles[] = {0, 1};
    const cublaslt *library = state;
    const plan *p = argument;
    if (operands->bias)
        check(library, TN_DEVICE_ERROR, "cublasLtMatmulDescSetAttribute",
              library->api.cublasLtMatmulDescSetAttribute(p->operation,
                                                          TN_CUBLASLT_MATMUL_DESC_BIAS_POINTER,
                                                          &operands->bias, sizeof(void *)));
    bool adds = operands->residual != NULL;
    const void *alpha = p->doubles ? (const void *)&doubles[1] : &floats[1];
    const void *beta = p->doubles ? (const void *)&doubles[adds] : &floats[adds];
    check(library, TN_DEVICE_ERROR, "cublasLtMatmul",
          library->api.cublasLtMatmul(library->handle, p->operation, alpha, operands->inputs[1],
                                      p->layouts[0], operands->inputs[0], p->layouts[1], beta,
                                      adds ? operands->residual : operands->output, p->layouts[2],
                                      operands->output, p->layouts[2], p->choice.algorithm,
                                      p->choice.workspace ? operands->workspace : NULL,
                                      p->choice.workspace, queue->base.stream));
}

const tn_library_kind tn_cublaslt_kind = {
    .name = "cuBLASLt",
    .ranks = RANKS,
    .widens = true,
    .workspace_limit = 32 << 20,
    .usual_workspace = 4 << 20,
    .open = open_library,
    .plan = make_plan,
    .run = run_plan,
};
