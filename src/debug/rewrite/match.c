#include "debug/rewrite/match.h"

#include <stdlib.h>
#include <string.h>

typedef struct matcher {
    const tn_editor *e;
    const char *at;
    tn_match match;
} matcher;

static bool take(matcher *m, const char *text) {
    m->at += strspn(m->at, " ");
    if (strncmp(m->at, text, strlen(text)) != 0) return false;
    m->at += strlen(text);
    return true;
}

static int64_t take_integer(matcher *m) {
    char *end;
    int64_t value = strtoll(m->at, &end, 10);
    m->at = end;
    return value;
}

static bool match_type(matcher *m, const tn_onnx_node *node) {
    bool found = false;
    do {
        size_t length = strcspn(m->at, "|.(");
        found |= strlen(node->type) == length && !strncmp(node->type, m->at, length);
        m->at += length;
    } while (take(m, "|"));
    return found && !*node->domain;
}

static bool match_tensor(matcher *m, const char *name) {
    if (take(m, "$")) {
        const char **bound = &BOUND(m->match, *m->at++);
        if (*bound && strcmp(*bound, name) != 0) return false;
        *bound = name;
        if (!take(m, "=")) return true;
    }
    int64_t value;
    if (take(m, "#")) return tn_known_integer(m->e, name, &value) && value == take_integer(m);
    const tn_onnx_node *node = tn_producer(m->e, name);
    if (!node || !match_type(m, node) ||
        strcmp(tn_name_at(&node->outputs, take(m, ".") ? (int)take_integer(m) : 0), name) != 0)
        return false;
    TN_ASSERT(take(m, "("));
    for (int i = 0;; i++, take(m, ",")) {
        if (take(m, "...")) return take(m, ")");
        if (take(m, ")")) return i == node->inputs.count;
        if (i == node->inputs.count || !match_tensor(m, node->inputs.items[i])) return false;
    }
}

bool tn_match_pattern(const tn_editor *e, const char *name, const char *pattern, tn_match *match) {
    matcher m = {e, pattern, *match};
    if (!match_tensor(&m, name)) return false;
    *match = m.match;
    return true;
}
