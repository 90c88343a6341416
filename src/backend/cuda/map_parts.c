#include "backend/cuda/map_parts.h"

#include "backend/cuda/draft.h"
#include "ir/tensor.h"

tn_kernel tn_new_map_kernel(const tn_map_site *site, const tn_step *step, const char *name,
                            int threads) {
    if (site->bundle) return (tn_kernel){name, site->bundle, .threads = TN_BUNDLE_THREADS};
    tn_printer *p = tn_printer_create(step->body->ir, TN_DIALECT_CUDA, step->wide);
    return (tn_kernel){.name = name, .printer = p, .threads = threads};
}

void tn_begin_map_kernel(const tn_map_site *site, tn_kernel *kernel, int resident_blocks) {
    if (site->bundle) {
        tn_begin_function(kernel->printer,
                          "TN_DEVICE void tn_member_%d(const tn_arguments *args, tn_index block)",
                          site->member);
        return;
    }
    tn_define_course(kernel);
    tn_begin_function(kernel->printer, "TN_KERNEL(%d, %d)", kernel->threads, resident_blocks);
    tn_line(kernel->printer, "tn_release_next();");
    tn_line(kernel->printer, "const tn_index block = TN_IN_COURSE(blockIdx.x, gridDim.x);");
}

static bool find_light_ragged_reduce(void *found, tn_expr *x) {
    if (x->op == TN_REDUCE && !tn_is_symbolic(x->args[0]->args[0]) && tn_cost(x->args[1]) <= 64)
        *(bool *)found = true;
    return x->holds & TN_HAS_REDUCE;
}

// One that gathers ragged slices waits on memory, and needs many threads more than many registers.
void tn_begin_items(const tn_map_site *site, tn_kernel *kernel, tn_dim count, tn_expr *body) {
    bool gathers = false;
    tn_visit(body, find_light_ragged_reduce, &gathers);
    tn_printer *p = kernel->printer;
    kernel->grid[0] = tn_ceil_quotient(count, tn_size(p->ir, kernel->threads));
    kernel->can_share = !gathers;
    tn_begin_map_kernel(site, kernel, gathers ? 1024 / kernel->threads : 1);
    tn_line(p, "const tn_index item = block * %d + (tn_index)threadIdx.x;", kernel->threads);
    tn_line(p, "tn_wait_for_previous();");
    tn_line(p, "if (item >= %s) return;", tn_emit(p, count));
}

int tn_vector_width(const tn_step *step, tn_dim extent) {
    int bits = tn_type_bits(step->outputs.items[0]->storage);
    for (int i = 0; i < step->reads.count; i++) {
        const tn_value *value = step->reads.items[i];
        if (!value->fixed && tn_type_bits(value->storage) < bits)
            bits = tn_type_bits(value->storage);
    }
    int width = bits <= 16 ? 8 : 128 / bits;
    while (!tn_is_multiple(extent, width)) width /= 2;
    return width;
}

tn_dim tn_map_cycles(tn_dim elements, tn_expr *body) {
    enum { LANES = 128, ACCESS = 8 };
    return tn_quotient(tn_times(elements, tn_cost(body) + ACCESS), tn_size(elements->ir, LANES));
}

void tn_print_store(tn_printer *p, const tn_step *step, const tn_rows *rows, tn_lanes lanes,
                    const char *offset) {
    static const char *const names[] = {"result", "byproduct"};
    tn_value *const *outputs = step->outputs.items;
    tn_expr *bodies[] = {rows->body, rows->byproduct};
    const char *types[2];
    int count = rows->byproduct ? 2 : 1;
    for (int i = 0; i < count; i++) {
        types[i] = tn_format(p->ir->arena, "tn_vector<%s, %d>", tn_c_storage(outputs[i]->storage),
                             lanes.width);
        tn_line(p, "%s %s;", types[i], names[i]);
    }
    tn_open_lanes(p, lanes, bodies, count);
    for (int i = 0; i < count; i++)
        tn_line(p, "%s.at[lane] = %s;", names[i], tn_emit_stored(p, outputs[i], bodies[i]));
    tn_close(p);
    for (int i = 0; i < count; i++)
        tn_line(p, "*(%s *)(%s + %s) = %s;", types[i], tn_buffer_name(p, outputs[i]), offset,
                names[i]);
}

tn_lanes tn_bind_item(tn_printer *p, const tn_rows *rows, const char *name, tn_dim items,
                      int width) {
    tn_dim item = tn_axis(58, items), vectors = tn_quotient(rows->columns, tn_size(p->ir, width));
    tn_bind(p, item, name);
    tn_bind_row(p, rows->outer, tn_emit(p, tn_quotient(item, vectors)));
    return (tn_lanes){.axis = tn_axis(rows->outer.rank, rows->columns),
                      .first = tn_emit(p, tn_times(tn_remainder(item, vectors), width)),
                      .width = width};
}

void tn_print_exchange(tn_printer *p, tn_expr *x, const char *total, int threads, int apart) {
    const char *other = tn_new_name(p, "other");
    tn_open(p, "_Pragma(\"unroll\") for (int distance = %d; distance >= %d; distance /= 2)",
            threads / 2, apart);
    tn_line(p, "const %s %s = tn_shuffle_xor(%s, distance);", tn_c_type(x->type), other, total);
    tn_line(p, "%s = %s;", total, tn_combine_text(p, (tn_op)x->detail, x->type, total, other));
    tn_close(p);
}
