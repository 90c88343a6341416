// The loops of tn_fixed_point for x86, after vectors.inc. It needs INTEGERS, the intrinsics' type;
// X86(name), which spells one; and ADD_PAIRS(sum, a, b), for products of 16-bit integers.

// ---- Rounding ----

INLINE __m256i across(__m256i x, bool adds) {
    UNROLLED for (int i = 0; i < 3; i++) {
        __m256i other = i == 0   ? _mm256_permute4x64_epi64(x, 0x4e)
                        : i == 1 ? _mm256_shuffle_epi32(x, 0x4e)
                                 : _mm256_shuffle_epi32(x, 0xb1);
        x = adds ? _mm256_add_epi32(x, other) : _mm256_max_epi32(x, other);
    }
    return x;
}

INLINE __m256 eight_floats(const tn_loose_float *x) {
    return (__m256)_mm256_loadu_si256((const __m256i_u *)x);
}

// The step is a power of two, so that small whole numbers and most float16s stay as they are.
INLINE void round_group(uint32_t *record, const tn_loose_float *x, int group) {
    enum { ONE = 1 << 23, EXPONENT = 255 * ONE, TOP_BIT = 14 * ONE };
    __m256i peak = _mm256_set1_epi32(TOP_BIT + ONE), total = {0};
    for (int i = 0; i < group; i += 8)
        peak = _mm256_max_epi32(peak, (__m256i)eight_floats(x + i) & _mm256_set1_epi32(EXPONENT));
    peak = across(peak, false);
    __m256i step = _mm256_sub_epi32(peak, _mm256_set1_epi32(TOP_BIT));
    __m256 gain = (__m256)_mm256_sub_epi32(_mm256_set1_epi32(254 * ONE), step);
    for (int i = 0; i < group; i += 16, record += 8) {
        __m256i shorts = _mm256_packs_epi32(_mm256_cvtps_epi32(eight_floats(x + i) * gain),
                                            _mm256_cvtps_epi32(eight_floats(x + i + 8) * gain));
        _mm256_storeu_si256((__m256i_u *)record, _mm256_permute4x64_epi64(shorts, 0xd8));
        total = _mm256_add_epi32(total, _mm256_madd_epi16(shorts, _mm256_set1_epi16(1)));
    }
    // The sum is its low 7 bits and the rest, which is what fits in two halves of a word.
    int32_t sum = _mm256_cvtsi256_si32(across(total, true));
    record[0] = ((uint32_t)sum & 127) | (uint32_t)(sum >> 7) << 16;
    bool is_finite = _mm256_cvtsi256_si32(peak) != EXPONENT;
    record[1] = is_finite ? (uint32_t)_mm256_cvtsi256_si32(step) : EXPONENT + ONE / 2;
}

static TARGET void round_row(uint32_t *records, int64_t group_stride, const tn_loose_float *x,
                             int64_t groups, int group) {
    for (int64_t g = 0; g < groups; g++)
        round_group(records + g * group_stride, x + g * group, group);
}

// ---- Products ----

// `bits` is a code's width, and 16 once it is unpacked.
INLINE INTEGERS code_pairs(const tn_loose_float *words, int bits, int place) {
    INTEGERS codes = (INTEGERS)load(words);
    if (place) codes = X86(srli_epi16)(codes, bits * place);
    if (bits * (place + 1) < 16) codes &= X86(set1_epi16)((short)((1 << bits) - 1));
    return codes;
}

// In the low half of each lane.
INLINE lane_bits zero_points(lane_bits last, unsigned mask) {
    return (last & mask) | (mask ? 0 : 128);
}

INLINE void unpack_pairs(float *pairs, const tn_packed_panel *b, int64_t groups, int bits) {
    const tn_loose_float *words = b->words;
    const int places = 16 / bits;
    const int64_t count = tn_code_words(b->packing);
    const unsigned mask = tn_zero_mask(b->packing->kind);
    for (int64_t group = 0; group < groups; group++, words += PANEL, pairs += PANEL) {
        lane_bits last[VECTORS], zeros[VECTORS];
        UNROLLED for (int64_t v = 0; v < VECTORS; v++) {
            last[v] = (lane_bits)load(words + count * PANEL + v * LANES);
            zeros[v] = zero_points(last[v], mask) | zero_points(last[v], mask) << 16;
        }
        for (int64_t word = 0; word < count; word++, words += PANEL) {
            UNROLLED for (int place = 0; place < places; place++, pairs += PANEL) {
                UNROLLED for (int64_t v = 0; v < VECTORS; v++) {
                    INTEGERS codes = code_pairs(words + v * LANES, bits, place);
                    store(pairs + v * LANES, (vector)X86(sub_epi16)(codes, (INTEGERS)zeros[v]));
                }
            }
        }
        UNROLLED for (int64_t v = 0; v < VECTORS; v++)
            store(pairs + v * LANES, (vector)(last[v] & ~mask));
    }
}

static TARGET void unpack_fixed(float *pairs, const tn_packed_panel *b, int64_t groups) {
    if (tn_code_bits(b->packing->kind) == 4)
        unpack_pairs(pairs, b, groups, 4);
    else
        unpack_pairs(pairs, b, groups, 8);
}

// Few rows wait on memory, and get more of it this way than through the second-level cache.
INLINE void fetch_ahead_of(const tn_loose_float *words) {
    UNROLLED for (int line = 0; line < PANEL; line += 16) {
        // NOLINTNEXTLINE(performance-no-int-to-ptr)
        __builtin_prefetch((const void *)((uintptr_t)(words + line) + 4096));
    }
}

INLINE void add_code_pairs(INTEGERS parts[][VECTORS], const INTEGERS *codes, const uint32_t *x,
                           int64_t x_stride, int rows) {
    UNROLLED for (int row = 0; row < rows; row++) {
        INTEGERS left = X86(set1_epi32)((int)x[row * x_stride]);
        UNROLLED for (int v = 0; v < VECTORS; v++)
            parts[row][v] = ADD_PAIRS(parts[row][v], left, codes[v]);
    }
}

INLINE void multiply_fixed(tn_fixed_tile *tile, int rows, int bits) {
    const tn_fixed_tile t = *tile; // which no store can change
    const int64_t pairs = t.b.packing->group / 2, x_stride = tn_fixed_record(t.b.packing);
    const unsigned mask = bits < 16 ? tn_zero_mask(t.b.packing->kind) : 0;
    const int places = 16 / bits;
    const int64_t count = pairs / places;
    uintptr_t ahead = t.ahead;
    for (int64_t group = 0; group < t.groups; group++) {
        const uint32_t *record = t.records + group * t.group_stride, *x = record;
        const tn_loose_float *words = t.b.words + group * (count + 1) * PANEL;
        const tn_loose_float *last = words + count * PANEL;
        INTEGERS parts[TN_TILE_ROWS][VECTORS], codes[VECTORS];
        UNROLLED for (int row = 0; row < rows; row++) {
            UNROLLED for (int v = 0; v < VECTORS; v++) parts[row][v] = (INTEGERS){0};
        }
        do {
            if (bits < 16)
                fetch_ahead_of(words);
            else
                prefetch(ahead), ahead += t.ahead_step;
            UNROLLED for (int place = 0; place < places; place++, x++) {
                UNROLLED for (int64_t v = 0; v < VECTORS; v++)
                    codes[v] = code_pairs(words + v * LANES, bits, place);
                add_code_pairs(parts, codes, x, x_stride, rows);
            }
            words += PANEL;
        } while (words != last);
        x = record + pairs;
        if (bits < 16) {
            fetch_ahead_of(last);
            UNROLLED for (int64_t v = 0; v < VECTORS; v++) {
                lane_bits zero = zero_points((lane_bits)load(last + v * LANES), mask);
                codes[v] = X86(sub_epi16)((INTEGERS){0}, (INTEGERS)(zero | zero << 23));
            }
            add_code_pairs(parts, codes, x, x_stride, rows);
        }
        UNROLLED for (int64_t row = 0; row < rows; row++) {
            vector step = (vector)X86(set1_epi32)((int)x[row * x_stride + 1]);
            UNROLLED for (int64_t v = 0; v < VECTORS; v++) {
                vector scale = (vector)((lane_bits)load(last + v * LANES) & ~mask);
                float *sums = t.sums + row * TN_SUMS_STRIDE + v * LANES;
                store(sums, X86(fmadd_ps)(X86(cvtepi32_ps)(parts[row][v]) * scale, step, load(sums)));
            }
        }
    }
    tile->ahead = ahead;
}

#define FIXED_ROWS(X, bits) X(bits, 1) X(bits, 2) X(bits, 3) X(bits, 4) X(bits, 5) X(bits, 6)
#define X(bits, rows)                                                                              \
    static TARGET void multiply_##bits##_##rows(tn_fixed_tile *tile) {                             \
        multiply_fixed(tile, rows, bits);                                                          \
    }
FIXED_ROWS(X, 4) FIXED_ROWS(X, 8) FIXED_ROWS(X, 16)
#undef X

#define X(bits, rows) multiply_##bits##_##rows,
static const tn_fixed_point fixed_point = {
    round_row, unpack_fixed, {{FIXED_ROWS(X, 4)}, {FIXED_ROWS(X, 8)}, {FIXED_ROWS(X, 16)}}};
#undef X
