// Each step prints its functions under the same names, so that like steps print the same text. Each
// distinct text becomes a numbered section of a C file, in which TN_NAME adds the number to a name.
// A large model's sections are dealt into several files, which compile side by side.
#include <math.h>
#include <string.h>

#include "backend/cpu/attention.h"
#include "backend/cpu/callbacks.h"
#include "backend/cpu/depthwise.h"
#include "backend/cpu/elementwise.h"
#include "backend/cpu/module.h"
#include "backend/cpu/step_code.h"
#include "backend/cpu/winograd.h"
#include "backend/host/primitives.h"
#include "base/embedded.h"
#include "ir/spans.h"

typedef struct section {
    const char *text;
    int number;
    double work; // instructions, if it only runs while weights are prepared; else infinite
    const tn_module *module;
} section;

typedef TN_VECTOR(section *) sections;

typedef struct printed_step {
    tn_cpu_code *code;
    tn_printer *printer;
    bool has[TN_CPU_FUNCTIONS];
    section *section;
} printed_step;

static const char *new_function(printed_step *s, int function) {
    s->has[function] = true;
    return tn_format(s->printer->ir->arena, "TN_NAME(function%d)", function);
}

static void print_offsets(printed_step *s, const tn_step *step, int views) {
    for (int i = 0; i < views; i++) {
        tn_dim offset = step->views[i].offset;
        if (offset && s->code->takes_codes) offset = tn_quotient(offset, tn_like(offset, 4));
        if (offset && !tn_is(offset, 0))
            tn_print_cpu_offset(s->printer, new_function(s, TN_CPU_OFFSET + i), step, offset);
    }
}

static void print_map(const tn_isa *isa, printed_step *s, const tn_step *step) {
    s->code->units = tn_print_cpu_map(s->printer, new_function(s, TN_CPU_BODY), step, isa->lanes);
    s->code->elements = tn_volume(s->printer->ir, step->domain);
    s->code->cost = tn_cost(step->body);
}

// A group of a few filters would leave most of each vector idle.
static bool is_better_generated(const tn_step *step) {
    const tn_window *window = &step->node->window;
    if (step->primitive != TN_CONV_NODE || window->groups == 1) return false;
    if (!step->node->panel) return tn_hint(step->domain.at[2]) < 4 * window->groups;
    tn_cpu_conv conv = {.height.window = window->size[0],
                        .width = {.window = window->size[1],
                                  .stride = window->stride[1],
                                  .dilation = window->dilation[1]}};
    return !tn_suits_depthwise(&conv);
}

static const tn_value *find_residual(const tn_step *step) {
    tn_exprs loads = step->body ? tn_loads(step->body) : (tn_exprs){0};
    for (int i = 0; i < loads.count; i++) {
        tn_expr *load = loads.items[i];
        if (tn_type_bits(load->value->storage) == 32 &&
            load->args[0] == tn_flatten(load->ir, tn_axes(step->domain), step->domain))
            return load->value;
    }
    return NULL;
}

static const char *convolution_label(printed_step *s, const tn_step *step) {
    const tn_node *node = step->node;
    if (node->window.groups > 1)
        return node->panel ? "depthwise convolution" : "grouped convolution";
    if (!node->spread) return "direct convolution";
    size_t size = tn_winograd_scratch_size(tn_hint(node->inputs.items[0]->shape.at[3]));
    if (size > s->code->scratch_size) s->code->scratch_size = size;
    return "Winograd convolution";
}

static const char *print_product(const tn_isa *isa, printed_step *s, const tn_step *step) {
    if (is_better_generated(step)) {
        print_map(isa, s, tn_step_as_map(step));
        return "fused kernel";
    }
    if (step->body || step->outputs.items[0]->storage != tn_sum_type(step->node))
        tn_print_cpu_epilogue(s->printer, new_function(s, TN_CPU_BODY), step, isa->lanes);
    s->code->takes_codes = tn_multiplies_codes(step->node);
    s->code->residual = find_residual(step);
    s->code->scratch_size = tn_product_scratch_size();
    if (step->primitive == TN_CONV_NODE) return convolution_label(s, step);
    print_offsets(s, step, 2);
    if (step->node->packing.fixed_point) return "fixed-point matmul";
    return step->node->panel ? "packed matmul" : "matmul";
}

// They follow the workers' scratch.
static tn_dim bytes_of_records(const tn_step *step) {
    const tn_packing *packing = &step->node->packing;
    tn_dim groups = tn_quotient(step->depth, tn_like(step->depth, packing->group));
    return tn_times(tn_multiply(tn_span(groups->ir, step->domain, 0, 2), groups),
                    tn_fixed_record(packing) * (int64_t)sizeof(uint32_t));
}

// Returns the step's label.
static const char *print_step(const tn_isa *isa, printed_step *s, const tn_step *step) {
    switch (step->primitive) {
    case TN_MAP_NODE: print_map(isa, s, step); return "fused kernel";
    case TN_MATMUL_NODE:
    case TN_CONV_NODE: return print_product(isa, s, step);
    case TN_ATTENTION_NODE:
        if (step->body && step->body->op != TN_GIVEN)
            tn_print_cpu_score(s->printer, new_function(s, TN_CPU_BODY), step);
        if (step->body && tn_parts_of_score(step->body, step->domain).span)
            tn_print_cpu_span(s->printer, new_function(s, TN_CPU_SPAN), step);
        print_offsets(s, step, TN_COUNT(step->views));
        s->code->scratch_size =
            tn_attention_scratch_size(tn_hint(step->depth), tn_hint(step->width),
                                      step->node->relative[0] || step->node->relative[1]);
        return "attention";
    case TN_SCATTER_NODE:
        tn_print_cpu_scatter(s->printer, new_function(s, TN_CPU_BODY), step);
        s->code->units = s->code->elements = tn_size(s->printer->ir, 1);
        return "scatter";
    default: return tn_primitive_name(step->primitive);
    }
}

// ---- Sections and files ----

static section *add_section(tn_table *by_text, sections *all, const printed_step *s,
                            const tn_step *step) {
    const tn_printer *p = s->printer;
    tn_arena *arena = p->ir->arena;
    const char *text = tn_format(arena, "#define tn_index %s\n%s", p->wide ? "int64_t" : "int32_t",
                                 tn_text_string(&p->text));
    section *found = tn_name_get(by_text, text);
    if (!found) {
        found = TN_COPY(arena, section, &((section){.text = text, .number = all->count}), 1);
        tn_name_set(by_text, text, found);
        TN_PUSH(arena, *all, found);
    }
    bool once = step->primitive == TN_MAP_NODE && step->outputs.items[0]->fixed;
    found->work += once ? (double)tn_hint(s->code->elements) * (8 + s->code->cost) : INFINITY;
    return found;
}

enum { FILE_BYTES = 24 << 10, MOST_FILES = 16 };

// Adds files that hold the sections. How many depends on the text alone, so that stored code serves
// any count of threads.
static int deal(tn_arena *arena, sections own, bool hasty, tn_module *modules) {
    int64_t bytes = 0;
    for (int i = 0; i < own.count; i++) bytes += (int64_t)strlen(own.items[i]->text);
    int count =
        (int)tn_least(tn_least(1 + bytes / FILE_BYTES / (hasty ? 4 : 1), MOST_FILES), own.count);
    for (int file = 0; file < count; file++) {
        tn_text source = {.arena = arena};
        tn_print(&source, "%s\n%s", tn_embedded("scalar.h"), tn_embedded("cpu_prelude.h"));
        for (int i = file; i < own.count; i += count) {
            own.items[i]->module = &modules[file];
            tn_print(&source,
                     "\n#define TN_NAME(name) name##_%d\n%s#undef TN_NAME\n#undef tn_index\n",
                     own.items[i]->number, own.items[i]->text);
        }
        modules[file] = (tn_module){.source = source.bytes, .hasty = hasty};
    }
    return count;
}

static void load_sections(tn_device *device, tn_arena *arena, sections all) {
    // Optimising a section takes as long as this much work does, and a file costs as a few do.
    const double little = 4e7;
    enum { FEW = 4 };
    int small = 0;
    for (int i = 0; i < all.count; i++) small += all.items[i]->work < little;
    sections kinds[2] = {{0}};
    for (int i = 0; i < all.count; i++)
        TN_PUSH(arena, kinds[small >= FEW && all.items[i]->work < little], all.items[i]);
    tn_module *modules = TN_NEW(arena, tn_module, 2L * MOST_FILES);
    int count = deal(arena, kinds[0], false, modules);
    count += deal(arena, kinds[1], true, modules + count);
    tn_load_modules(arena, device, ((tn_cpu_device *)device)->isa, modules, count);
}

void tn_cpu_compile(tn_device *device, tn_ir *ir, tn_steps steps) {
    const tn_isa *isa = ((tn_cpu_device *)device)->isa;
    printed_step *printed = TN_NEW(ir->arena, printed_step, steps.count);
    tn_table by_text = {.arena = ir->arena};
    sections all = {0};
    for (int i = 0; i < steps.count; i++) {
        tn_step *step = steps.items[i];
        printed_step *s = &printed[i];
        step->code = s->code = TN_NEW(ir->arena, tn_cpu_code, 1);
        s->printer = tn_printer_create(ir, TN_DIALECT_C, step->wide);
        s->printer->converts_halves = isa->converts_halves;
        s->printer->permutes_bytes = isa->lanes == 16;
        step->label = print_step(isa, s, step);
        if (s->code->takes_codes) s->code->matrices = tn_choose_matrix_unit(isa);
        s->code->signature = s->printer->signature;
        step->workspace = tn_host_workspace(step);
        if (s->code->scratch_size)
            step->workspace =
                tn_size(ir, (int64_t)s->code->scratch_size * tn_pool_size(device->pool));
        if (step->node->packing.fixed_point)
            step->workspace = tn_add(step->workspace, bytes_of_records(step));
        if (s->printer->text.length) s->section = add_section(&by_text, &all, s, step);
    }
    load_sections(device, ir->arena, all);
    for (const printed_step *s = printed; s < printed + steps.count; s++)
        for (int i = 0; i < TN_CPU_FUNCTIONS; i++)
            if (s->has[i])
                s->code->functions[i] =
                    tn_module_symbol(s->section->module,
                                     tn_format(ir->arena, "function%d_%d", i, s->section->number));
}
