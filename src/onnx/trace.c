// Finds the line of Python that made a node. Exporters leave one of two kinds of trace:
//
//     File "/app/modeling.py", line 212, in forward      Python's own, innermost frame last
//     /app/modeling.py(212): forward                     TorchScript's, innermost frame first
//
// Frames inside PyTorch say little (every Linear is the same line), so the model's own are
// preferred.
#include <string.h>

#include "base/text.h"
#include "onnx/read.h"

enum { LONGEST_PATH = 4096, MOST_DIGITS = 9 };

typedef struct frame {
    tn_bytes path;
    tn_bytes line;
    bool in_pytorch;
} frame;

static const uint8_t *find(const uint8_t *start, const uint8_t *end, const char *text) {
    return memmem(start, (size_t)(end - start), text, strlen(text));
}

static frame make_frame(const uint8_t *path, const uint8_t *path_end, const uint8_t *number,
                        const uint8_t *end) {
    size_t digits = 0;
    while (number + digits < end && number[digits] >= '0' && number[digits] <= '9') digits++;
    if (digits == 0 || digits > MOST_DIGITS || path_end - path > LONGEST_PATH) return (frame){0};
    const uint8_t *name = path_end;
    while (name > path && name[-1] != '/' && name[-1] != '\\') name--;
    return (frame){{name, (size_t)(path_end - name)},
                   {number, digits},
                   find(path, path_end, "/torch/") || find(path, path_end, "\\torch\\")};
}

static frame python_frame(const uint8_t *start, const uint8_t *end) {
    static const char before[] = "File \"", between[] = "\", line ";
    const uint8_t *opening = find(start, end, before);
    const uint8_t *path = opening ? opening + strlen(before) : end;
    const uint8_t *closing = find(path, end, between);
    return closing ? make_frame(path, closing, closing + strlen(between), end) : (frame){0};
}

static frame torchscript_frame(const uint8_t *start, const uint8_t *end) {
    const uint8_t *suffix = find(start, end, ".py(");
    return suffix ? make_frame(start, suffix + 3, suffix + 4, end) : (frame){0};
}

const char *tn_trace_source(tn_arena *arena, tn_bytes trace) {
    frame best = {0};
    for (size_t at = 0; at < trace.size;) {
        const uint8_t *start = trace.data + at, *end = memchr(start, '\n', trace.size - at);
        if (!end) end = trace.data + trace.size;
        at += (size_t)(end - start) + 1;
        frame next = python_frame(start, end);
        bool further_in = next.path.size != 0;
        if (!further_in) next = torchscript_frame(start, end);
        if (next.path.size && (!best.path.size ||
                               (next.in_pytorch == best.in_pytorch ? further_in : best.in_pytorch)))
            best = next;
    }
    if (!best.path.size) return "";
    return tn_format(arena, "%.*s:%.*s", (int)best.path.size, (const char *)best.path.data,
                     (int)best.line.size, (const char *)best.line.data);
}
