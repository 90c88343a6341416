#include "backend/cuda/scatter.h"

#include "backend/cuda/draft.h"
#include "ir/tensor.h"

enum { BLOCK = 256 };

// By compare-and-swap on the smallest word that the hardware has around the element.
static void print_atomic_combine(tn_printer *p, const tn_step *step, const char *target,
                                 const char *update) {
    const tn_value *output = step->outputs.items[0];
    int bytes = tn_type_bits(output->storage) / 8, word_bytes = bytes < 2 ? 2 : bytes;
    const char *word = tn_c_type(word_bytes == 2   ? TN_UINT16
                                 : word_bytes == 4 ? TN_UINT32
                                                   : TN_UINT64);
    const char *element =
        tn_format(p->ir->arena, "next.elements[(unsigned long long)%s %% %d / %d]", target,
                  word_bytes, bytes);
    tn_line(p, "%s *const place = (%s *)((unsigned long long)%s / %d * %d);", word, word, target,
            word_bytes, word_bytes);
    tn_line(p, "union { %s word; %s elements[%d]; } next;", word, tn_c_storage(output->storage),
            word_bytes / bytes);
    tn_open(p, "for (%s expected = *place;;)", word);
    tn_line(p, "next.word = expected;");
    tn_line(p, "const %s old = %s;", tn_c_type(step->body->type),
            tn_from_storage(p, output->storage, element));
    tn_line(
        p, "%s = %s;", element,
        tn_to_storage(p, output,
                      tn_combine_text(p, step->node->combine, step->body->type, "old", update)));
    // Few of a maximum's updates change it.
    tn_line(p, "if (next.word == expected) break;");
    tn_line(p, "const %s found = tn_atomic_swap_if(place, expected, next.word);", word);
    tn_line(p, "if (found == expected) break;");
    tn_line(p, "expected = found;");
    tn_close(p);
}

// How many updates a thread takes, which land side by side. Hopper adds four floats at once.
static int run_of(const tn_gpu *gpu, const tn_step *step) {
    tn_type storage = step->outputs.items[0]->storage;
    bool adds = step->node->combine == TN_ADD && storage == TN_FLOAT32 && gpu->architecture >= 90;
    tn_dim column = tn_axes(step->domain).at[step->domain.rank - 1];
    tn_dim stride = column->axes ? tn_stride(step->offset, column) : NULL;
    if ((!adds && step->node->combine != TN_GIVEN) || tn_type_bits(storage) > 32 || !stride ||
        !tn_is(stride, 1) || step->body->holds & TN_HAS_REDUCE)
        return 1;
    int run = adds ? 4 : tn_vector_width(step, column->args[0]);
    bool is_whole = tn_is_multiple(column->args[0], run) &&
                    tn_is_multiple(tn_subtract(step->offset, column), run);
    return is_whole ? run : 1;
}

static tn_kernel scatter_runs(const tn_map_site *site, const tn_step *step, int run) {
    const tn_value *output = step->outputs.items[0];
    tn_kernel kernel = tn_new_map_kernel(site, step, "scatter", BLOCK);
    tn_printer *p = kernel.printer;
    tn_rows rows = tn_rows_at(step, step->domain.rank - 1);
    tn_dim items = tn_quotient(tn_volume(p->ir, step->domain), tn_size(p->ir, run));
    tn_begin_items(site, &kernel, items, step->body);
    tn_lanes lanes = tn_bind_item(p, &rows, "item", items, run);
    const char *start = tn_emit(p, tn_subtract(step->offset, lanes.axis));
    const char *offset = tn_format(p->ir->arena, "(%s + %s)", start, lanes.first);
    tn_line(p, "if (%s < 0) return;", offset);
    if (step->node->combine == TN_GIVEN) {
        tn_print_store(p, step, &rows, lanes, offset);
    } else {
        tn_line(p, "float four[4];");
        tn_open_lanes(p, lanes, &rows.body, 1);
        tn_line(p, "four[lane] = %s;", tn_emit(p, rows.body));
        tn_close(p);
        tn_line(p, "tn_atomic_add_four((float *)%s + %s, four);", tn_buffer_name(p, output),
                offset);
    }
    tn_end_function(p);
    return kernel;
}

// The type in which the hardware adds to the output; or 0 if it does not.
static tn_type added_type(const tn_step *step) {
    tn_type type = step->outputs.items[0]->storage;
    if (step->node->combine != TN_ADD || tn_type_bits(type) < 32) return 0;
    return type == TN_INT64 ? TN_UINT64 : type;
}

// Many updates to few places, as in a histogram, would queue for each. An open count may be many.
static bool is_crowded(const tn_gpu *gpu, const tn_step *step) {
    enum { MOST_PLACES = 4096, LEAST_CROWD = 64, LEAST_UPDATES = 256 };
    tn_ir *ir = step->body->ir;
    int64_t places, updates = tn_volume(ir, step->domain)->high;
    return added_type(step) && tn_known(tn_volume(ir, step->outputs.items[0]->shape), &places) &&
           places >= 1 && places <= MOST_PLACES && updates >= LEAST_CROWD * places &&
           updates >= (int64_t)LEAST_UPDATES * gpu->multiprocessors &&
           !(step->body->holds & TN_HAS_REDUCE);
}

// Each block adds up its share in shared memory, and then adds that to the output.
static tn_kernel scatter_tallies(const tn_map_site *site, const tn_step *step) {
    enum { THREADS = 1024, BATCH = 4 };
    const tn_value *output = step->outputs.items[0];
    tn_kernel kernel = tn_new_map_kernel(site, step, "tallies", THREADS);
    tn_printer *p = kernel.printer;
    tn_dim updates = tn_volume(p->ir, step->domain);
    int places = (int)tn_volume(p->ir, output->shape)->high;
    const char *type = tn_c_type(added_type(step));
    kernel.grid[0] = tn_min(tn_pieces(updates, (int64_t)THREADS * BATCH),
                            tn_size(p->ir, 2 * (int64_t)site->gpu->multiprocessors));
    kernel.shared_bytes = places * tn_type_bits(output->storage) / 8;
    tn_begin_map_kernel(site, &kernel, 1);
    const char *each =
        tn_format(p->ir->arena, "for (int at = threadIdx.x; at < %d; at += %d)", places, THREADS);
    tn_line(p, "%s *const tallies = (%s *)tn_shared();", type, type);
    // Of floats, only -0 changes nothing.
    bool is_float = tn_is_float(output->storage);
    tn_line(p, "%s tallies[at] = %s;", each, is_float ? "-0.0f" : "0");
    tn_line(p, "tn_wait_for_previous();");
    tn_line(p, "tn_barrier();");
    const char *count = tn_emit(p, updates);
    tn_open(p,
            "for (long long start = block * %d + threadIdx.x; start < %s; start += gridDim.x * %d)",
            THREADS * BATCH, count, THREADS * BATCH);
    tn_line(p, "tn_index offsets[%d];", BATCH);
    tn_line(p, "%s amounts[%d];", type, BATCH);
    tn_open(p, "_Pragma(\"unroll\") for (int turn = 0; turn < %d; turn++)", BATCH);
    tn_line(p, "const bool within = start + turn * %d < %s;", THREADS, count);
    tn_line(p, "const tn_index item = within ? start + turn * %d : start;", THREADS);
    tn_bind_row(p, step->domain, "item");
    tn_line(p, "offsets[turn] = within ? %s : -1;", tn_emit(p, step->offset));
    tn_open(p, "if (%s)", step->offset->low < 0 ? "offsets[turn] >= 0" : "true");
    tn_line(p, "amounts[turn] = (%s)%s;", type, tn_emit(p, step->body));
    tn_close(p);
    tn_close(p);
    tn_open(p, "_Pragma(\"unroll\") for (int turn = 0; turn < %d; turn++)", BATCH);
    tn_line(p, "if (offsets[turn] >= 0) tn_atomic_add(tallies + offsets[turn], amounts[turn]);");
    tn_close(p);
    tn_close(p);
    tn_line(p, "tn_barrier();");
    tn_line(p, "%s if (tallies[at] != 0%s) tn_atomic_add((%s *)%s + at, tallies[at]);", each,
            is_float ? " || 1 / tallies[at] > 0" : "", type, tn_buffer_name(p, output));
    tn_end_function(p);
    return kernel;
}

tn_kernel tn_scatter_kernel(const tn_map_site *site, const tn_step *step) {
    if (is_crowded(site->gpu, step)) return scatter_tallies(site, step);
    int run = run_of(site->gpu, step);
    if (run > 1) return scatter_runs(site, step, run);
    const tn_value *output = step->outputs.items[0];
    tn_type type = output->storage;
    tn_kernel kernel = tn_new_map_kernel(site, step, "scatter", BLOCK);
    tn_printer *p = kernel.printer;
    tn_begin_items(site, &kernel, tn_volume(p->ir, step->domain), step->body);
    tn_bind_row(p, step->domain, "item");
    const char *offset = tn_emit(p, step->offset);
    tn_line(p, "if (%s < 0) return;", offset);
    const char *update = tn_emit(p, step->body);
    tn_line(p, "%s *const target = %s + %s;", tn_c_storage(type), tn_buffer_name(p, output),
            offset);
    if (step->node->combine == TN_GIVEN) {
        tn_line(p, "*target = %s;", tn_to_storage(p, output, update));
    } else if (added_type(step)) {
        const char *added = tn_c_type(added_type(step));
        tn_line(p, "tn_atomic_add((%s *)target, (%s)%s);", added, added, update);
    } else {
        print_atomic_combine(p, step, "target", update);
    }
    tn_end_function(p);
    return kernel;
}
