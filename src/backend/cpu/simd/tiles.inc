// Defines a tn_tiles, after vectors.inc. It may be included again, and each time needs:
//   TILES            the name for it
//   TERM(sum, a, b)  the sum after one more term
//   INTEGER_SUMS     1 if the vectors' bits are integers, else 0

#define JOIN_NOW(a, b) a##_##b
#define JOIN(a, b) JOIN_NOW(a, b)
#define OWN(name) JOIN(TILES, name)
#define MOST_VECTORS (4 * VECTORS)

// Of the two operands, the one with fewer vectors is held in registers.
INLINE void OWN(add_term)(vector sums[TN_TILE_ROWS][MOST_VECTORS], const tn_loose_float *const *a,
                          int64_t term, const tn_loose_float *b, int64_t panel_stride, int rows,
                          int vectors) {
    vector held[TN_TILE_ROWS];
    if (vectors <= VECTORS) {
        UNROLLED for (int64_t v = 0; v < vectors; v++) held[v] = load(b + v * LANES);
        UNROLLED for (int row = 0; row < rows; row++) {
            vector left = SPLAT(a[row][term]);
            UNROLLED for (int v = 0; v < vectors; v++) {
                sums[row][v] = TERM(sums[row][v], left, held[v]);
            }
        }
        return;
    }
    UNROLLED for (int row = 0; row < rows; row++) held[row] = SPLAT(a[row][term]);
    UNROLLED for (int64_t v = 0; v < vectors; v++) {
        vector right = load(b + v / VECTORS * panel_stride + v % VECTORS * LANES);
        UNROLLED for (int row = 0; row < rows; row++) {
            sums[row][v] = TERM(sums[row][v], held[row], right);
        }
    }
}

// `rows` and `vectors` are constants in each caller, so the sums live in registers.
INLINE void OWN(multiply)(tn_tile *tile, int rows, int vectors) {
    vector sums[TN_TILE_ROWS][MOST_VECTORS];
    UNROLLED for (int row = 0; row < rows; row++) {
        const tn_loose_float *start = tile->start + row * tile->start_stride;
        UNROLLED for (int64_t v = 0; v < vectors; v++) sums[row][v] = load(start + v * LANES);
    }
    const tn_loose_float *b = tile->b;
    int64_t b_stride = tile->b_stride, panel_stride = tile->panel_stride, depth = tile->depth;
    uintptr_t ahead = tile->ahead, ahead_step = tile->ahead_step;
    for (int64_t segment = 0; segment < tile->segments; segment++) {
        const tn_loose_float *a[TN_TILE_ROWS];
        UNROLLED for (int row = 0; row < rows; row++) {
            a[row] = tile->a[segment * tile->a_stride + row];
        }
        if (a[0] == tile->zeros) {
            bool is_padding = true;
            UNROLLED for (int row = 1; row < rows; row++) is_padding &= a[row] == a[0];
            if (is_padding) {
                b += depth * b_stride;
                continue;
            }
        }
        int64_t term = 0;
        // Integer sums would be reassociated across terms, and then run out of registers.
        for (; !INTEGER_SUMS && vectors <= VECTORS && term + 1 < depth; term += 2) {
            prefetch(ahead);
            OWN(add_term)(sums, a, term, b, panel_stride, rows, vectors);
            prefetch(ahead + ahead_step);
            OWN(add_term)(sums, a, term + 1, b + b_stride, panel_stride, rows, vectors);
            b += 2 * b_stride, ahead += 2 * ahead_step;
        }
        for (; term < depth; term++, b += b_stride, ahead += ahead_step) {
            prefetch(ahead);
            OWN(add_term)(sums, a, term, b, panel_stride, rows, vectors);
            if (!INTEGER_SUMS && vectors <= VECTORS) {
                b += b_stride;
                break;
            }
        }
    }
    tile->ahead = ahead;
    tn_loose_float *c = tile->c;
    int64_t c_stride = tile->c_stride;
    UNROLLED for (int row = 0; row < rows; row++) {
        UNROLLED for (int64_t v = 0; v < vectors; v++) {
            store(c + row * c_stride + v * LANES, sums[row][v]);
        }
    }
}

#define DEFINE_NARROW(rows, vectors)                                                               \
    static TARGET void OWN(rows##x##vectors)(tn_tile *tile) {                                      \
        OWN(multiply)(tile, rows, vectors);                                                        \
    }
#define DEFINE_WIDE(rows)                                                                          \
    static TARGET void OWN(wide_##rows)(tn_tile *tile) {                                           \
        OWN(multiply)(tile, rows, TN_WIDE_PANELS(rows) * VECTORS);                                 \
    }
#define LIST_NARROW(rows, vectors) [(rows)-1][(vectors)-1] = OWN(rows##x##vectors),

TILE_SHAPES(DEFINE_NARROW)
DEFINE_WIDE(1)
DEFINE_WIDE(2)
DEFINE_WIDE(3)

static const tn_tiles TILES = {{TILE_SHAPES(LIST_NARROW)}, {OWN(wide_1), OWN(wide_2), OWN(wide_3)}};

#undef TILES
#undef TERM
#undef INTEGER_SUMS
