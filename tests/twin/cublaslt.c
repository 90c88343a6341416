// The twin's cuBLASLt, for when TENON_CUBLASLT names it: plain loops, behind the real library's
// rules about layouts, types, alignment and workspace. It offers two algorithms; the second needs
// workspace. It declines any depth beyond TENON_TWIN_DEEPEST.
#include <stdlib.h>
#include <string.h>

#include "api.h"
#include "backend/cuda/api/cublaslt.h"
#include "base/types.h"

TN_CUBLASLT_FUNCTIONS(TWIN_EXPORT)

enum { INVALID_VALUE = 7, EXECUTION_FAILED = 13, NOT_SUPPORTED = 15, WORKSPACE_BYTES = 1000 };

typedef struct layout {
    tn_type type;
    int64_t rows, columns, leading, spacing;
    int32_t count;
} layout;

typedef struct operation {
    int32_t transposed[2], bias_type;
    uint32_t epilogue;
    const void *bias;
    bool doubles;
} operation;

typedef struct preference {
    uint64_t workspace;
    uint32_t alignment[4];
} preference;

// What an algorithm's 64 bytes hold.
typedef struct algorithm {
    uint32_t alignment[4];
    size_t workspace;
} algorithm;

static int copy_of(void **target, const void *value, size_t size) {
    *target = malloc(size);
    if (!*target) abort();
    memcpy(*target, value, size);
    return 0;
}

static int destroy(void *object) {
    free(object);
    return 0;
}

static int store(void *field, size_t field_size, const void *value, size_t size) {
    if (size != field_size) return twin_refuse(INVALID_VALUE, "an attribute has the wrong size");
    memcpy(field, value, size);
    return 0;
}
#define STORE(field) store(&(field), sizeof(field), value, size)

static tn_type element_type(int type) {
    switch (type) {
    case TN_CUDA_R_16F: return TN_FLOAT16;
    case TN_CUDA_R_16BF: return TN_BFLOAT16;
    case TN_CUDA_R_64F: return TN_FLOAT64;
    default: return TN_FLOAT32;
    }
}

size_t cublasLtGetVersion(void) {
    return 1;
}

const char *cublasLtGetStatusString(int status) {
    return status == NOT_SUPPORTED ? "not supported" : "failed";
}

int cublasLtCreate(void **handle) {
    return twin_context_error() ? EXECUTION_FAILED : copy_of(handle, "", 1);
}

int cublasLtDestroy(void *handle) {
    return destroy(handle);
}

int cublasLtMatrixLayoutCreate(void **made, int type, uint64_t rows, uint64_t columns,
                               int64_t leading) {
    layout value = {element_type(type), (int64_t)rows, (int64_t)columns, leading, .count = 1};
    if (leading < value.rows) return twin_refuse(INVALID_VALUE, "a matrix's columns overlap");
    return copy_of(made, &value, sizeof value);
}

int cublasLtMatrixLayoutSetAttribute(void *object, int name, const void *value, size_t size) {
    layout *l = object;
    return name == TN_CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT ? STORE(l->count) : STORE(l->spacing);
}

int cublasLtMatrixLayoutDestroy(void *object) {
    return destroy(object);
}

int cublasLtMatmulDescCreate(void **made, int compute_type, int scale_type) {
    operation value = {.bias_type = -1, .doubles = compute_type == TN_CUBLAS_COMPUTE_64F};
    if (value.doubles != (scale_type == TN_CUDA_R_64F)) return INVALID_VALUE;
    return copy_of(made, &value, sizeof value);
}

int cublasLtMatmulDescSetAttribute(void *object, int name, const void *value, size_t size) {
    operation *o = object;
    switch (name) {
    case TN_CUBLASLT_MATMUL_DESC_TRANSA: return STORE(o->transposed[0]);
    case TN_CUBLASLT_MATMUL_DESC_TRANSB: return STORE(o->transposed[1]);
    case TN_CUBLASLT_MATMUL_DESC_EPILOGUE: return STORE(o->epilogue);
    case TN_CUBLASLT_MATMUL_DESC_BIAS_POINTER: return STORE(o->bias);
    case TN_CUBLASLT_MATMUL_DESC_BIAS_DATA_TYPE: return STORE(o->bias_type);
    default: return INVALID_VALUE;
    }
}

int cublasLtMatmulDescDestroy(void *object) {
    return destroy(object);
}

int cublasLtMatmulPreferenceCreate(void **made) {
    return copy_of(made, &(preference){.alignment = {256, 256, 256, 256}}, sizeof(preference));
}

int cublasLtMatmulPreferenceSetAttribute(void *object, int name, const void *value, size_t size) {
    preference *p = object;
    if (name == TN_CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES) return STORE(p->workspace);
    if (name == TN_CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK) return 0;
    return STORE(p->alignment[name - TN_CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES]);
}

int cublasLtMatmulPreferenceDestroy(void *object) {
    return destroy(object);
}

static int64_t extent(const layout *l, bool columns) {
    return columns ? l->columns : l->rows;
}

int cublasLtMatmulAlgoGetHeuristic(void *handle, void *descriptor, void *a_layout, void *b_layout,
                                   void *c_layout, void *d_layout, void *preferred, int wanted,
                                   tn_cublaslt_choice *choices, int *count) {
    const operation *o = descriptor;
    const layout *a = a_layout, *b = b_layout, *c = c_layout, *d = d_layout;
    const preference *p = preferred;
    if (!handle || extent(a, o->transposed[0]) != d->rows ||
        extent(b, !o->transposed[1]) != d->columns ||
        extent(a, !o->transposed[0]) != extent(b, o->transposed[1]) || a->count != d->count ||
        b->count != d->count)
        return twin_refuse(INVALID_VALUE, "a matmul's layouts do not fit together");
    const char *deepest = getenv("TENON_TWIN_DEEPEST");
    if (deepest && extent(b, o->transposed[1]) > strtol(deepest, NULL, 10)) return NOT_SUPPORTED;
    bool widens = tn_type_bits(a->type) == 16 && d->type == TN_FLOAT32;
    if (a->type != b->type || c->type != d->type || (a->type != d->type && !widens) ||
        (o->bias_type >= 0 && element_type(o->bias_type) != d->type))
        return NOT_SUPPORTED;
    for (*count = 0; *count < wanted && *count < 1 + (p->workspace >= WORKSPACE_BYTES); ++*count) {
        algorithm made = {.workspace = *count ? WORKSPACE_BYTES : 0};
        memcpy(made.alignment, p->alignment, sizeof made.alignment);
        choices[*count] = (tn_cublaslt_choice){.workspace = made.workspace};
        memcpy(choices[*count].algorithm, &made, sizeof made);
    }
    return 0;
}

typedef struct product {
    operation operation;
    layout layouts[4];
    const void *matrices[4];
    double alpha, beta;
    void *workspace;
    size_t workspace_bytes;
} product;

static int64_t place(const layout *l, int64_t matrix, int64_t row, int64_t column) {
    return matrix * l->spacing + row + column * l->leading;
}

static double element(const product *p, int operand, int64_t matrix, int64_t row, int64_t column) {
    const layout *l = &p->layouts[operand];
    bool turned = operand < 2 && p->operation.transposed[operand];
    int64_t at = place(l, matrix, turned ? column : row, turned ? row : column);
    return tn_read_element(l->type, p->matrices[operand], at).real;
}

static void multiply(const void *argument) {
    const product *p = argument;
    const operation *o = &p->operation;
    const layout *d = &p->layouts[3];
    if (p->workspace_bytes) memset(p->workspace, 0xff, p->workspace_bytes);
    for (int64_t i = 0; i < d->count * d->columns * d->rows; i++) {
        int64_t row = i % d->rows, column = i / d->rows % d->columns,
                matrix = i / d->rows / d->columns;
        double sum = 0;
        for (int64_t k = 0; k < extent(&p->layouts[1], o->transposed[1]); k++)
            sum += element(p, 0, matrix, row, k) * element(p, 1, matrix, k, column);
        sum *= p->alpha;
        if (p->beta != 0) sum += p->beta * element(p, 2, matrix, row, column);
        if (o->epilogue & TN_CUBLASLT_EPILOGUE_BIAS)
            sum += tn_read_element(d->type, o->bias, row).real;
        if (o->epilogue & TN_CUBLASLT_EPILOGUE_RELU && sum < 0) sum = 0;
        tn_write_element(d->type, (void *)p->matrices[3], place(d, matrix, row, column),
                         (tn_scalar){.real = sum});
    }
}

int cublasLtMatmul(void *handle, void *descriptor, const void *alpha, const void *a, void *a_layout,
                   const void *b, void *b_layout, const void *beta, const void *c, void *c_layout,
                   void *d, void *d_layout, const void *chosen, void *workspace,
                   size_t workspace_bytes, void *stream) {
    product p = {
        *(operation *)descriptor,
        {*(layout *)a_layout, *(layout *)b_layout, *(layout *)c_layout, *(layout *)d_layout},
        {a, b, c, d},
        .workspace = workspace,
        .workspace_bytes = workspace_bytes};
    tn_type scale = p.operation.doubles ? TN_FLOAT64 : TN_FLOAT32;
    p.alpha = tn_read_element(scale, alpha, 0).real;
    p.beta = tn_read_element(scale, beta, 0).real;
    algorithm needs;
    memcpy(&needs, chosen, sizeof needs);
    for (int i = 0; i < 4; i++)
        if ((uintptr_t)p.matrices[i] % needs.alignment[i])
            return twin_refuse(NOT_SUPPORTED, "a matrix is less aligned than was promised");
    if (!handle || workspace_bytes < needs.workspace || (uintptr_t)workspace % 256 ||
        !twin_within_bounds(workspace, workspace_bytes))
        return twin_refuse(INVALID_VALUE, "a matmul's workspace is too small or misaligned");
    return twin_queue_function(stream, multiply, &p, sizeof p) ? EXECUTION_FAILED : 0;
}
