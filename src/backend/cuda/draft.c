#include "backend/cuda/draft.h"

#include "backend/cuda/cue.h"

tn_kernel tn_begin_draft(const tn_step *step, const char *name, int threads) {
    tn_printer *p = tn_printer_create(step->outputs.items[0]->ir, TN_DIALECT_CUDA, step->wide);
    int slot = tn_spare_slot(p);
    tn_print(&p->text, "typedef unsigned %s tn_count;\n", step->wide ? "long long" : "int");
    tn_print(&p->text, "#define TN_THREADS %d\n", threads);
    tn_print(&p->text, "#define TN_WORKSPACE ((unsigned char *)args->slot[%d].pointer)\n", slot);
    return (tn_kernel){.name = name, .printer = p, .threads = threads, .workspace_slot = slot};
}

void tn_define_size(tn_kernel *kernel, const char *macro, tn_dim x) {
    const char *text = tn_symbolic_text(kernel->printer, x);
    tn_print(&kernel->printer->text, "#define %s ((tn_count)(%s))\n", macro, text);
}

void tn_define_passed_size(tn_kernel *kernel, const char *macro, tn_dim x) {
    tn_printer *p = kernel->printer;
    int slot = tn_spare_slot(p);
    p->signature.items[slot].expr = x;
    tn_print(&p->text, "#define %s ((tn_count)args->slot[%d].integer)\n", macro, slot);
}

void tn_define_function(tn_kernel *kernel, const char *name, tn_dim axis, tn_expr *x) {
    tn_printer *p = kernel->printer;
    tn_begin_function(p, "TN_DEVICE %s %s(const tn_arguments *args, tn_index at)",
                      tn_c_type(x->type), name);
    tn_bind(p, axis, "at");
    tn_line(p, "return %s;", tn_emit(p, x));
    tn_end_function(p);
}

void tn_define_load(tn_kernel *kernel, const char *name, tn_value *value) {
    tn_dim axis = tn_axis(0, tn_volume(value->ir, value->shape));
    tn_define_function(kernel, name, axis, tn_load_at(value, axis));
}

void tn_define_store(tn_kernel *kernel, const char *name, const tn_value *value) {
    tn_printer *p = kernel->printer;
    tn_begin_function(p, "TN_DEVICE void %s(const tn_arguments *args, tn_index at, %s x)", name,
                      tn_c_type(tn_compute_type(value->type)));
    const char *buffer = tn_buffer_name(p, value);
    tn_line(p, "%s[at] = %s;", buffer, tn_to_storage(p, value, "x"));
    tn_end_function(p);
}

void tn_define_combine(tn_kernel *kernel, tn_op combine, tn_type type) {
    tn_printer *p = kernel->printer;
    tn_print(&p->text, "typedef %s tn_element;\n", tn_c_type(type));
    tn_begin_function(p, "TN_DEVICE tn_element tn_combine(tn_element a, tn_element b)");
    tn_line(p, "return %s;",
            combine == TN_GIVEN ? "b" : tn_combine_text(p, combine, type, "a", "b"));
    tn_end_function(p);
}

void tn_define_next_weights(tn_kernel *kernel) {
    kernel->next_weights_slot = tn_spare_slot(kernel->printer);
    tn_spare_slot(kernel->printer);
    tn_print(&kernel->printer->text, "#define TN_NEXT_WEIGHTS %d\n", kernel->next_weights_slot);
}

void tn_define_course(tn_kernel *kernel) {
    kernel->course_slot = tn_spare_slot(kernel->printer);
    tn_print(&kernel->printer->text,
             "#define TN_IN_COURSE(i, count) "
             "(args->slot[%d].integer & %d ? (count) - 1 - (i) : (i))\n",
             kernel->course_slot, TN_BACKWARDS);
}

void tn_define_spent(tn_kernel *kernel, const char *macro, const tn_step *step,
                     const tn_value *value) {
    tn_print(&kernel->printer->text, "#define %s (args->slot[%d].integer & %u)\n", macro,
             kernel->course_slot, tn_spent_bit(step, value));
}

void tn_finish_draft(tn_kernel *kernel, const char *template, tn_candidate *candidate) {
    if (tn_is(kernel->grid[0], 0)) return;
    tn_print(&kernel->printer->text, "#include \"%s\"\n", template);
    TN_PUSH(kernel->printer->ir->arena, candidate->kernels, *kernel);
}

tn_dim tn_power_of_two(tn_dim x, int most) {
    tn_dim power = tn_size(x->ir, most);
    for (int smaller = most / 2; smaller >= 1; smaller /= 2)
        power = tn_select(tn_less_equal(x, tn_like(x, smaller)), tn_like(x, smaller), power);
    return power;
}
