// Candidates for a matmul of a few rows with weights, from matmul_streaming.cuh.
#include "backend/cuda/draft.h"
#include "backend/cuda/matmul.h"
#include "backend/cuda/sizes.h"

enum { CHUNK = 8, MOST_ROWS = 16, MOST_FLOAT_ROWS = 8 };

typedef struct shape {
    int columns, warps;
    int chunks; // of weights, that a lane may hold
} shape;

// Likeliest first, for deep weights and for shallow ones.
static const shape deep[] = {{32, 16, 16}, {16, 16, 16}, {8, 8, 16}, {8, 16, 8}, {16, 8, 16}};
static const shape shallow[] = {{16, 8, 16}, {8, 4, 16}, {8, 8, 16}};

static void print_parameters(tn_printer *p, const tn_product *product, shape s) {
    const tn_step *step = product->step;
    int64_t chunks = tn_hint(product->k) / CHUNK, bands = s.columns / 8;
    int64_t slices = tn_divide_up(tn_divide_up(chunks, 4), s.warps);
    int64_t ahead = tn_divide_up(slices, tn_divide_up(slices, s.chunks / bands));
    int64_t registers = 4 * ahead * bands + 8 * bands + 32;
    const struct {
        const char *name;
        int64_t value;
    } numbers[] = {{"CHUNKS", chunks},
                   {"AHEAD", ahead},
                   {"WARPS", s.warps},
                   {"RESIDENT_BLOCKS", 65536 / 32 / s.warps / registers},
                   {"BIAS_FIXED", !step->bias || step->bias->fixed}};
    for (int i = 0; i < TN_COUNT(numbers); i++)
        tn_print(&p->text, "#define TN_%s %lld\n", numbers[i].name, (long long)numbers[i].value);
    for (int i = 0; i < 2; i++) {
        tn_dim stride = i ? product->b_stride : product->a_stride;
        const char *text = tn_symbolic_text(p, tn_quotient(stride, tn_size(p->ir, CHUNK)));
        tn_print(&p->text, "#define TN_%c_STRIDE ((tn_index)%s)\n", "AB"[i], text);
        tn_print(&p->text, "#define TN_%c args->slot[%d].pointer\n", "AB"[i],
                 tn_value_slot(p, step->views[i].value));
    }
}

static tn_candidate streaming_candidate(const tn_product *product, int rows, shape s) {
    tn_arena *arena = product->ir->arena;
    tn_tiling tile = {.m = rows, .n = s.columns, .share_a = 1, .share_b = 1};
    tn_kernel kernel = tn_begin_product(product, &tile, product->gated ? 2 : 1);
    kernel.name = "matmul_streaming";
    kernel.threads = 32 * s.warps;
    kernel.shared_bytes = s.warps * rows * s.columns * (int)sizeof(float);
    kernel.grid[0] = tn_multiply(tn_pieces(product->m, rows), tn_pieces(product->n, s.columns));
    print_parameters(kernel.printer, product, s);
    tn_candidate candidate = {
        tn_format(arena, "streaming %dx%d split %d", rows, s.columns, s.warps),
        .most_rows = (int64_t)2 * rows};
    if (product->of_codes) tn_name_operands(product, &kernel, &candidate);
    tn_finish_draft(&kernel, "matmul_streaming.cuh", &candidate);
    return candidate;
}

// The template counts offsets in chunks, and fetches only a residual of 16 bits.
static bool read_streamed(const tn_gpu *gpu, const tn_step *step, tn_product *product) {
    int64_t depth;
    if (step->primitive != TN_MATMUL_NODE || !step->views[1].value->fixed || step->parts.count ||
        !tn_read_product(gpu, step, product) || product->group || product->a_m_major ||
        product->b_n_major || !tn_is(product->batch, 1) || !tn_known(product->k, &depth) ||
        !depth || depth > INT32_MAX)
        return false;
    product->strict = false; // its floats keep off tensor cores
    for (int i = 0; i < 2; i++)
        product->offsets[i] = tn_quotient(product->offsets[i], tn_size(product->ir, CHUNK));
    if (tn_type_bits(step->outputs.items[0]->storage) != 16) product->residual = NULL;
    return true;
}

static void offer_rows(const tn_product *product, int rows, int most, tn_candidates *offered) {
    bool is_deep = tn_hint(product->k) > 1024;
    for (int i = 0; i < most && i < (is_deep ? TN_COUNT(deep) : TN_COUNT(shallow)); i++)
        TN_PUSH(product->ir->arena, *offered,
                streaming_candidate(product, rows, (is_deep ? deep : shallow)[i]));
}

void tn_cuda_streaming_candidates(const tn_gpu *gpu, const tn_step *step,
                                  tn_candidates *candidates) {
    tn_product product;
    if (!read_streamed(gpu, step, &product)) return;
    int least = product.of_floats ? 1 : 8, most = product.of_floats ? MOST_FLOAT_ROWS : MOST_ROWS;
    if (product.m->high > most) {
        // These come after any others, so that it takes a timing at a few rows to choose them.
        if (product.m->low > most || tn_is_timed_at_a_guess(step)) return;
        offer_rows(&product, most, 2, candidates);
        offer_rows(&product, least, 2, candidates);
        return;
    }
    int rows = least;
    while (rows < product.m->high) rows *= 2;
    tn_candidates all = {0};
    offer_rows(&product, rows, TN_COUNT(deep), &all);
    for (int i = 0; i < candidates->count; i++)
        TN_PUSH(product.ir->arena, all, candidates->items[i]);
    *candidates = all;
}
