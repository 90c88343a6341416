// The list of plugins. Entries are only ever added, at its head, so readers take no lock.
#include "ops/plugins.h"

#include <dlfcn.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

static _Atomic(const tn_plugin *) plugins;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

const tn_operator *tn_find_plugin(const tn_onnx_node *node) {
    for (const tn_plugin *p = plugins; p; p = p->next)
        if (!strcmp(p->definition.type, node->type) && !strcmp(p->definition.domain, node->domain))
            return &p->row;
    return NULL;
}

static tn_status insert(tn_plugin_operator given) {
    const tn_operator *taken =
        tn_find_operator(&(tn_onnx_node){.domain = given.domain, .type = given.type});
    if (taken && taken->lower == tn_lower_plugin) {
        const tn_plugin_operator *old = &((const tn_plugin *)taken)->definition;
        if (old->user == given.user && old->shape == given.shape && old->cpu == given.cpu &&
            old->cuda == given.cuda)
            return TN_OK;
    }
    if (taken)
        return tn_error(TN_INVALID_ARGUMENT, "%s defines the operator %s already",
                        taken->lower == tn_lower_plugin ? "another plugin" : "Tenon", given.type);

    tn_plugin *plugin = malloc(sizeof *plugin + strlen(given.domain) + strlen(given.type) + 2);
    if (!plugin) return tn_error(TN_OUT_OF_MEMORY, "out of host memory");
    char *domain = (char *)(plugin + 1), *type = stpcpy(domain, given.domain) + 1;
    memcpy(type, given.type, strlen(given.type) + 1);
    given.domain = domain;
    given.type = type;
    *plugin = (tn_plugin){{type, tn_lower_plugin, 0}, given, plugins};
    plugins = plugin;
    return TN_OK;
}

static void add(void *definition) {
    tn_plugin_operator given;
    tn_read_sized(&given, sizeof given, definition, "a plugin's operator");
    if (!given.type || !*given.type)
        tn_raise(TN_INVALID_ARGUMENT, "a plugin's operator has no type");
    if (!given.shape || (!given.cpu && !given.cuda))
        tn_raise(TN_INVALID_ARGUMENT,
                 "the plugin's operator %s needs a shape rule, and a cpu or a cuda function",
                 given.type);
    if (!given.domain || !strcmp(given.domain, "ai.onnx")) given.domain = "";
    pthread_mutex_lock(&lock);
    tn_status status = insert(given);
    pthread_mutex_unlock(&lock);
    tn_check(status);
}

tn_status tn_plugin_add(const tn_plugin_operator *definition) {
    return tn_protect(add, (void *)definition);
}

// A bare name is a file in the working folder, as any other path is, and not one to search for.
static void load(tn_arena *arena, void *argument) {
    const char *path = argument;
    void *library =
        dlopen(strchr(path, '/') ? path : tn_format(arena, "./%s", path), RTLD_NOW | RTLD_LOCAL);
    if (!library) tn_raise(TN_IO_ERROR, "cannot open the plugin %s: %s", path, dlerror());
    __typeof__(tn_plugin_operators) *operators = dlsym(library, "tn_plugin_operators");
    if (!operators) {
        dlclose(library);
        tn_raise(TN_INVALID_ARGUMENT,
                 "%s is no plugin for Tenon: it does not export tn_plugin_operators", path);
    }
    const tn_plugin_operator *definition;
    for (int i = 0; (definition = operators(i)); i++) {
        tn_status status = tn_plugin_add(definition);
        if (status != TN_OK) tn_error_note("in the plugin %s", path);
        tn_check(status);
    }
}

tn_status tn_plugin_load(const char *path) {
    if (!path) return tn_error(TN_INVALID_ARGUMENT, "the plugin's path is NULL");
    return tn_with_arena(load, (void *)path);
}
