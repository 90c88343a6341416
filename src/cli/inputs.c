#include "inputs.h"

#include "report.h"
#include "tensors.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

// Rounding is expected of a float input, but not of one that holds indices or flags.
static bool check_whole_numbers(pool *memory, const tn_tensor *tensor, family wanted) {
    tn_tensor wide;
    if (!widen_tensor(memory, tensor, &wide)) return false;
    int64_t count = element_count(tensor);
    for (int64_t i = 0; i < count; i++) {
        double element = real_element(&wide, i);
        if (wanted == BOOLEANS && element != 0 && element != 1)
            return fail("element %" PRId64 " is %g, which is neither 0 nor 1", i, element);
        if (element != floor(element))
            return fail("element %" PRId64 " is %g, which is not a whole number", i, element);
    }
    return true;
}

static bool convert_elements(pool *memory, tn_tensor *tensor, tn_type type) {
    family from = family_of(tensor->type), to = family_of(type);
    if (element_count(tensor) == 0) return convert_tensor(memory, tensor, type, tensor);
    if (from == STRINGS || to == STRINGS) return fail("strings and numbers do not convert");
    if (from == COMPLEX_NUMBERS && to != COMPLEX_NUMBERS)
        return fail("the imaginary parts would be lost");
    bool whole = to == BOOLEANS || (to == INTEGERS && from == FLOATS);
    return (!whole || check_whole_numbers(memory, tensor, to)) &&
           convert_tensor(memory, tensor, type, tensor);
}

bool convert_to_port_type(pool *memory, const tn_port *port, value *input) {
    const char *wanted = tn_type_name(port->type), *found = NULL;
    for (int i = 0; i < input->count; i++) {
        tn_tensor *tensor = &input->tensors[i];
        if (tensor->type == port->type || port->type == TN_UNDEFINED) continue;
        found = tn_type_name(tensor->type);
        if (convert_elements(memory, tensor, port->type)) continue;
        const char *cause = pool_format(memory, "%s", failure_message());
        record_failure("input '%s' must be %s, and the %s given cannot be converted", port->name,
                       wanted, found);
        return fail_more("%s", cause);
    }
    if (found) note("input '%s' was converted from %s to %s", port->name, found, wanted);
    return true;
}

static bool bind_value(pool *memory, tn_context *context, const tn_port *port, value *input) {
    if (!convert_to_port_type(memory, port, input)) return false;
    if (port->kind == TN_TENSOR)
        return succeeded(tn_context_set_input(context, port->name, input->tensors));
    int count = input->given ? input->count : TN_ABSENT;
    return succeeded(tn_context_set_input_list(context, port->name, input->tensors, count));
}

static bool bind_values(const model *opened, const value_set *inputs) {
    const char *missing = quoted_port_names(inputs, true);
    if (*missing) {
        record_failure("missing input: %s", missing);
        return fail_more("the model's inputs are %s", quoted_port_names(inputs, false));
    }
    for (int i = 0; i < inputs->ports.count; i++)
        if (!bind_value(inputs->memory, opened->context, inputs->ports.items[i],
                        &inputs->values[i]))
            return false;
    return true;
}

bool bind_inputs(pool *memory, const model *opened, const char *const *sources, int count) {
    value_set inputs = empty_values(memory, "input", input_ports(memory, opened->engine));
    for (int i = 0; i < count; i++)
        if (!read_values(&inputs, sources[i])) return false;
    return bind_values(opened, &inputs);
}

bool bind_archived_inputs(pool *memory, const model *opened, bytes file) {
    value_set inputs = empty_values(memory, "input", input_ports(memory, opened->engine));
    return read_archived_values(&inputs, file) && bind_values(opened, &inputs);
}

// Draws a made-up input again, evenly from a range. For integers, both ends are included.
static bool draw_in_range(const arguments *given, const model *opened, named_pair range) {
    const tn_tensor *made;
    int count;
    if (!succeeded(tn_context_input(opened->context, range.name, &made, &count))) return false;
    if (count != 1 || family_of(made->type) == STRINGS || family_of(made->type) == COMPLEX_NUMBERS)
        return fail("--range is for tensors of real numbers, and '%s' is not one", range.name);
    bool whole = family_of(made->type) != FLOATS;
    double low = whole ? ceil(range.first) : range.first;
    double high = whole ? floor(range.second) : range.second;
    if (!(low <= high)) return fail("the --range of '%s' holds no value", range.name);

    int port = find_port(input_ports(given->memory, opened->engine), range.name);
    unsigned short state[] = {(unsigned short)port, (unsigned short)given->seed, given->seed >> 16};
    tn_tensor drawn = *made;
    double *values = pool_allocate(given->memory, element_count(made), sizeof *values);
    for (int64_t i = element_count(made); i--;) {
        double share = erand48(state);
        values[i] = whole ? low + floor(share * (high - low + 1)) : low + share * (high - low);
    }
    drawn.type = TN_FLOAT64;
    drawn.data = values;
    return (convert_tensor(given->memory, &drawn, made->type, &drawn) &&
            succeeded(tn_context_set_input(opened->context, range.name, &drawn))) ||
           fail_more("in the --range of '%s'", range.name);
}

bool bind_given_inputs(const arguments *given, const model *opened) {
    if (given->inputs.count && given->ranges.count)
        return fail("--range is for made-up inputs, and so does not go with --inputs");
    if (given->inputs.count)
        return bind_inputs(given->memory, opened, given->inputs.items, given->inputs.count);
    if (tn_engine_input_count(opened->engine)) note("no --inputs were given, so they are made up");
    // Of several sets of sizes, the first.
    int count = 0;
    for (; count < given->shapes.count; count++) {
        bool repeated = false;
        for (int i = 0; i < count; i++)
            repeated |= strcmp(given->shapes.items[i].name, given->shapes.items[count].name) == 0;
        if (repeated) break;
    }
    bool bound = succeeded(
        tn_context_invent_inputs(opened->context, given->shapes.items, count, given->seed));
    for (int i = 0; i < given->ranges.count && bound; i++)
        bound = draw_in_range(given, opened, given->ranges.items[i]);
    return bound;
}
