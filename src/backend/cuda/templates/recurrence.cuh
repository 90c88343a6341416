// All the steps of a recurrent layer, with its weights in registers. A cluster of TN_BLOCKS takes
// TN_ROWS items of the batch in one direction, and each of its blocks some of the units. A TEAM of
// threads takes a unit. Each advances it for OWN_ROWS, as do SPARES neighbours in all.
#pragma once

#ifdef TN_MMA
#include "recurrence_mma.cuh"
#else
#include "recurrence_floats.cuh"
#endif

// In a stack of [directions, batch, width].
TN_DEVICE tn_index place_of(const tn_arguments *args, tn_index slice, int direction, tn_index item,
                            int unit) {
    return ((slice * TN_DIRECTIONS + direction) * TN_BATCH + item) * TN_WIDTH + unit;
}

TN_DEVICE void load_hidden(const tn_arguments *args, int direction, tn_count top) {
    for (int i = threadIdx.x; i < TN_ROWS * TN_DEPTH; i += TN_THREADS) {
        const int row = i / TN_DEPTH, unit = i % TN_DEPTH;
        const tn_index place = place_of(args, 0, direction, min(top + row, TN_BATCH - 1), unit);
        set_hidden(hidden_for(0), row, unit, unit < TN_WIDTH ? tn_initial(args, place) : 0.0f);
        set_hidden(hidden_for(1), row, unit, 0.0f);
    }
}

// Rows and units past the last repeat it, and store nothing.
TN_KERNEL(TN_THREADS, 1) {
    const tn_count job = blockIdx.x / TN_BLOCKS, top = job / TN_DIRECTIONS * TN_ROWS;
    const int direction = job % TN_DIRECTIONS, row = threadIdx.x % TEAM / SPARES * OWN_ROWS;
    const int own_unit = (blockIdx.x % TN_BLOCKS * TN_THREADS + threadIdx.x) / TEAM;
    const int unit = min(own_unit, TN_WIDTH - 1);

    tn_weights weights;
    if (!TN_WEIGHTS_FIXED) tn_wait_for_previous();
    load_weights(args, direction * TN_GATES * TN_WIDTH + unit, weights);
    tn_wait_for_previous();
    load_hidden(args, direction, top);
    tn_count items[OWN_ROWS];
    bool stores[OWN_ROWS];
    float states[OWN_ROWS][TN_LAYERS];
    tn_fetched next[OWN_ROWS];
    UNROLLED for (int r = 0; r < OWN_ROWS; r++) {
        items[r] = min(top + row + r, TN_BATCH - 1);
        stores[r] = threadIdx.x % SPARES == 0 && own_unit == unit && top + row + r == items[r];
        UNROLLED for (int layer = 0; layer < TN_LAYERS; layer++) {
            states[r][layer] = tn_initial(args, place_of(args, layer, direction, items[r], unit));
        }
        next[r] = tn_fetch(args, 0, direction, items[r], unit);
    }
    begin_exchanges();

    _Pragma("unroll 1") for (tn_count step = 0; step < TN_STEPS; step++) {
        tn_fetched fetched[OWN_ROWS];
        UNROLLED for (int r = 0; r < OWN_ROWS; r++) {
            fetched[r] = next[r];
            next[r] = tn_fetch(args, min(step + 1, TN_STEPS - 1), direction, items[r], unit);
        }
        if (step > 0) await_exchange(step);
        float sums[OWN_ROWS][TN_GATES], hidden[OWN_ROWS];
        multiply(hidden_for(step), weights, sums);
        UNROLLED for (int r = 0; r < OWN_ROWS; r++) {
            tn_advance(args, step, direction, items[r], unit, fetched[r], sums[r], states[r]);
            hidden[r] = own_unit == unit ? states[r][0] : 0.0f;
        }
        if (step + 1 < TN_STEPS) pass_on(step + 1, row, own_unit, hidden);
        UNROLLED for (int r = 0; r < OWN_ROWS; r++) {
            if (stores[r]) tn_put(args, place_of(args, step, direction, items[r], unit), hidden[r]);
        }
    }
    tn_release_next();
    UNROLLED for (int r = 0; r < OWN_ROWS; r++) {
        if (TN_LAYERS > 1 && stores[r])
            tn_put(args, place_of(args, TN_STEPS, direction, items[r], unit),
                   states[r][TN_LAYERS - 1]);
    }
}
