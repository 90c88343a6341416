#include "arrays.h"

#include <string.h>

#include "cli/inputs.h"
#include "cli/npy.h"
#include "cli/report.h"
#include "cli/tensors.h"

enum { KINDS = TN_OPTIONAL_SEQUENCE + 1, MOST_TENSORS = 8, MOST_ELEMENTS = 1024 };

value_set some_ports(pool *memory, tn_kind kind, unsigned choice) {
    static const char *const names[KINDS] = {"x", "y", "a", "b"};
    set_verbosity(QUIET);
    port_list ports = {0};
    for (int i = 0; i < KINDS; i++) {
        tn_port *port = pool_allocate(memory, 1, sizeof *port);
        *port = (tn_port){.name = names[i],
                          .kind = (kind + i) % KINDS,
                          .type = (choice + i) % (TN_FLOAT6_E3M2 + 1),
                          .rank = -1};
        APPEND(memory, ports.items, ports.count, port);
    }
    return empty_values(memory, "input", ports);
}

static void write_and_read(pool *memory, const tn_tensor *tensor) {
    bytes header, body;
    EXPECT(format_npy(memory, "x", tensor, &header, &body));
    uint8_t *file = pool_allocate(memory, header.size + body.size, 1);
    memcpy(mempcpy(file, header.data, header.size), body.data, body.size);
    npy_array again;
    EXPECT(parse_npy(memory, (bytes){file, header.size + body.size}, &again));
    EXPECT(again.tensor.rank == tensor->rank);
    EXPECT(!memcmp(again.tensor.shape, tensor->shape, tensor->rank * sizeof(int64_t)));
    if (again.tensor.type == tensor->type && tensor->type != TN_STRING && tensor->type != TN_BOOL)
        EXPECT(!memcmp(again.tensor.data, body.data, body.size));
}

void use_values(const value_set *set) {
    for (int i = 0; i < set->ports.count; i++)
        for (int k = 0; k < set->values[i].count && k < MOST_TENSORS; k++) {
            value one = {true, 1, &set->values[i].tensors[k]};
            if (element_count(one.tensors) > MOST_ELEMENTS) continue;
            write_and_read(set->memory, one.tensors);
            if (convert_to_port_type(set->memory, set->ports.items[i], &one))
                write_and_read(set->memory, one.tensors);
        }
}
