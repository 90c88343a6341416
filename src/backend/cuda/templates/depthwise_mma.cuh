// A convolution with one filter for each channel and no stride, on tensor cores.
//
// A quad is 2x2 pixels of two channels: 8 elements. What a quad of the input adds to a quad of the
// output is an 8x8 matrix of taps and zeros, the same all over the image. So an mma takes two input
// quads for each of 16 output quads, and a 7x7 window costs 8 of them for 128 results.
//
// A block takes TN_PATCHES patches of TN_TILE_H by TN_TILE_W quads, in 8 * TN_OCTETS channels. It
// sorts the input into a plane of shared memory for each pair of channels. A warp then slides down
// 16 columns of a plane and leaves the sums in their place, and the block finishes those by pixel.

#define UNROLLED _Pragma("unroll")

typedef tn_vector<unsigned, 4> tn_words; // a quad, or one pixel of 8 channels
typedef tn_vector<float, 2> tn_pair;

// In quads: what one output's window covers, and what a patch reads.
constexpr int REACH_H = ((TN_TAPS_H - 1) * TN_DILATION_H + 3) / 2;
constexpr int REACH_W = ((TN_TAPS_W - 1) * TN_DILATION_W + 3) / 2;
constexpr int READ_H = TN_TILE_H + REACH_H - 1, READ_W = TN_TILE_W + REACH_W - 1;
constexpr int STEPS = (REACH_W + 1) / 2;

// A pair's table holds its taps, with a border of zeros, and then its two biases.
constexpr int TABLE_W = 4 * STEPS + 1, TAP_WORDS = (2 * REACH_H + 1) * TABLE_W;
constexpr int TABLE_WORDS = TAP_WORDS + 2;

constexpr int PLANES = 4 * TN_OCTETS, PIXELS_AT_ONCE = TN_THREADS / TN_OCTETS;
constexpr int PATCH_PIXELS = 4 * TN_TILE_H * TN_TILE_W;

static_assert(TN_PATCH_PITCH >= READ_H * READ_W && TN_PLANE_PITCH >= TN_PATCHES * TN_PATCH_PITCH &&
                  2 * TN_PLANE_PITCH >= TN_PATCHES * PATCH_PIXELS &&
                  PLANES * (16 * TN_PLANE_PITCH + 4 * TABLE_WORDS) <= TN_SHARED_BYTES,
              "a plane holds its input, and later its sums");

TN_DEVICE tn_words *plane_at(int plane) {
    return (tn_words *)tn_shared() + plane * TN_PLANE_PITCH;
}

TN_DEVICE unsigned *table_at(int plane) {
    return (unsigned *)plane_at(PLANES) + plane * TABLE_WORDS;
}

// The plane of one of the four pairs in this thread's 8 channels.
TN_DEVICE int own_plane(int pair) {
    return pair * TN_OCTETS + threadIdx.x % TN_OCTETS;
}

// An output pixel.
struct place {
    tn_count image;
    tn_index row, column;
};

TN_DEVICE place patch_corner(const tn_arguments *args, tn_count patch) {
    (void)args;
    const tn_count across = (TN_OUT_W + 2 * TN_TILE_W - 1) / (2 * TN_TILE_W);
    const tn_count down = (TN_OUT_H + 2 * TN_TILE_H - 1) / (2 * TN_TILE_H);
    return {patch / across / down, (tn_index)(patch / across % down * 2 * TN_TILE_H),
            (tn_index)(patch % across * 2 * TN_TILE_W)};
}

// The input at a distance from the first tap of a pixel's window; zeros outside the image.
template <typename T>
TN_DEVICE T load_input(const tn_arguments *args, place at, int down, int right, tn_index channel) {
    const tn_count row = at.row + down - (tn_index)TN_PAD_H;
    const tn_count column = at.column + right - (tn_index)TN_PAD_W;
    T x = {};
    if (at.image < TN_IMAGES && row < TN_IN_H && column < TN_IN_W && channel < TN_CHANNELS)
        x = *(const T *)(TN_INPUT +
                         (((at.image * TN_IN_H + row) * TN_IN_W + column) * TN_PIXEL + channel));
    return x;
}

template <typename T> TN_DEVICE T load_tap(const tn_arguments *args, int tap, tn_index channel) {
    return *(const T *)((const tn_stored *)TN_WEIGHTS + (tn_index)tap * TN_CHANNELS + channel);
}

TN_DEVICE void fill_tables(const tn_arguments *args, tn_index channel) {
    const int lane = threadIdx.x / TN_OCTETS;
    const float bias = lane < 8 && channel < TN_CHANNELS ? tn_bias(args, channel + lane) : 0.0f;
    UNROLLED for (int first = 0; first < TAP_WORDS; first += PIXELS_AT_ONCE) {
        const int entry = first + threadIdx.x / TN_OCTETS;
        if (entry >= TAP_WORDS) break;
        const unsigned r = entry / TABLE_W - 1, s = entry % TABLE_W - 1;
        tn_words taps = {};
        if (r % TN_DILATION_H == 0 && r / TN_DILATION_H < TN_TAPS_H && s % TN_DILATION_W == 0 &&
            s / TN_DILATION_W < TN_TAPS_W && channel < TN_CHANNELS)
            taps = load_tap<tn_words>(args, r / TN_DILATION_H * TN_TAPS_W + s / TN_DILATION_W,
                                      channel);
        UNROLLED for (int pair = 0; pair < 4; pair++) {
            table_at(own_plane(pair))[entry] = taps.at[pair];
        }
    }
    if (lane < 8) table_at(own_plane(lane / 2))[TAP_WORDS + lane % 2] = tn_float_to_float32(bias);
}

TN_DEVICE void fill_planes(const tn_arguments *args, const place (&corners)[TN_PATCHES],
                           tn_index channel) {
    constexpr int ROUNDS = (READ_H * READ_W + PIXELS_AT_ONCE - 1) / PIXELS_AT_ONCE;
    tn_words pixels[TN_PATCHES * ROUNDS][4] = {};
    UNROLLED for (int i = 0; i < TN_PATCHES * ROUNDS; i++) {
        const int quad = i % ROUNDS * PIXELS_AT_ONCE + threadIdx.x / TN_OCTETS;
        if (quad >= READ_H * READ_W) continue;
        UNROLLED for (int k = 0; k < 4; k++) {
            pixels[i][k] =
                load_input<tn_words>(args, corners[i / ROUNDS], quad / READ_W * 2 + k / 2,
                                     quad % READ_W * 2 + k % 2, channel);
        }
    }
    UNROLLED for (int i = 0; i < TN_PATCHES * ROUNDS; i++) {
        const int quad = i % ROUNDS * PIXELS_AT_ONCE + threadIdx.x / TN_OCTETS;
        if (quad >= READ_H * READ_W) continue;
        const tn_words(&p)[4] = pixels[i];
        UNROLLED for (int pair = 0; pair < 4; pair++) {
            plane_at(own_plane(pair))[i / ROUNDS * TN_PATCH_PITCH + quad] =
                tn_words{{p[0].at[pair], p[1].at[pair], p[2].at[pair], p[3].at[pair]}};
        }
    }
}

// A lane's part of the matrices is one input pixel, against one channel of one output pixel.
TN_DEVICE void load_filters(const unsigned *table, unsigned (&filters)[REACH_H][2 * STEPS]) {
    const int lane = threadIdx.x % 32, from = lane % 4, to = lane / 8;
    table += (from / 2 - to / 2 + 1) * TABLE_W + from % 2 - to % 2 + 1;
    const unsigned half = lane / 4 % 2 ? 0xffff0000u : 0xffffu;
    UNROLLED for (int r = 0; r < REACH_H; r++) UNROLLED for (int s = 0; s < 2 * STEPS; s++) {
        filters[r][s] = s < REACH_W ? table[2 * (r * TABLE_W + s)] & half : 0;
    }
}

TN_DEVICE void convolve_plane(int plane) {
    constexpr int SHARE = 16 / TN_PATCHES; // of an mma's rows, for each patch
    const int lane = threadIdx.x % 32, column = lane % SHARE < TN_TILE_W ? lane % SHARE : 0;
    const tn_words *quads = plane_at(plane) + lane % 16 / SHARE * TN_PATCH_PITCH + column;
    unsigned filters[REACH_H][2 * STEPS];
    load_filters(table_at(plane), filters);
    float sums[TN_TILE_H][4];
    UNROLLED for (int i = 0; i < 4 * TN_TILE_H; i++) {
        sums[i / 4][i % 4] = tn_float32_to_float(table_at(plane)[TAP_WORDS + i % 2]);
    }
    UNROLLED for (int i = 0; i < READ_H; i++) UNROLLED for (int s = 0; s < 2 * STEPS; s += 2) {
        unsigned x[4];
        tn_load_matrices(x, quads + i * READ_W + s + (s + 1 < REACH_W ? lane / 16 : 0));
        UNROLLED for (int r = 0; r < REACH_H; r++) {
            if (i - r >= 0 && i - r < TN_TILE_H)
                TN_MMA(sums[i - r], x, filters[r][s], filters[r][s + 1]);
        }
    }
    tn_warp_barrier();
    UNROLLED for (int half = 0; half < 2; half++) {
        const int row = 8 * half + lane / 4;
        if (row % SHARE >= TN_TILE_W) continue;
        tn_pair *results =
            (tn_pair *)plane_at(plane) + row / SHARE * PATCH_PIXELS + row % SHARE * 4 + lane % 4;
        UNROLLED for (int h = 0; h < TN_TILE_H; h++) {
            results[h * 4 * TN_TILE_W] = tn_pair{{sums[h][2 * half], sums[h][2 * half + 1]}};
        }
    }
}

// The matrices' zeros spread an infinity or a NaN beyond its windows and its channel. So a sum that
// is not finite is taken again, tap by tap.
TN_DEVICE void mend(const tn_arguments *args, place at, tn_index channel, float (&sums)[8]) {
    typedef tn_vector<tn_stored, 8> octet;
    float all = 0;
    UNROLLED for (int lane = 0; lane < 8; lane++) all += sums[lane];
    if (all - all == 0) return;
    UNROLLED for (int lane = 0; lane < 8; lane++) sums[lane] = tn_bias(args, channel + lane);
    _Pragma("unroll 1") for (int tap = 0; tap < TN_TAPS_H * TN_TAPS_W; tap++) {
        const octet x = load_input<octet>(args, at, tap / TN_TAPS_W * TN_DILATION_H,
                                          tap % TN_TAPS_W * TN_DILATION_W, channel);
        const octet taps = load_tap<octet>(args, tap, channel);
        UNROLLED for (int lane = 0; lane < 8; lane++) {
            sums[lane] += tn_widen(x.at[lane]) * tn_widen(taps.at[lane]);
        }
    }
}

TN_DEVICE void finish_patch(const tn_arguments *args, int patch, place corner, tn_index channel) {
    _Pragma("unroll 1") for (unsigned pixel = threadIdx.x / TN_OCTETS; pixel < PATCH_PIXELS;
                             pixel += PIXELS_AT_ONCE) {
        const place at = {corner.image,
                          corner.row + (int)(pixel / (4 * TN_TILE_W) * 2 + pixel / 2 % 2),
                          corner.column + (int)(pixel / 4 % TN_TILE_W * 2 + pixel % 2)};
        if ((tn_count)at.row >= TN_OUT_H || (tn_count)at.column >= TN_OUT_W) continue;
        float sums[8];
        UNROLLED for (int pair = 0; pair < 4; pair++) {
            const tn_pair two =
                ((tn_pair *)plane_at(own_plane(pair)))[patch * PATCH_PIXELS + pixel];
            sums[2 * pair] = two.at[0];
            sums[2 * pair + 1] = two.at[1];
        }
        mend(args, at, channel, sums);
        tn_finish(args, (at.image * TN_OUT_H + at.row) * TN_OUT_W + at.column, channel, sums);
    }
}

TN_KERNEL(TN_THREADS, TN_RESIDENT_BLOCKS) {
    tn_release_next();
    constexpr tn_count SLICES = (TN_CHANNELS / 8 + TN_OCTETS - 1) / TN_OCTETS;
    const tn_count job = TN_IN_COURSE(blockIdx.x, gridDim.x);
    const tn_index channel = (job % SLICES * TN_OCTETS + threadIdx.x % TN_OCTETS) * 8;
    place corners[TN_PATCHES];
    UNROLLED for (int patch = 0; patch < TN_PATCHES; patch++) {
        corners[patch] = patch_corner(args, job / SLICES * TN_PATCHES + patch);
    }
    if (!TN_WEIGHTS_FIXED) tn_wait_for_previous();
    fill_tables(args, channel);
    tn_wait_for_previous();
    fill_planes(args, corners, channel);
    tn_barrier();
    _Pragma("unroll 1") for (int plane = threadIdx.x / 32; plane < PLANES; plane += TN_THREADS / 32)
        convolve_plane(plane);
    tn_barrier();
    UNROLLED for (int patch = 0; patch < TN_PATCHES; patch++) {
        if (corners[patch].image < TN_IMAGES && channel < TN_CHANNELS)
            finish_patch(args, patch, corners[patch], channel);
    }
}
