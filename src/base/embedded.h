// The files under each templates folder, which the build compiles into the library as text.
#pragma once

typedef struct tn_embedded_file {
    const char *name; // without its folder
    const char *text;
} tn_embedded_file;

// Ends with a NULL name.
extern const tn_embedded_file tn_embedded_files[];

// Raises if there is no such file.
const char *tn_embedded(const char *name);
