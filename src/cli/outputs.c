#include "outputs.h"

#include "npy.h"
#include "report.h"
#include "tensors.h"
#include "zip.h"

#include <inttypes.h>
#include <math.h>
#include <string.h>

typedef struct named_tensor {
    const char *name;
    tn_tensor tensor;
} named_tensor;

// One output, as tensors whose names differ from those of all other outputs.
typedef struct flat_output {
    named_tensor *items;
    int count; // or TN_ABSENT
} flat_output;

static bool flatten_output(pool *memory, const model *opened, port_list ports, int index,
                           flat_output *flat) {
    const tn_port *port = ports.items[index];
    const tn_tensor *tensors;
    if (!succeeded(tn_context_read_output(opened->context, port->name, &tensors, &flat->count)))
        return false;
    flat->items = pool_allocate(memory, flat->count > 0 ? flat->count : 0, sizeof(named_tensor));
    for (int i = 0; i < flat->count; i++) {
        const char *name = port->name;
        if (holds_sequence(port)) {
            name = pool_format(memory, "%s/%d", name, i);
            while (find_port(ports, name) >= 0) {
                name = pool_format(memory, "%s_", name);
                note("element %d of '%s' is called '%s', as another output has its name", i,
                     port->name, name);
            }
        }
        flat->items[i] = (named_tensor){name, tensors[i]};
    }
    return true;
}

// ---- Saving ----

static bool save_tensor(zip_writer *writer, const char *name, const tn_tensor *tensor) {
    pool scratch = {0};
    bytes parts[2];
    bool saved = format_npy(&scratch, name, tensor, &parts[0], &parts[1]) &&
                 write_zip_member(writer, pool_format(writer->memory, "%s.npy", name), parts, 2);
    pool_release(&scratch);
    return saved;
}

static bool save_members(zip_writer *writer, const model *opened) {
    port_list ports = output_ports(writer->memory, opened->engine);
    for (int i = 0; i < ports.count; i++) {
        const char *name = ports.items[i]->name;
        if (find_port(ports, name) != i) continue;
        flat_output flat;
        if (!flatten_output(writer->memory, opened, ports, i, &flat)) return false;
        if (flat.count == TN_ABSENT) note("'%s' is an empty optional, and is left out", name);
        tn_tensor empty = {.type = TN_FLOAT32, .rank = 1, .shape = (const int64_t[]){0}};
        if (flat.count == 0 && !save_tensor(writer, name, &empty)) return false;
        for (int j = 0; j < flat.count; j++)
            if (!save_tensor(writer, flat.items[j].name, &flat.items[j].tensor)) return false;
    }
    finish_zip(writer);
    return true;
}

bool save_outputs(pool *memory, const model *opened, const char *path) {
    output_file file;
    if (!create_file(memory, path, &file)) return false;
    zip_writer writer = {.memory = memory, .stream = file.stream};
    if (save_members(&writer, opened)) return commit_file(&file);
    abandon_file(&file);
    return false;
}

// ---- Summaries ----

enum { SHOWN_ELEMENTS = 8, SHOWN_TENSORS = 8, SHOWN_DIGITS = 6 };

static void print_range(const tn_tensor *wide) {
    int64_t count = element_count(wide), finite = 0, nans = 0;
    double least = INFINITY, most = -INFINITY, sum = 0;
    for (int64_t i = 0; i < count; i++) {
        double element = real_element(wide, i);
        nans += isnan(element) != 0;
        if (!isfinite(element)) continue;
        finite++;
        least = fmin(least, element);
        most = fmax(most, element);
        sum += element;
    }
    if (finite)
        printf("  min %g, max %g, mean %g", least, most, sum / (double)finite);
    else
        printf("  nothing finite");
    if (nans) printf("; %" PRId64 " NaN", nans);
    if (count > finite + nans) printf("; %" PRId64 " infinite", count - finite - nans);
    putchar('\n');
}

static bool summarize_tensor(const named_tensor *output) {
    printf("%s: ", output->name);
    print_type(stdout, &output->tensor);
    putchar('\n');
    pool scratch = {0};
    tn_tensor wide;
    bool widened = widen_tensor(&scratch, &output->tensor, &wide);
    int64_t count = element_count(&output->tensor);
    if (widened && count) {
        for (int i = 0; i < count && i < SHOWN_ELEMENTS; i++) {
            fputs(i ? ", " : "  ", stdout);
            print_element(stdout, &wide, i, SHOWN_DIGITS);
        }
        puts(count > SHOWN_ELEMENTS ? ", ..." : "");
        if (count > SHOWN_ELEMENTS && wide.type != TN_STRING && wide.type != TN_COMPLEX128)
            print_range(&wide);
    }
    pool_release(&scratch);
    return widened;
}

bool summarize_outputs(pool *memory, const model *opened) {
    port_list ports = output_ports(memory, opened->engine);
    for (int i = 0; i < ports.count; i++) {
        const tn_port *port = ports.items[i];
        flat_output flat;
        if (!flatten_output(memory, opened, ports, i, &flat)) return false;
        if (flat.count == TN_ABSENT)
            printf("%s: an empty optional\n", port->name);
        else if (holds_sequence(port))
            printf("%s: a sequence of %d\n", port->name, flat.count);
        for (int j = 0; j < flat.count && j < SHOWN_TENSORS; j++)
            if (!summarize_tensor(&flat.items[j])) return false;
        if (flat.count > SHOWN_TENSORS) puts("...");
    }
    return true;
}
