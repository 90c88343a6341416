// Runs IF and LOOP steps from the host. Values pass into and out of their blocks by reference.
#include "ir/region.h"
#include "runtime/execute.h"

static int64_t size_now(const tn_execution *e, tn_expr *x) {
    return tn_evaluate_size(x, e->frame->symbols);
}

static int64_t *symbol_of(const tn_execution *e, const tn_node *node, int position) {
    return &e->frame->symbols[node->symbols.items[position]->id];
}

static bool makes(const tn_execution *e, const tn_block *block, const tn_value *value) {
    const tn_node *producer = e->program->buffers.items[value->buffer].value->producer;
    return producer && producer->block == block;
}

static void release_results(tn_execution *e, const tn_block *block) {
    for (int i = 0; i < block->results.count; i++)
        if (makes(e, block, block->results.items[i]))
            tn_assign(e, block->results.items[i], (tn_share){0});
}

void tn_run_if(tn_execution *e, const tn_step *step) {
    const tn_plan *plan = step->plans[!size_now(e, step->node->sizes.items[0])];
    const tn_block *block = plan->block;
    tn_execute_plan(e, plan);
    for (int i = 0; i < block->sizes.count; i++)
        *symbol_of(e, step->node, i) = size_now(e, block->sizes.items[i]);
    for (int i = 0; i < step->outputs.count; i++)
        tn_assign(e, step->outputs.items[i], tn_share_of(e, block->results.items[i]));
    release_results(e, block);
}

// ---- Loops ----

// Where one result's pieces lie, end to end.
typedef struct pile {
    tn_pooled *block;
    size_t used;
    bool even; // each piece has the same size
} pile;

typedef struct loop_run {
    tn_execution *e;
    const tn_step *step;
    const tn_block *block;
    int carried;
    int64_t limit;
    pile *piles;
    tn_share *shares;
    int64_t *sizes;
} loop_run;

// Makes room for a piece. The room doubles, or is all there at once if the count is known.
static char *room_for(loop_run *r, pile *p, size_t bytes) {
    const size_t most_ahead = (size_t)1 << 30;
    tn_context *context = r->e->context;
    if (!p->block || p->used + bytes > p->block->region.size) {
        size_t size = 2 * (p->used + bytes);
        bool counted = tn_is(r->block->sizes.items[TN_LOOP_CONDITION], 1);
        if (!p->block && counted && p->even &&
            (double)bytes * (double)r->limit <= (double)most_ahead)
            size = bytes * (size_t)r->limit;
        tn_pooled *larger = tn_take_block(&context->pool, size);
        if (p->block) tn_copy_within(r->e, larger->region.data, p->block->region.data, p->used);
        tn_drop_block(&context->pool, p->block);
        p->block = larger;
    }
    return (char *)p->block->region.data + p->used;
}

// Has each piece written where it belongs, if its size is known and kernels can write there.
static void place_pieces(loop_run *r) {
    for (int i = r->carried; i < r->block->results.count; i++) {
        const tn_value *piece = r->block->results.items[i];
        pile *p = &r->piles[i];
        if (!p->even || !makes(r->e, r->block, piece)) continue;
        char *room = room_for(r, p, tn_bytes_now(r->e, piece));
        if (!tn_is_aligned(r->e, room)) continue;
        p->block->references++;
        tn_assign(r->e, piece, (tn_share){room, p->block});
    }
}

static void keep_pieces(loop_run *r) {
    for (int i = r->carried; i < r->block->results.count; i++) {
        const tn_value *piece = r->block->results.items[i];
        size_t bytes = tn_bytes_now(r->e, piece);
        tn_copy_within(r->e, room_for(r, &r->piles[i], bytes), r->e->frame->buffers[piece->buffer],
                       bytes);
        r->piles[i].used += bytes;
    }
}

// All is read before anything is written, since one result may be another's parameter.
static void carry(loop_run *r, const tn_values *from, const tn_exprs *sizes) {
    const tn_node *node = r->step->node;
    for (int i = 0; i < r->carried; i++) r->shares[i] = tn_share_of(r->e, from->items[i]);
    for (int i = TN_LOOP_CONDITION; i < sizes->count; i++)
        r->sizes[i] = size_now(r->e, sizes->items[i]);
    for (int i = 0; i < r->carried; i++)
        tn_assign(r->e, r->block->parameters.items[i], r->shares[i]);
    for (int i = TN_LOOP_CONDITION; i < sizes->count; i++) *symbol_of(r->e, node, i) = r->sizes[i];
}

static void iterate(loop_run *r) {
    tn_execution *e = r->e;
    const tn_node *node = r->step->node;
    int64_t done = 0;
    int depth = e->context->loop_depth++;
    for (; done < r->limit && *symbol_of(e, node, TN_LOOP_CONDITION); done++) {
        tn_stop_if_told(e);
        *symbol_of(e, node, TN_LOOP_NUMBER) = done;
        if (depth < TN_MAX_NESTING) e->context->iterations[depth] = done;
        place_pieces(r);
        tn_execute_plan(e, r->step->plans[0]);
        keep_pieces(r);
        carry(r, &r->block->results, &r->block->sizes);
        release_results(e, r->block);
    }
    e->context->loop_depth--;
    *symbol_of(e, node, TN_LOOP_DONE) = done;
}

void tn_run_loop(tn_execution *e, const tn_step *step) {
    const tn_node *node = step->node;
    const tn_block *block = step->plans[0]->block;
    // An inner loop runs many times, so its notes come from the pool and not from the run's arena.
    size_t count = (size_t)block->results.count;
    tn_pooled *notes =
        tn_take_block(&e->context->host_pool, count * (sizeof(pile) + sizeof(tn_share)) +
                                                  (size_t)node->sizes.count * sizeof(int64_t));
    loop_run r = {.e = e,
                  .step = step,
                  .block = block,
                  .carried = step->inputs.count,
                  .limit = size_now(e, node->sizes.items[TN_LOOP_NUMBER]),
                  .piles = notes->region.data};
    r.shares = (tn_share *)(r.piles + count);
    r.sizes = (int64_t *)(r.shares + count);
    for (int i = r.carried; i < block->results.count; i++)
        r.piles[i] =
            (pile){.even = !tn_size_varies_in(
                       node, e->program->buffers.items[block->results.items[i]->buffer].bytes)};
    carry(&r, &step->inputs, &node->sizes);
    iterate(&r);

    for (int i = 0; i < r.carried; i++) {
        tn_assign(e, step->outputs.items[i], tn_share_of(e, block->parameters.items[i]));
        tn_assign(e, block->parameters.items[i], (tn_share){0});
    }
    for (int i = r.carried; i < block->results.count; i++) {
        tn_pooled *joined =
            r.piles[i].block ? r.piles[i].block : tn_take_block(&e->context->pool, 0);
        tn_assign(e, step->outputs.items[i], (tn_share){joined->region.data, joined});
    }
    tn_drop_block(&e->context->host_pool, notes);
}
