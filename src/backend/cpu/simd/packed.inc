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

// An instruction set's LOOK_UP picks by the low four bits of each lane.
INLINE vector look_up(const level_table *table, const tn_loose_float *words, int shift) {
#ifdef LOOK_UP
    return LOOK_UP(table->parts, (lane_bits)load(words) >> shift);
#else
    typedef uint32_t word __attribute__((aligned(1), may_alias));
    const float *levels = (const float *)table->parts;
    const word *codes = (const word *)words;
    return (vector){levels[codes[0] >> shift & 15], levels[codes[1] >> shift & 15],
                    levels[codes[2] >> shift & 15], levels[codes[3] >> shift & 15]};
#endif
}

// The codes at one of a word's depths. Those that have a zero point still hold it.
INLINE vector decoded(tn_packed_kind kind, const level_table *table, const tn_loose_float *words, int depth) {
    lane_bits codes = (lane_bits)load(words);
    int shift = tn_code_shift(kind, depth);
    switch (kind) {
    case TN_PACKED_LEVELS: return look_up(table, words, shift);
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
            tn_loose_float codes[LANES]; // a copy, which the stores cannot change
            store(codes, load(group + word * PANEL + v * LANES));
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

// With few sums, each is kept in several parts, so that additions need not wait for each other.
INLINE void add_rows_of_kind(tn_packed_kind kind, int rows, const tn_packed_rows *r,
                             const tn_packed_panel *b) {
    const int each = tn_codes_in_word(kind);
    const int ways = rows * VECTORS <= 2 ? 4 : rows * VECTORS <= 4 ? 2 : 1;
    const unsigned mask = tn_zero_mask(kind);
    const level_table table = levels_of(b->packing, kind);
    const tn_loose_float *words = b->words, *x = r->x;
    const int64_t x_stride = r->x_stride;
    for (int64_t group = 0; group < r->groups; group++, words += PANEL) {
        vector parts[2 * TN_PACKED_ROWS][VECTORS];
        UNROLLED for (int row = 0; row < rows * ways; row++) {
            UNROLLED for (int v = 0; v < VECTORS; v++) parts[row][v] = (vector){0};
        }
        for (const tn_loose_float *stop = x + b->packing->group; x < stop; x += each, words += PANEL) {
            UNROLLED for (int line = 0; line < PANEL; line += 16)
                prefetch((uintptr_t)(words + line) + 4096);
            UNROLLED for (int i = 0; i < each; i++) {
                vector codes[VECTORS];
                UNROLLED for (int64_t v = 0; v < VECTORS; v++) {
                    lane_bits word = (lane_bits)load(words + v * LANES);
                    codes[v] = mask ? as_floats(word >> i % 2 * 16 & mask * tn_place_value(kind, i))
                                    : decoded(kind, &table, words + v * LANES, i);
                }
                UNROLLED for (int row = 0; row < rows; row++) {
                    vector left = SPLAT(x[row * x_stride + i]), *sums = parts[i % ways * rows + row];
                    UNROLLED for (int v = 0; v < VECTORS; v++)
                        sums[v] = MULTIPLY_ADD(codes[v], left, sums[v]);
                }
            }
        }
        UNROLLED for (int64_t v = 0; v < VECTORS; v++) {
            lane_bits last = (lane_bits)load(words + v * LANES);
            vector scale = (vector)(last & ~mask), zero = -as_floats(last & mask);
            UNROLLED for (int row = 0; row < rows; row++) {
                float *sums = r->sums + row * r->sums_stride + v * LANES;
                vector sum = parts[row][v];
                UNROLLED for (int way = 1; way < ways; way++) sum += parts[way * rows + row][v];
                if (mask) sum = MULTIPLY_ADD(zero, SPLAT(r->group_sums[row * r->groups + group]), sum);
                store(sums, MULTIPLY_ADD(sum, scale, load(sums)));
            }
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

INLINE void add_rows(int rows, const tn_packed_rows *r, const tn_packed_panel *b) {
    const tn_packed_rows own = *r; // which no store can change
#define X(name)                                                                                    \
    case TN_PACKED_##name: add_rows_of_kind(TN_PACKED_##name, rows, &own, b); break;
    switch (b->packing->kind) {
        KINDS(X)
    default: break;
    }
#undef X
}

#define PACKED_ROWS(X) X(1) X(2) X(3) X(4)
#define LIST_PACKED_ROWS(rows) add_packed_rows_##rows,
#define X(rows)                                                                                    \
    static TARGET void add_packed_rows_##rows(const tn_packed_rows *r, const tn_packed_panel *b) { \
        add_rows(rows, r, b);                                                                      \
    }
PACKED_ROWS(X)
#undef X
