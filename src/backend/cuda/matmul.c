// Decides whether the matmul templates can run a step, and which of their tilings are worth timing.
#include "backend/cuda/matmul.h"

#include <stddef.h>
#include <stdlib.h>
#include <string.h>

#include "backend/cuda/codes.h"
#include "backend/cuda/sizes.h"
#include "ir/tensor.h"

enum {
    CHUNK = 8, // elements in the 16 bytes that every copy moves
    USUAL_CANDIDATES = 6,
    FEW_FILTERS = 16, // with so few, fetching a pixel for each tap takes longer than its products
    MOST_STEPS = 1 << 20,
    FEW_PACKED_ROWS = 16, // up to which wgmma gains nothing on packed weights
};

static bool is_half(tn_type type) {
    return type == TN_FLOAT16 || type == TN_BFLOAT16;
}

static bool in_chunks(tn_dim x) {
    return tn_is_multiple(x, CHUNK);
}

// A count of an operand's elements in the templates' own. Codes come in whole chunks.
static tn_dim in_elements(const tn_product *product, tn_dim count) {
    if (product->of_floats) return tn_times(count, 2);
    return product->of_codes ? tn_quotient(count, tn_size(product->ir, 2)) : count;
}

static bool read_matmul(tn_product *product) {
    const tn_view *a = &product->step->views[0], *b = &product->step->views[1];
    product->a_m_major = !tn_is(a->strides[1], 1);
    product->b_n_major = !tn_is(b->strides[0], 1);
    // A lone row's stride means nothing, and may be anything.
    product->a_stride = product->a_m_major     ? a->strides[1]
                        : tn_is(product->m, 1) ? product->k
                                               : in_elements(product, a->strides[0]);
    product->b_stride = product->b_n_major     ? b->strides[0]
                        : tn_is(product->n, 1) ? product->k
                                               : in_elements(product, b->strides[1]);
    for (int i = 0; i < 2; i++)
        product->offsets[i] = in_elements(product, product->step->views[i].offset);
    // Each part has its own offset.
    if (product->step->parts.count) product->offsets[0] = tn_size(product->ir, 0);
    if (product->a_m_major && !(tn_is(a->strides[0], 1) && in_chunks(product->m))) return false;
    if (product->b_n_major && !(tn_is(b->strides[1], 1) && in_chunks(product->n))) return false;
    return ((product->a_m_major && product->b_n_major) || in_chunks(product->k)) &&
           in_chunks(product->a_stride) && in_chunks(product->b_stride) &&
           in_chunks(product->offsets[0]) && in_chunks(product->offsets[1]);
}

// Its first operand is dense, and the template has its own maps of the second.
static bool read_packed_matmul(tn_product *product) {
    product->a_stride = product->b_stride = product->k;
    product->offsets[0] = product->offsets[1] = tn_size(product->ir, 0);
    return product->m->high > FEW_PACKED_ROWS;
}

static bool read_conv(tn_product *product) {
    const tn_node *node = product->step->node;
    tn_dims in = node->inputs.items[0]->shape, out = node->outputs.items[0]->shape;
    const tn_view *image = &product->step->views[0];
    tn_dim pixel = in_elements(product, image->strides[0]), line = tn_multiply(pixel, in.at[2]);
    product->offsets[0] = in_elements(product, image->offset);
    product->offsets[1] = tn_size(product->ir, 0);
    tn_conv_geometry *conv = &product->conv;
    tn_slicing slicing = tn_slicing_of(node);
    *conv = (tn_conv_geometry){
        .volumes = slicing.volumes,
        .in = {in.at[1], in.at[2], slicing.in},
        .out = {out.at[1], out.at[2], slicing.out},
        .padding = {node->sizes.items[0], node->sizes.items[1], slicing.padding},
        .axes = tn_has_slices(node) ? 3 : 2,
        .window = node->window,
        .strides = {pixel, line, tn_multiply(line, in.at[1])},
    };
    conv->window.size[2] = slicing.taps;
    conv->window.stride[2] = slicing.stride;
    conv->window.dilation[2] = slicing.dilation;
    product->b_stride = product->k;
    int64_t groups = node->window.groups, filters;
    if (!tn_known(product->k, &conv->channels)) return false;
    conv->channels /= tn_taps_of(conv);
    if (groups > 1) {
        if (!tn_known(product->n, &filters) || filters < groups) return false;
        product->group_filters = filters / groups;
    }
    return conv->channels > 0 && conv->channels % CHUNK == 0;
}

// Where no window leaves the image sideways, a row of its taps is one run in memory. Read as one
// pixel of many channels, a run fills steps that few channels would leave mostly empty.
static tn_conv_geometry with_rows_as_pixels(tn_conv_geometry conv) {
    tn_window *window = &conv.window;
    tn_dim reach = tn_plus(tn_times(tn_plus(conv.out[1], -1), window->stride[1]), window->size[1]);
    if (conv.channels % TN_PRODUCT_STEP == 0 || window->groups > 1 || conv.axes > 2 ||
        window->dilation[1] != 1 || !tn_is(conv.strides[0], (double)conv.channels) ||
        !tn_is(conv.padding[1], 0) || tn_subtract(conv.in[1], reach)->low < 0)
        return conv;
    conv.channels *= window->size[1];
    conv.strides[0] = tn_times(conv.strides[0], window->stride[1]);
    conv.in[1] = conv.out[1];
    window->size[1] = window->stride[1] = 1;
    return conv;
}

// An im2col map holds its corners and a tap's place in eight bits each, or five for a volume, and
// steps by at most eight. With the padding before it known, the far corner varies by little more
// than a stride. No map can describe an empty image, which padding may still give windows.
static bool fits_im2col(const tn_conv_geometry *conv) {
    int64_t farthest = conv->axes > 2 ? 8 : 100, longest_reach = conv->axes > 2 ? 15 : UINT8_MAX;
    for (int i = 0; i < conv->axes; i++) {
        int64_t padding, stride = conv->window.stride[i];
        bool all_padding = conv->in[i]->low < 1 && conv->out[i]->low > 0;
        if (!tn_known(conv->padding[i], &padding) || all_padding) return false;
        int64_t in = tn_hint(conv->in[i]), out = tn_hint(conv->out[i]);
        if (stride > 8 || llabs(padding) > farthest || in > INT32_MAX || out > INT32_MAX ||
            llabs((out - 1) * stride - padding - in + 1) > farthest ||
            (conv->window.size[i] - 1) * conv->window.dilation[i] > longest_reach)
            return false;
    }
    return true;
}

static int64_t steps_of(int64_t depth) {
    return (depth + TN_PRODUCT_STEP - 1) / TN_PRODUCT_STEP;
}

// The copy engine's coordinates are 32 bits wide. One of them counts an operand's chunks.
static bool fits_coordinates(const tn_product *product) {
    for (int i = 0; i < 2; i++)
        if (tn_hint(tn_stored_bytes(product->step->views[i].value)) / 16 >= INT32_MAX) return false;
    return tn_hint(product->m) <= INT32_MAX && tn_hint(product->n) <= INT32_MAX;
}

static int64_t copied_steps(tn_product *product) {
    int64_t depth;
    if (!tn_known(product->k, &depth) || !fits_coordinates(product)) return 0;
    if (!product->is_conv) {
        bool forwards = product->a_stride->low >= 0 && !tn_is(product->a_stride, 0) &&
                        product->b_stride->low >= 0 && !tn_is(product->b_stride, 0);
        return forwards ? steps_of(depth) : 0;
    }
    const tn_conv_geometry *conv = &product->copied_conv;
    const tn_step *step = product->step;
    product->copied_conv = step->parts.count ? product->conv : with_rows_as_pixels(product->conv);
    // A copy that runs into the next group brings no zeros, so no product may take that part.
    bool whole_slices =
        conv->channels % (conv->channels < TN_PRODUCT_STEP ? 16 : TN_PRODUCT_STEP) == 0;
    if (!fits_im2col(conv) || (product->group_filters && !whole_slices)) return 0;
    int64_t each_tap = step->parts.count ? 0 : steps_of(conv->channels);
    for (int i = 0; i < step->parts.count; i++)
        each_tap += steps_of(step->parts.items[i].width << product->of_floats);
    return tn_taps_of(conv) * each_tap;
}

static tn_expr *find_residual(const tn_product *product) {
    const tn_step *step = product->step;
    if (!step->body) return NULL;
    tn_dim dense = tn_flatten(product->ir, tn_axes(step->domain), step->domain);
    tn_exprs loads = tn_loads(step->body);
    for (int i = 0; i < loads.count; i++) {
        tn_expr *load = loads.items[i];
        tn_type storage = load->value->storage, output = step->outputs.items[0]->storage;
        if (load->op == TN_LOAD_AT && load->args[0] == dense &&
            (is_half(output)        ? is_half(storage)
             : output == TN_FLOAT32 ? storage == output
                                    : tn_type_bits(storage) == 8 && storage != TN_BOOL) &&
            tn_volume(product->ir, load->value->shape) == tn_volume(product->ir, step->domain))
            return load;
    }
    return NULL;
}

bool tn_read_product(const tn_gpu *gpu, const tn_step *step, tn_product *product) {
    tn_type output = step->outputs.items[0]->storage;
    *product = (tn_product){
        .step = step,
        .ir = step->depth->ir,
        .batch = step->domain.at[0],
        .m = step->domain.at[1],
        .n = step->domain.at[2],
        .of_codes = tn_type_bits(step->views[0].value->storage) == 8,
        .of_floats = step->views[0].value->storage == TN_FLOAT32,
        .group = step->node->packing.group,
        .is_conv = step->primitive == TN_CONV_NODE,
        .epilogue_cost = step->body ? tn_cost(step->body) : 0,
        .gated = tn_is_gated(step->node),
        .output_bytes = tn_type_bits(output) / 8,
    };
    if (product->gated) {
        product->epilogue_cost =
            (tn_cost(step->node->gates[0]) + tn_cost(step->node->gates[1])) / 2;
        product->output_bytes /= 2;
    }
    product->strict = product->of_floats && !gpu->tf32;
    product->quantized = product->of_codes || tn_type_bits(output) == 8;
    product->exact = !gpu->lowers_precision &&
                     (product->of_floats || tn_is_integer(step->views[0].value->storage));
    if (product->quantized && step->body)
        product->epilogue_cost =
            tn_cost(tn_code_epilogue(step->body, output, product->exact)) * 2 / 3;
    if (step->byproduct) product->epilogue_cost += tn_cost(step->byproduct);
    product->k = in_elements(product, step->depth);
    bool takes_floats = product->of_floats || is_half(step->views[0].value->storage);
    bool takes_types = product->of_codes || (takes_floats && tn_type_bits(output) <= 32);
    if (gpu->architecture < 80 || (step->node->panel && !product->group) || !takes_types)
        return false;
    if (!(product->is_conv ? read_conv
          : product->group ? read_packed_matmul
                           : read_matmul)(product))
        return false;
    int64_t steps = gpu->has_wgmma ? copied_steps(product) : 0;
    product->steps = steps < MOST_STEPS ? (int)steps : 0;
    if (product->group) return product->steps;
    product->copies_output = product->steps && (tn_type_bits(output) < 32 || product->of_floats) &&
                             tn_is_multiple(product->n, 16 / product->output_bytes);
    product->ragged = !product->copies_output && !tn_is_multiple(product->n, CHUNK);
    if (product->copies_output) product->residual = find_residual(product);
    return true;
}

// Estimates err alike for like tilings, so a short list holds few of each sort.
static bool has_enough_like(const tn_tilings *chosen, const tn_tiling *tiling, int most) {
    int alike = 0, same_tile = 0;
    for (int i = 0; i < chosen->count; i++) {
        const tn_tiling *other = &chosen->items[i];
        if (other->form != tiling->form || other->teams != tiling->teams ||
            other->split != tiling->split)
            continue;
        alike++;
        same_tile += other->m == tiling->m && other->n == tiling->n;
    }
    return alike >= (most + 1) / 2 || same_tile >= (most + 2) / 3;
}

static bool has_tiling(const tn_tilings *chosen, const tn_tiling *tiling) {
    for (int i = 0; i < chosen->count; i++)
        if (memcmp(tiling, &chosen->items[i], offsetof(tn_tiling, cycles)) == 0) return true;
    return false;
}

// The mma template starts each group with a tile of its own.
static bool straddles_groups(const tn_product *product, const tn_tiling *tiling) {
    return tiling->form != TN_FORM_MMA &&
           product->group_filters % ((int64_t)tiling->n * tiling->share_a);
}

// Adds those of the `most` likeliest tilings for this many rows that are new.
static void choose(const tn_gpu *gpu, const tn_product *product, int64_t rows, int most,
                   tn_tilings *chosen) {
    tn_arena *arena = product->ir->arena;
    tn_tilings ranked = tn_rank_tilings(gpu, product, rows), best = {0};
    for (int i = 0; i < ranked.count && best.count < most; i++) {
        const tn_tiling *tiling = &ranked.items[i];
        if (straddles_groups(product, tiling) || has_enough_like(&best, tiling, most)) continue;
        TN_PUSH(arena, best, *tiling);
        if (!has_tiling(chosen, tiling)) TN_PUSH(arena, *chosen, *tiling);
    }
}

// The same among those that suit the paired pace, with one for each split. The estimates are for a
// kernel that is alone, and rank these too low.
static void choose_pairing(const tn_gpu *gpu, const tn_product *product, int64_t rows, int most,
                           tn_tilings *chosen) {
    tn_tilings ranked = tn_rank_tilings(gpu, product, rows);
    int splits = 0; // each is a power of two
    for (int i = 0; i < ranked.count && most > 0; i++) {
        const tn_tiling *tiling = &ranked.items[i];
        if (tiling->cycles > 2 * ranked.items[0].cycles) break;
        if (splits & tiling->split || straddles_groups(product, tiling) ||
            !tn_tiling_pairs(gpu, product, rows, tiling))
            continue;
        splits |= tiling->split;
        most--;
        if (!has_tiling(chosen, tiling)) TN_PUSH(product->ir->arena, *chosen, *tiling);
    }
}

// Adds tilings for the other sizes that the step will be timed at.
static void choose_for_other_rows(const tn_gpu *gpu, const tn_product *product, int most,
                                  tn_tilings *chosen) {
    for (int64_t rows = 64; rows <= 16384 && rows / 4 < product->m->high; rows *= 4)
        choose(gpu, product, rows, 1, chosen);
    if (product->is_conv) return;
    if (product->group) choose(gpu, product, TN_FIRST_CLOSE_ROWS / 2, 1, chosen);
    for (int64_t rows = TN_FIRST_CLOSE_ROWS;
         rows <= TN_LAST_CLOSE_ROWS && rows / 2 < product->m->high; rows *= 2) {
        choose(gpu, product, rows, 1, chosen);
        if (rows > TN_FIRST_CLOSEST_ROWS) choose(gpu, product, rows / 4 * 3, 1, chosen);
        if (rows < TN_FIRST_CLOSEST_ROWS) choose_pairing(gpu, product, rows, most / 2, chosen);
    }
}

static int candidates_wanted(void) {
    const char *setting = getenv("TENON_CUDA_TILINGS");
    long count = setting ? strtol(setting, NULL, 10) : 0;
    return count > 0 && count < 1000 ? (int)count : USUAL_CANDIDATES;
}

// Tensor cores read floats only along the depth. In strict work, an infinity on the right would
// give NaN, so that side must be weights.
static bool tiles_floats(const tn_gpu *gpu, const tn_product *product) {
    return !product->a_m_major && !product->b_n_major && !product->group &&
           (!product->strict || (gpu->strict_tiles && product->step->views[1].value->fixed));
}

static void tiled_candidates(const tn_gpu *gpu, const tn_step *step, tn_candidates *candidates) {
    tn_product product;
    if (!tn_read_product(gpu, step, &product) ||
        (product.of_floats && !tiles_floats(gpu, &product)))
        return;
    tn_tilings chosen = {0};
    int most = candidates_wanted();
    bool fixed_rows = tn_known(product.m, NULL);
    choose(gpu, &product, tn_hint(product.m), fixed_rows ? most : (most + 2) / 3, &chosen);
    choose_pairing(gpu, &product, tn_hint(product.m), most / 2, &chosen);
    if (!fixed_rows) choose_for_other_rows(gpu, &product, most, &chosen);
    bool halo_first = (product.conv.channels <= TN_PRODUCT_STEP || step->parts.count ||
                       product.n->high <= FEW_FILTERS) &&
                      product.conv.window.stride[1] == 1 &&
                      tn_hint(product.m) >= (int64_t)256 * gpu->multiprocessors;
    if (halo_first) tn_offer_halos(gpu, &product, (most + 2) / 3, candidates);
    for (int i = 0; i < chosen.count; i++)
        TN_PUSH(product.ir->arena, *candidates,
                tn_tiled_candidate(gpu, &product, &chosen.items[i]));
    if (!halo_first) tn_offer_halos(gpu, &product, (most + 2) / 3, candidates);
}

// With packed weights, the rows decide which template is likelier.
void tn_cuda_matmul_candidates(const tn_gpu *gpu, const tn_step *step, tn_candidates *candidates) {
    bool few_rows = tn_hint(step->domain.at[1]) <= FEW_PACKED_ROWS;
    if (step->node->packing.group && few_rows) tn_cuda_packed_candidates(gpu, step, candidates);
    tiled_candidates(gpu, step, candidates);
    if (step->node->packing.group && !few_rows) tn_cuda_packed_candidates(gpu, step, candidates);
}
