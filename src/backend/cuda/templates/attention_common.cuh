// What the attention kernels share: their arithmetic's edge cases, and the spans of ir/spans.h.
//
// A row's weights are taken against its `most`, the greatest score when that was last sought.
// Seeking it is costly, so most kernels on wgmma first weigh a tile against the old one, which
// stands unless the row's own weights come out HEAVY.
//
// With WEIGHTS, each key's weight is a function of its share of the softmax, which is known only
// once all keys are. So a first sweep over the keys surveys them, for each row's maximum and total.
#pragma once

#define UNROLLED _Pragma("unroll")

// Elements in 16 bytes, and in the depth of one mma.
constexpr int CHUNK = 16 / sizeof(element), STEP = 2 * CHUNK;

// A thread's weights in one tile add up to less, so that float16 holds each.
constexpr float HEAVY = 16384.0f;
// Up to this exponent, rounding it costs a weight less than its own rounding does.
constexpr float MODERATE = 1024.0f;

TN_DEVICE float minus_infinity() {
    return __uint_as_float(0xff800000u);
}

TN_DEVICE unsigned pack(float low, float high) {
    return BFLOAT16 ? tn_pack_bfloat16(low, high) : tn_pack_float16(low, high);
}

// For two results of `weighting`.
TN_DEVICE unsigned pack_weighted(float low, float high) {
    if (!FLOAT8_WEIGHTS) return pack(low, high);
#ifdef TN_ROUNDS_PAIRS
    if (!BFLOAT16) return tn_nearest_float8_pair(low, high);
#endif
    return pack(tn_float8_e4m3fn_to_float(tn_nearest_float8_e4m3fn(low)),
                tn_float8_e4m3fn_to_float(tn_nearest_float8_e4m3fn(high)));
}

template <int count>
TN_DEVICE void store_results(const tn_arguments *args, result_element *to,
                             tn_vector<unsigned, count> pairs) {
#if QUANTIZES
    tn_vector<unsigned char, 2 * count> codes;
    UNROLLED for (int i = 0; i < 2 * count; i++) {
        codes.at[i] = quantize(args, (element)(pairs.at[i / 2] >> i % 2 * 16));
    }
    *(decltype(codes) *)to = codes;
#else
    (void)args;
    *(decltype(pairs) *)to = pairs;
#endif
}

template <typename T> TN_DEVICE T lesser(T a, T b) {
    return a < b ? a : b;
}

template <typename T> TN_DEVICE T greater(T a, T b) {
    return a > b ? a : b;
}

// While a row has seen only -infinity, its weights are taken against 0 and so are all 0.
TN_DEVICE float reference(float most) {
    return most == minus_infinity() ? 0.0f : most;
}

// A score's weight is 2^((score - before) * scale + after).
struct exponent {
    float before, after;
};

TN_DEVICE bool is_moderate(float most, float scale) {
    return fabsf(most * scale) <= MODERATE;
}

// Where `before` is 0, a weight takes one instruction less. But scaled on its own, -FLT_MAX would
// overflow.
TN_DEVICE exponent exponent_against(float most, float scale) {
    return is_moderate(most, scale) ? exponent{0.0f, -most * scale}
                                    : exponent{reference(most), 0.0f};
}

// What turns a row's exponentials into its softmax.
TN_DEVICE float normaliser(float total) {
    return total == 0.0f && ZERO_EMPTY_ROWS ? 0.0f : __fdividef(1.0f, total);
}

// What turns them into the shares that `weighting` takes, which add up to WHOLE_SHARE.
TN_DEVICE float share_scale(const tn_arguments *args, float total) {
    return WHOLE_SHARE * normaliser(total);
}

// A row's total with its sink's weight, against a `most` whose exponent is that times `scale`.
TN_DEVICE float with_sink(const tn_arguments *args, tn_index batch, float total, float most,
                          float scale) {
#if SINKS
    return total + tn_fast_exp2(sink_of(args, batch) * 1.44269504f - reference(most) * scale);
#else
    (void)args, (void)batch, (void)most, (void)scale;
    return total;
#endif
}

// What turns a row's weighted sum into its result.
TN_DEVICE float result_scale(const tn_arguments *args, float total) {
    return WEIGHTS ? GAIN : GAIN * normaliser(total);
}

// Turns some of a row's sums, from `column` on, into its results.
template <int count>
TN_DEVICE void finish(const tn_arguments *args, tn_index batch, int column, float scale,
                      float (&sums)[count]) {
    UNROLLED for (int c = 0; c < count; c++) {
        sums[c] *= scale;
#if GAINS
        sums[c] *= gain_of(args, batch, column + c);
#else
        (void)args, (void)batch, (void)column;
#endif
    }
}

struct key_range {
    tn_index first, end;
};

TN_DEVICE key_range range_of(const tn_arguments *args, long long span) {
    (void)args;
    return {(tn_index)(span & 0x7fffffff), KEY_COUNT - (tn_index)(span >> 32 & 0x7fffffff)};
}

TN_DEVICE bool has_holes(long long span) {
    return span < 0;
}

TN_DEVICE bool covers(key_range range, tn_index first, int count) {
    return range.first <= first && first + count <= range.end;
}

TN_DEVICE key_range joined(key_range a, key_range b) {
    return {lesser(a.first, b.first), greater(a.end, b.end)};
}

TN_DEVICE key_range joined_over_warp(key_range range) {
    UNROLLED for (int mask = 1; SPANS && mask < 32; mask *= 2) {
        range = joined(range, {tn_shuffle_xor(range.first, mask), tn_shuffle_xor(range.end, mask)});
    }
    return range;
}
