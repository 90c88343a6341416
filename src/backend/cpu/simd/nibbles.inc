// The loops over 4-bit weights, as a part of floats.inc.

// Where the nibble for each of a word's 8 depths starts.
INLINE int nibble_shift(int depth) {
    return 4 * (depth / 2 + 4 * (depth % 2));
}

INLINE vector as_floats(lane_bits integers) {
    return __builtin_convertvector((lane_mask)integers, vector);
}

static TARGET void unpack_nibbles(float *packed, const tn_nibbles *b, int64_t first, int64_t depth) {
    int64_t words = b->group / 8, word = first / 8 % words;
    const tn_loose_float *group = b->words + first / b->group * (words + 1) * PANEL;
    for (int64_t done = 0; done < depth; done += 8, packed += 8L * PANEL) {
        UNROLLED for (int64_t v = 0; v < VECTORS; v++) {
            lane_bits codes = (lane_bits)load(group + word * PANEL + v * LANES);
            lane_bits last = (lane_bits)load(group + words * PANEL + v * LANES);
            UNROLLED for (int i = 0; i < 8; i++) {
                vector steps = as_floats((codes >> nibble_shift(i) & 15) - (last & 15));
                store(packed + (int64_t)i * PANEL + v * LANES, steps * (vector)(last & ~15U));
            }
        }
        if (++word == words) word = 0, group += (words + 1) * PANEL;
    }
}

// A nibble is left where it lies in its half of the word, for which `x` has been divided.
static TARGET void add_nibble_row(float *sums, const float *x, const float *group_sums,
                                  const tn_nibbles *b, int64_t depth) {
    const tn_loose_float *words = b->words;
    for (const float *end = x + depth; x < end; words += PANEL, group_sums++) {
        vector halves[2][VECTORS] = {{{0}}};
        for (const float *stop = x + b->group; x < stop; x += 8, words += PANEL) {
            UNROLLED for (int64_t v = 0; v < VECTORS; v++) {
                if (v * LANES % 16 == 0) prefetch((uintptr_t)(words + v * LANES) + 4096);
                lane_bits codes = (lane_bits)load(words + v * LANES);
                UNROLLED for (int i = 0; i < 8; i++) {
                    lane_bits code = codes >> i % 2 * 16 & 15U << i / 2 * 4;
                    halves[i % 2][v] = MULTIPLY_ADD(as_floats(code), SPLAT(x[i]), halves[i % 2][v]);
                }
            }
        }
        UNROLLED for (int64_t v = 0; v < VECTORS; v++) {
            lane_bits last = (lane_bits)load(words + v * LANES);
            vector sum = MULTIPLY_ADD(as_floats(last & 15), SPLAT(-*group_sums),
                                      halves[0][v] + halves[1][v]);
            store(sums + v * LANES, MULTIPLY_ADD(sum, (vector)(last & ~15U), load(sums + v * LANES)));
        }
    }
}
