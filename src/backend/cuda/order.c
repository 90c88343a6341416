// The kernels for SCAN, COMPACT and SUPPRESS steps. Each template says how it works.
#include "backend/cuda/order.h"

#include "backend/cuda/draft.h"

enum { WARP = 32, MOST_SEGMENTS = 1024 };

static void offer(const tn_step *step, tn_candidate candidate, tn_candidates *candidates) {
    TN_PUSH(step->outputs.items[0]->ir->arena, *candidates, candidate);
}

// tn_inputs and tn_outputs, which move `count` aligned elements at once.
static void define_vectors(tn_kernel *kernel, const tn_step *step, int count) {
    tn_printer *p = kernel->printer;
    const tn_value *input = step->inputs.items[0], *output = step->outputs.items[0];
    tn_print(&p->text, "#define TN_HAS_VECTORS\n");
    tn_begin_function(
        p, "TN_DEVICE void tn_inputs(const tn_arguments *args, tn_index at, tn_element *items)");
    tn_line(p, "const auto all = *(const tn_vector<%s, %d> *)(%s + at);",
            tn_c_storage(input->storage), count, tn_buffer_name(p, input));
    tn_line(p, "_Pragma(\"unroll\") for (int i = 0; i < %d; i++) items[i] = %s;", count,
            tn_from_storage(p, input->storage, "all.at[i]"));
    tn_end_function(p);
    tn_begin_function(p, "TN_DEVICE void tn_outputs(const tn_arguments *args, tn_index at, "
                         "const tn_element *items)");
    tn_line(p, "tn_vector<%s, %d> all;", tn_c_storage(output->storage), count);
    tn_line(p, "_Pragma(\"unroll\") for (int i = 0; i < %d; i++) all.at[i] = %s;", count,
            tn_to_storage(p, output, "items[i]"));
    tn_line(p, "*(decltype(all) *)(%s + at) = all;", tn_buffer_name(p, output));
    tn_end_function(p);
}

void tn_cuda_scan_candidates(const tn_gpu *gpu, const tn_step *step, tn_candidates *candidates) {
    (void)gpu;
    enum { THREADS = 256, ITEMS = 4, LEAST_ROUNDS = 4 };
    tn_dims shape = step->node->inputs.items[0]->shape;
    tn_ir *ir = shape.at[0]->ir;
    tn_type type = tn_compute_type(step->outputs.items[0]->type);
    tn_dim one = tn_size(ir, 1), threads = tn_size(ir, THREADS), length = shape.at[1];
    tn_dim lines = tn_multiply(shape.at[0], shape.at[2]),
           width = tn_power_of_two(shape.at[2], WARP);
    tn_dim depth =
        tn_min(tn_power_of_two(tn_pieces(length, ITEMS), THREADS), tn_quotient(threads, width));
    depth = tn_max(depth, one);
    tn_dim blocks = tn_pieces(tn_multiply(lines, depth), THREADS);
    tn_dim segments = tn_min(tn_quotient(tn_size(ir, MOST_SEGMENTS), tn_max(blocks, one)),
                             tn_quotient(length, tn_times(depth, (int64_t)ITEMS * LEAST_ROUNDS)));
    segments = tn_max(segments, one);

    // There are several segments only while their threads are few.
    int64_t element = tn_type_bits(type) / 8;
    tn_candidate candidate = {"scan", .workspace = tn_size(ir, element * MOST_SEGMENTS * WARP)};
    for (int writes = 0; writes < 2; writes++) {
        tn_kernel kernel = tn_begin_draft(step, writes ? "scan" : "scan_totals", THREADS);
        tn_print(&kernel.printer->text, "#define TN_WRITES %d\n#define TN_ITEMS %d\n", writes,
                 ITEMS);
        tn_define_size(&kernel, "TN_LINES", lines);
        tn_define_size(&kernel, "TN_LENGTH", length);
        tn_define_size(&kernel, "TN_INNER", shape.at[2]);
        tn_define_size(&kernel, "TN_WIDTH", width);
        tn_define_size(&kernel, "TN_DEPTH", depth);
        tn_define_combine(&kernel, step->node->combine, type);
        tn_define_function(&kernel, "tn_neutral", one, tn_identity(ir, step->node->combine, type));
        tn_define_load(&kernel, "tn_input", step->inputs.items[0]);
        tn_define_store(&kernel, "tn_output", step->outputs.items[0]);
        if (tn_is(shape.at[2], 1) && tn_is_multiple(length, ITEMS))
            define_vectors(&kernel, step, ITEMS);
        kernel.grid[0] = writes ? blocks : tn_only_if(tn_less(one, segments), blocks);
        kernel.grid[1] = segments;
        kernel.shared_bytes = 2 * THREADS * (int)element;
        tn_finish_draft(&kernel, "scan.cuh", &candidate);
    }
    offer(step, candidate, candidates);
}

void tn_cuda_compact_candidates(const tn_gpu *gpu, const tn_step *step, tn_candidates *candidates) {
    (void)gpu;
    enum { THREADS = 512, ROUND = THREADS * WARP };
    tn_dim length = step->node->outputs.items[0]->shape.at[0], one = tn_like(length, 1);
    tn_dim rounds = tn_pieces(length, ROUND);
    tn_dim blocks = tn_clamp(rounds, one, tn_like(length, MOST_SEGMENTS));
    tn_dim words = tn_plus(tn_times(rounds, THREADS), MOST_SEGMENTS);
    tn_candidate candidate = {"compact", .workspace = tn_times(words, sizeof(uint32_t))};
    for (int writes = 0; writes < 2; writes++) {
        tn_kernel kernel = tn_begin_draft(step, writes ? "compact" : "compact_counts", THREADS);
        tn_print(&kernel.printer->text, "#define TN_WRITES %d\n#define TN_MOST_BLOCKS %d\n", writes,
                 MOST_SEGMENTS);
        tn_define_size(&kernel, "TN_LENGTH", length);
        tn_define_function(&kernel, "tn_is_true", tn_axis(0, length), step->body);
        tn_define_store(&kernel, "tn_put_position", step->outputs.items[0]);
        tn_define_store(&kernel, "tn_put_count", step->outputs.items[1]);
        kernel.grid[0] = writes ? blocks : tn_only_if(tn_less(one, blocks), blocks);
        kernel.shared_bytes = WARP * sizeof(uint64_t);
        tn_finish_draft(&kernel, "compact.cuh", &candidate);
    }
    offer(step, candidate, candidates);
}

// Working every overlap out beforehand uses the whole GPU, which pays for a few long rows from
// which much may be taken.
static tn_expr *wants_overlap_table(tn_dims shape, tn_dim most) {
    enum { FEW_TAKEN = 128, SHORT_ROW = 256, LONGEST_ROW = 1 << 15, MOST_PAIRS = 1 << 30 };
    tn_dim length = tn_min(shape.at[1], tn_like(most, LONGEST_ROW + 1));
    tn_dim pairs = tn_multiply(shape.at[0], tn_multiply(length, length));
    return tn_and(
        tn_and(tn_less(tn_like(most, FEW_TAKEN), most), tn_less(tn_like(most, SHORT_ROW), length)),
        tn_less_equal(pairs, tn_like(most, MOST_PAIRS)));
}

void tn_cuda_suppress_candidates(const tn_gpu *gpu, const tn_step *step,
                                 tn_candidates *candidates) {
    (void)gpu;
    enum { TABLE_THREADS = 256, WALK_THREADS = 1024 };
    tn_dims shape = step->node->outputs.items[0]->shape;
    tn_dim rows = shape.at[0], length = shape.at[1], most = step->node->sizes.items[0];
    tn_expr *tabled = wants_overlap_table(shape, most);
    tn_dim words = tn_multiply(rows, tn_pieces(length, WARP));
    tn_dim table = tn_min(tn_only_if(tabled, tn_multiply(words, length)), tn_like(most, 1 << 26));
    tn_candidate candidate = {"suppress",
                              .workspace = tn_times(tn_add(words, table), sizeof(uint32_t))};
    for (int walks = 0; walks < 2; walks++) {
        tn_kernel kernel = walks ? tn_begin_draft(step, "suppress", WALK_THREADS)
                                 : tn_begin_draft(step, "suppress_overlaps", TABLE_THREADS);
        tn_print(&kernel.printer->text, "#define TN_WALKS %d\n", walks);
        tn_define_size(&kernel, "TN_ROWS", rows);
        tn_define_size(&kernel, "TN_LENGTH", length);
        tn_define_size(&kernel, "TN_MOST", most);
        tn_define_size(&kernel, "TN_TABLED", tn_cast(tabled, TN_INDEX));
        tn_define_load(&kernel, "tn_corner", step->inputs.items[0]);
        tn_define_load(&kernel, "tn_is_allowed", step->inputs.items[1]);
        tn_define_load(&kernel, "tn_threshold", step->inputs.items[2]);
        tn_define_store(&kernel, "tn_put_taken", step->outputs.items[0]);
        kernel.grid[0] = walks ? rows : tn_only_if(tabled, rows);
        if (!walks) kernel.grid[1] = kernel.grid[2] = tn_pieces(length, TABLE_THREADS);
        kernel.shared_bytes =
            kernel.threads * 4 * (int)sizeof(float) + 2 * WARP * (int)sizeof(uint32_t);
        tn_finish_draft(&kernel, "suppress.cuh", &candidate);
    }
    offer(step, candidate, candidates);
}
