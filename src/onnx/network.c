// A network's life, and lookups in it.
#include "onnx/network.h"

#include <stdlib.h>
#include <string.h>

#include "base/hash.h"

tn_network *tn_network_new(void) {
    tn_network *network = calloc(1, sizeof(*network));
    if (!network) tn_raise(TN_OUT_OF_MEMORY, "out of host memory");
    atomic_init(&network->references, 1);
    network->producer = "";
    network->graph.name = "";
    return network;
}

tn_network *tn_network_retain(tn_network *network) {
    atomic_fetch_add(&network->references, 1);
    return network;
}

void tn_network_destroy(tn_network *network) {
    if (!network || atomic_fetch_sub(&network->references, 1) != 1) return;
    tn_arena_release(&network->arena);
    free(network);
}

// Of several imports of one domain, ONNX takes the highest.
int tn_opset_version(const tn_onnx_opsets *opsets, const char *domain) {
    int version = 0;
    for (int i = 0; i < opsets->count; i++)
        if (opsets->items[i].version > version && strcmp(opsets->items[i].domain, domain) == 0)
            version = opsets->items[i].version;
    return version;
}

const tn_onnx_map *tn_map_of_part(const tn_onnx_graph *graph, const char *name) {
    for (int i = 0; i < graph->maps.count; i++) {
        const tn_onnx_map *map = &graph->maps.items[i];
        if (!strcmp(map->keys, name) || !strcmp(map->values, name)) return map;
    }
    return NULL;
}

static tn_hash function_key(const char *domain, const char *name, const char *overload) {
    return tn_hash_string(tn_hash_string(tn_hash_string((tn_hash){0}, domain), name), overload);
}

void tn_index_functions(tn_network *network) {
    tn_table *index = &network->function_index;
    *index = (tn_table){.arena = &network->arena};
    for (int i = 0; i < network->functions.count; i++) {
        const tn_onnx_function *function = &network->functions.items[i];
        tn_hash key = function_key(function->domain, function->name, function->overload);
        if (tn_table_get(index, &key, sizeof(key)))
            tn_raise(TN_INVALID_MODEL, "function %s of domain \"%s\" is defined twice",
                     function->name, function->domain);
        tn_table_set(index, &key, sizeof(key), function);
    }
}

const tn_onnx_function *tn_find_function(const tn_network *network, const tn_onnx_node *node) {
    if (network->function_index.count == 0) return NULL;
    tn_hash key = function_key(node->domain, node->type, node->overload);
    return tn_table_get(&network->function_index, &key, sizeof(key));
}
