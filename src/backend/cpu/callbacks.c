#include "backend/cpu/callbacks.h"

#include "backend/cpu/stages.h"
#include "ir/spans.h"

enum { STAGED_COLUMNS = 256 };

void tn_print_cpu_offset(tn_printer *p, const char *name, const tn_step *step, tn_dim offset) {
    tn_begin_function(p, "int64_t %s(const tn_arguments *args, int64_t batch)", name);
    tn_bind(p, tn_axis(0, step->domain.at[0]), "(tn_index)batch");
    tn_line(p, "return %s;", tn_emit(p, offset));
    tn_end_function(p);
}

// Begins a function over a block of a three-axis domain, and opens its loop over rows.
static void open_rows(tn_printer *p, const char *name, const tn_step *step, tn_expr *body) {
    tn_dims axes = tn_axes(step->domain);
    tn_begin_function(p,
                      "void %s(const tn_arguments *args, int64_t batch, int64_t first_row, "
                      "int64_t rows, int64_t first_column, int64_t columns, float *block, "
                      "int64_t stride)",
                      name);
    tn_bind(p, axes.at[0], "(tn_index)batch");
    tn_hoist(p, body, TN_AXIS_BIT(1) | TN_AXIS_BIT(2) | TN_GIVEN_BIT);
    tn_open(p, "for (tn_index row = first_row; row < first_row + rows; row++, block += stride)");
    tn_bind(p, axes.at[1], "row");
    tn_hoist(p, body, TN_AXIS_BIT(2) | TN_GIVEN_BIT);
}

// What divides the count of a block's columns. Blocks are cut between panels.
static int column_alignment(const tn_step *step) {
    int whole = step->primitive == TN_ATTENTION_NODE ? 64 : step->node->panel;
    while (whole > 1 && !tn_is_multiple(step->domain.at[2], whole)) whole /= 2;
    return whole ? whole : 1;
}

// Told what divides the count, the compiler leaves out the loops for a remainder.
static const char *column_count(tn_printer *p, const tn_step *step) {
    tn_dim columns = step->domain.at[2];
    int64_t known, panel = step->primitive == TN_ATTENTION_NODE ? 64 : step->node->panel;
    if (tn_known(columns, &known) && known <= panel) return tn_symbolic_text(p, columns);
    return tn_format(p->ir->arena, "((tn_index)columns & -%d)", column_alignment(step));
}

// Opens the loop over a row, and returns the body's value at block[i].
static const char *open_columns(tn_printer *p, const tn_step *step, tn_expr *body) {
    tn_open(p, "TN_INDEPENDENT for (tn_index i = 0; i < %s; i++)", column_count(p, step));
    tn_line(p, "const tn_index column = (tn_index)first_column + i;");
    tn_type type = tn_sum_type(step->node);
    tn_line(p, type == TN_INT32 ? "const int given = (int)tn_float_to_float32(block[i]);"
                                : "const float given = block[i];");
    tn_bind(p, tn_axis(2, step->domain.at[2]), "column");
    tn_bind(p, tn_given(p->ir, type), "given");
    return tn_emit(p, body);
}

static void close_block(tn_printer *p) {
    tn_close(p);
    tn_close(p);
    tn_end_function(p);
}

static void print_staged_row(tn_printer *p, const tn_step *step, tn_stages *stages, tn_expr *body) {
    const tn_value *output = step->outputs.items[0];
    tn_type type = tn_sum_type(step->node);
    const char *columns = column_count(p, step);
    tn_open(p, "for (int done = 0; done < %s; done += %d)", columns, STAGED_COLUMNS);
    tn_line(p, "const int left = %s - done, count = left < %d ? left : %d;", columns,
            STAGED_COLUMNS, STAGED_COLUMNS);
    tn_line(p, "const tn_index column = (tn_index)first_column + done;");
    stages->lanes.first = "column";
    stages->lanes.count = tn_format(p->ir->arena, "(count & -%d)", column_alignment(step));
    tn_bind(p, tn_given(p->ir, type),
            type == TN_INT32 ? "((int)tn_float_to_float32(block[done + lane]))"
                             : "block[done + lane]");
    tn_open_stages(p, stages, &body, 1, output);
    tn_close_stages(p, stages, body, output, "target + done");
}

void tn_print_cpu_epilogue(tn_printer *p, const char *name, const tn_step *step, int lanes) {
    const tn_value *output = step->outputs.items[0];
    tn_expr *body = step->body ? step->body : tn_given(p->ir, tn_sum_type(step->node));
    open_rows(p, name, step, body);
    tn_line(p, "%s *target = %s + (batch * %s + row) * %s + first_column;",
            tn_c_storage(output->storage), tn_buffer_name(p, output),
            tn_symbolic_text(p, step->domain.at[1]), tn_symbolic_text(p, step->domain.at[2]));
    tn_stages stages = {.lanes = {.axis = tn_axis(2, step->domain.at[2]), .width = STAGED_COLUMNS},
                        .whole = column_alignment(step) >= 2 * lanes};
    if (tn_needs_stages(p, &stages, body, output) || tn_stages_halves(p, &stages, body, output))
        print_staged_row(p, step, &stages, body);
    else
        tn_line(p, "target[i] = %s;", tn_to_storage(p, output, open_columns(p, step, body)));
    close_block(p);
}

static void print_scores(tn_printer *p, const tn_step *step, tn_expr *score) {
    tn_hoist(p, score, TN_AXIS_BIT(2) | TN_GIVEN_BIT);
    tn_line(p, "block[i] = %s;", open_columns(p, step, score));
    tn_close(p);
}

// What lies outside a span is left for the caller to hide.
void tn_print_cpu_score(tn_printer *p, const char *name, const tn_step *step) {
    tn_spanned parts = tn_parts_of_score(step->body, step->domain);
    open_rows(p, name, step, parts.plain);
    if (parts.span) {
        tn_open(p, "if (%s < 0)", tn_emit(p, parts.span));
        print_scores(p, step, parts.masked);
        tn_line(p, "continue;");
        tn_close(p);
    }
    print_scores(p, step, parts.plain);
    tn_close(p);
    tn_end_function(p);
}

void tn_print_cpu_span(tn_printer *p, const char *name, const tn_step *step) {
    tn_dims axes = tn_axes(step->domain);
    tn_begin_function(p, "int64_t %s(const tn_arguments *args, int64_t batch, int64_t row)", name);
    tn_bind(p, axes.at[0], "(tn_index)batch");
    tn_bind(p, axes.at[1], "(tn_index)row");
    tn_line(p, "return %s;", tn_emit(p, tn_parts_of_score(step->body, step->domain).span));
    tn_end_function(p);
}

void tn_print_cpu_scatter(tn_printer *p, const char *name, const tn_step *step) {
    const tn_value *output = step->outputs.items[0];
    tn_begin_function(p, "void %s(const tn_arguments *args, int64_t first, int64_t end)", name);
    const char *buffer = tn_buffer_name(p, output);
    for (int axis = 0; axis < step->domain.rank; axis++) {
        tn_hoist(p, step->offset, ~(TN_AXIS_BIT(axis) - 1));
        const char *i = tn_new_name(p, "i");
        tn_open(p, "for (tn_index %s = 0; %s < %s; %s++)", i, i,
                tn_symbolic_text(p, step->domain.at[axis]), i);
        tn_bind(p, tn_axis(axis, step->domain.at[axis]), i);
    }
    const char *offset = tn_emit(p, step->offset);
    const char *element = tn_format(p->ir->arena, "%s[%s]", buffer, offset);
    tn_open(p, "if (%s >= 0)", offset);
    const char *update = tn_emit(p, step->body);
    if (step->node->combine != TN_GIVEN)
        update = tn_combine_text(p, step->node->combine, step->body->type,
                                 tn_from_storage(p, output->storage, element), update);
    tn_line(p, "%s = %s;", element, tn_to_storage(p, output, update));
    for (int scope = 0; scope <= step->domain.rank; scope++) tn_close(p);
    tn_end_function(p);
}
