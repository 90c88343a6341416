// The loops over packed weights, as a part of floats.inc. Each is compiled for every kind that a CPU takes.

#define KINDS(X) X(NIBBLES) X(LEVELS) X(BYTES) X(SHIFTED_BYTES)

typedef struct level_table {
    vector parts[TN_LEVEL_COUNT / LANES];
} level_table;

INLINE level_table levels_of(const tn_packing *packing, tn_packed_kind kind) {
    level_table table = {{{0}}};
    UNROLLED for (int64_t i = 0; kind == TN_PACKED_LEVELS && i < TN_LEVEL_COUNT / LANES; i++)
        table.parts[i] = load(packing->levels + i * LANES);
    return table;
}

INLINE vector as_floats(lane_bits integers) {
    return __builtin_convertvector((lane_mask)integers, vector);
}

// Only the low four bits of each lane count.
INLINE vector look_up(const level_table *table, lane_bits codes) {
    vector found[TN_LEVEL_COUNT / LANES];
    UNROLLED for (int i = 0; i < TN_LEVEL_COUNT / LANES; i++)
        found[i] = PERMUTE(table->parts[i], (lane_mask)codes);
    UNROLLED for (int left = TN_LEVEL_COUNT / LANES / 2, bit = 28; left > 0; left /= 2, bit++) {
        UNROLLED for (int i = 0; i < left; i++)
            found[i] = choose((lane_mask)(codes << bit) < 0, found[i + left], found[i]);
    }
    return found[0];
}

// The codes at one of a word's depths. Those that have a zero point still hold it.
INLINE vector decoded(tn_packed_kind kind, const level_table *table, lane_bits codes, int depth) {
    int shift = tn_code_shift(kind, depth);
    switch (kind) {
    case TN_PACKED_LEVELS: return look_up(table, codes >> shift);
    case TN_PACKED_BYTES:
        return as_floats((lane_bits)((lane_mask)((codes ^ 0x80808080) << (24 - shift)) >> 24));
    default: return as_floats(codes >> shift & tn_zero_mask(kind));
    }
}

INLINE void unpack_kind(tn_packed_kind kind, float *packed, const tn_packed_panel *b, int64_t first,
                        int64_t depth) {
    const int each = tn_codes_in_word(kind);
    const level_table table = levels_of(b->packing, kind);
    int64_t words = tn_code_words(b->packing), word = first / each % words;
    const tn_loose_float *group = b->words + first / b->packing->group * (words + 1) * PANEL;
    for (int64_t done = 0; done < depth; done += each, packed += (int64_t)each * PANEL) {
        UNROLLED for (int64_t v = 0; v < VECTORS; v++) {
            lane_bits codes = (lane_bits)load(group + word * PANEL + v * LANES);
            lane_bits last = (lane_bits)load(group + words * PANEL + v * LANES);
            UNROLLED for (int i = 0; i < each; i++) {
                vector steps = decoded(kind, &table, codes, i);
                if (tn_zero_mask(kind)) steps -= as_floats(last & tn_zero_mask(kind));
                store(packed + (int64_t)i * PANEL + v * LANES,
                      steps * (vector)(last & ~tn_zero_mask(kind)));
            }
        }
        if (++word == words) word = 0, group += (words + 1) * PANEL;
    }
}

// A nibble is left where it lies in its half of the word, for which `x` has been divided.
INLINE void add_row_of_kind(tn_packed_kind kind, float *sums, const float *x,
                            const float *group_sums, const tn_packed_panel *b, int64_t depth) {
    const int each = tn_codes_in_word(kind);
    const level_table table = levels_of(b->packing, kind);
    const tn_loose_float *words = b->words;
    for (const float *end = x + depth; x < end; words += PANEL, group_sums++) {
        vector halves[2][VECTORS] = {{{0}}};
        for (const float *stop = x + b->packing->group; x < stop; x += each, words += PANEL) {
            UNROLLED for (int64_t v = 0; v < VECTORS; v++) {
                if (v * LANES % 16 == 0) prefetch((uintptr_t)(words + v * LANES) + 4096);
                lane_bits codes = (lane_bits)load(words + v * LANES);
                UNROLLED for (int i = 0; i < each; i++) {
                    vector code = kind == TN_PACKED_NIBBLES
                                      ? as_floats(codes >> i % 2 * 16 & 15U << i / 2 * 4)
                                      : decoded(kind, &table, codes, i);
                    halves[i % 2][v] = MULTIPLY_ADD(code, SPLAT(x[i]), halves[i % 2][v]);
                }
            }
        }
        UNROLLED for (int64_t v = 0; v < VECTORS; v++) {
            lane_bits last = (lane_bits)load(words + v * LANES);
            vector sum = halves[0][v] + halves[1][v], scale = (vector)(last & ~tn_zero_mask(kind));
            if (tn_zero_mask(kind))
                sum = MULTIPLY_ADD(as_floats(last & tn_zero_mask(kind)), SPLAT(-*group_sums), sum);
            store(sums + v * LANES, MULTIPLY_ADD(sum, scale, load(sums + v * LANES)));
        }
    }
}

static TARGET void unpack(float *packed, const tn_packed_panel *b, int64_t first, int64_t depth) {
#define X(name)                                                                                    \
    case TN_PACKED_##name: unpack_kind(TN_PACKED_##name, packed, b, first, depth); break;
    switch (b->packing->kind) {
        KINDS(X)
    default: break;
    }
#undef X
}

static TARGET void add_packed_row(float *sums, const float *x, const float *group_sums,
                                  const tn_packed_panel *b, int64_t depth) {
#define X(name)                                                                                    \
    case TN_PACKED_##name: add_row_of_kind(TN_PACKED_##name, sums, x, group_sums, b, depth); break;
    switch (b->packing->kind) {
        KINDS(X)
    default: break;
    }
#undef X
}
