// Candidates for a convolution with few channels, from matmul_halo.cuh. The other templates fetch a
// pixel once for each tap, and the copy engine takes as long over a short pixel as over a full one.
#include <math.h>

#include "backend/cuda/draft.h"
#include "backend/cuda/matmul.h"

enum {
    THREADS = 640,
    MOST_SUMS = 64,      // of a thread
    MOST_PRODUCTS = 400, // for a tile: each is written out
    MOST_SPLIT = 4,
    MOST_BOX = 256,
    MOST_STEP = 8, // of a tensor map
    LEAST_STAGES = 2,
    MOST_STAGES = 8,
    BARRIER_BYTES = 256,
    CYCLES_PER_PIXEL = 4, // of the copy engine
};

// As named in the template.
typedef struct halo {
    int n, split, patch_h, down, across, panel, stages;
    double cycles;
} halo;

typedef TN_VECTOR(halo) halos;

// Of the output.
static tn_dim images_of(const tn_conv_geometry *conv) {
    return tn_multiply(conv->volumes, conv->out[2]);
}

static int tile_side(const halo *h, int axis) {
    return axis ? h->across * 64 / h->patch_h : h->down * h->patch_h;
}

// Of a part of the tile, in pixels of the input.
static int64_t halo_side(const tn_conv_geometry *conv, const halo *h, int axis) {
    const tn_window *window = &conv->window;
    int64_t reach = (window->size[axis] - 1) * window->dilation[axis];
    if (axis == 1) reach -= reach % window->stride[1];
    return (tile_side(h, axis) - 1) * window->stride[axis] + reach + 1;
}

static int64_t halo_pixels(const tn_conv_geometry *conv, const halo *h) {
    return halo_side(conv, h, 0) * tn_divide_up(halo_side(conv, h, 1), conv->window.stride[1]);
}

static int64_t stage_bytes(const tn_conv_geometry *conv, const halo *h) {
    return tn_divide_up(halo_pixels(conv, h) * 2 * h->panel, 1024) * 1024;
}

static int64_t weight_bytes(const tn_conv_geometry *conv, const halo *h) {
    return tn_divide_up(conv->channels, h->panel) * tn_taps_of(conv) * h->n * 2 * h->panel;
}

static tn_dim tiles_of(const tn_conv_geometry *conv, const halo *h) {
    return tn_multiply(images_of(conv), tn_multiply(tn_pieces(conv->out[0], tile_side(h, 0)),
                                                    tn_pieces(conv->out[1], tile_side(h, 1))));
}

// ---- Which to time ----

// Sets its stages and its cycles; false if it does not fit the GPU.
static bool fit(const tn_gpu *gpu, const tn_conv_geometry *conv, halo *h) {
    int patches = h->down * h->across;
    int64_t products = tn_taps_of(conv) * tn_divide_up(conv->channels, 16) * patches;
    if (patches * h->n / 2 > MOST_SUMS || products > MOST_PRODUCTS ||
        halo_side(conv, h, 0) > MOST_BOX || halo_side(conv, h, 1) > MOST_BOX)
        return false;
    int64_t room = gpu->shared_bytes - BARRIER_BYTES - weight_bytes(conv, h);
    h->stages = (int)fmin(MOST_STAGES, (double)room / (double)stage_bytes(conv, h));
    if (h->stages < LEAST_STAGES) return false;
    // A narrow wgmma waits for shared memory.
    double multiplying = (double)products * fmax(h->n / 2.0, 16 + h->n / 4.0);
    int64_t parts =
        tn_divide_up(conv->channels, h->panel) * conv->window.stride[1] * conv->window.size[2];
    double fetching = (double)(CYCLES_PER_PIXEL * halo_pixels(conv, h) * parts);
    int sharers = gpu->multiprocessors / h->split;
    double rounds = ceil((double)tn_hint(tiles_of(conv, h)) / sharers);
    h->cycles = (rounds + 1) * (fmax(multiplying, fetching) + fmin(multiplying, fetching) / 4) *
                    (h->stages > LEAST_STAGES ? 1 : 1.2) +
                (double)weight_bytes(conv, h) / 32;
    return true;
}

// No panel may straddle two parts.
static int panel_for(const tn_product *product) {
    int64_t channels = product->conv.channels;
    for (int i = 0; i < product->step->parts.count; i++)
        if (product->step->parts.items[i].width % (64 >> product->of_floats)) return 32;
    return channels <= 16 ? 16 : (channels - 1) % 64 < 32 ? 32 : 64;
}

static halos list_halos(const tn_gpu *gpu, const tn_product *product, int64_t filters) {
    static const int shapes[][3] = {{8, 1, 1}, {8, 2, 1}, {1, 1, 1}, {1, 1, 2}};
    halos all = {0};
    for (int split = 1; split <= MOST_SPLIT && split <= gpu->multiprocessors; split++) {
        int64_t each = tn_divide_up(filters, split),
                n = each <= 8 ? 8 : tn_divide_up(each, 16) * 16;
        if (n > 2 * MOST_SUMS || n * (split - 1) >= filters) continue;
        for (int i = 0; i < TN_COUNT(shapes); i++) {
            halo h = {(int)n,       split,        shapes[i][0],
                      shapes[i][1], shapes[i][2], .panel = panel_for(product)};
            if (fit(gpu, &product->conv, &h)) TN_PUSH(product->ir->arena, all, h);
        }
    }
    return all;
}

// ---- The kernel ----

static tn_tensor_map image_map(const tn_product *product, const halo *h) {
    const tn_conv_geometry *conv = &product->conv;
    return (tn_tensor_map){
        .value = product->step->views[0].value,
        .offset = product->offsets[0],
        .rank = 4,
        .sizes = {tn_size(product->ir, conv->channels), conv->in[1], conv->in[0],
                  tn_multiply(conv->volumes, conv->in[2])},
        .strides = {tn_size(product->ir, 1), conv->strides[0], conv->strides[1], conv->strides[2]},
        .box = {h->panel, (int)halo_side(conv, h, 1), (int)halo_side(conv, h, 0), 1},
        .steps = {1, (int)conv->window.stride[1]},
        .swizzle_bytes = 2 * h->panel};
}

static tn_candidate halo_candidate(const tn_gpu *gpu, const tn_product *product, const halo *h) {
    const tn_conv_geometry *conv = &product->conv;
    tn_ir *ir = product->ir;
    int run = h->n % 32 == 0 ? 8 : h->n % 16 == 0 ? 4 : 2;
    tn_tiling tiling = {.m = 1, .n = h->n, .stages = h->stages, .share_a = 1, .share_b = 1};
    tn_kernel kernel = tn_begin_wgmma_conv(gpu, product, &tiling, run);
    tn_printer *p = kernel.printer;
    kernel.name = "conv_halo";
    kernel.threads = THREADS;
    kernel.shared_bytes =
        (int)(h->stages * stage_bytes(conv, h) + weight_bytes(conv, h) + BARRIER_BYTES);
    kernel.grid[0] =
        tn_times(tn_min(tiles_of(conv, h), tn_size(ir, gpu->multiprocessors / h->split)), h->split);
    kernel.maps[kernel.map_count++] = tn_operand_map(product, image_map(product, h));
    tn_add_part_maps(product, &kernel);
    const char *images = tn_symbolic_text(p, images_of(conv));
    tn_print(&p->text,
             "#define TN_IMAGES ((tn_index)%s)\n"
             "enum { TN_SPLIT = %d, TN_RUN = %d, TN_PANEL = %d };\n"
             "enum { TN_PATCH_H = %d, TN_DOWN = %d, TN_ACROSS = %d };\n",
             images, h->split, run, h->panel, h->patch_h, h->down, h->across);
    tn_candidate candidate = {.label = tn_format(ir->arena, "wgmma halo %dx%d pixels by %d",
                                                 tile_side(h, 0), tile_side(h, 1), h->n)};
    tn_name_operands(product, &kernel, &candidate);
    tn_finish_draft(&kernel, "matmul_halo.cuh", &candidate);
    return candidate;
}

// Its windows must overlap.
static bool suits(const tn_gpu *gpu, const tn_product *product) {
    const tn_window *window = &product->conv.window;
    for (int i = 0; i < 2; i++)
        if (window->stride[i] > window->size[i] || window->stride[i] > MOST_STEP) return false;
    return product->is_conv && product->steps && !product->strict && !product->step->wide &&
           window->groups == 1 &&
           window->size[0] * window->size[1] > window->stride[0] * window->stride[1] &&
           product->m->high >= (int64_t)64 * gpu->multiprocessors;
}

void tn_offer_halos(const tn_gpu *gpu, const tn_product *product, int most,
                    tn_candidates *candidates) {
    int64_t filters;
    if (!suits(gpu, product) || !tn_known(product->n, &filters)) return;
    halos all = list_halos(gpu, product, filters);
    for (int count = 0; count < most && count < all.count; count++) {
        halo *best = all.items;
        for (halo *h = all.items; h < all.items + all.count; h++)
            if (h->cycles < best->cycles) best = h;
        TN_PUSH(product->ir->arena, *candidates, halo_candidate(gpu, product, best));
        best->cycles = INFINITY;
    }
}
