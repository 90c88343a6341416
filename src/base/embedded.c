#include "base/embedded.h"

#include <string.h>

#include "base/error.h"

const char *tn_embedded(const char *name) {
    for (const tn_embedded_file *file = tn_embedded_files; file->name; file++)
        if (strcmp(file->name, name) == 0) return file->text;
    tn_raise(TN_INTERNAL, "internal error: no embedded file is named %s", name);
}
