// The twin's NVRTC: the host's compiler, run on the program as C++. A header in the twin's include
// folder takes the place of the program's own header of that name.
#include <errno.h>
#include <fcntl.h>
#include <ftw.h>
#include <limits.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include "api.h"

enum { NO_MEMORY = 1, COMPILATION_FAILED = 6, INTERNAL_ERROR = 11, MOST_OPTIONS = 32 };

typedef struct unit {
    char folder[PATH_MAX / 2];
} unit;

typedef struct path {
    char text[PATH_MAX];
} path;

static path join(const char *folder, const char *name) {
    path joined;
    snprintf(joined.text, sizeof joined.text, "%s/%s", folder, name);
    return joined;
}

static bool write_text(path to, const char *text) {
    FILE *file = fopen(to.text, "we");
    if (!file) return false;
    bool written = fputs(text, file) >= 0;
    return !fclose(file) && written;
}

static size_t file_size(path of) {
    struct stat facts;
    return stat(of.text, &facts) ? 0 : (size_t)facts.st_size;
}

static int read_whole(path from, char *bytes) {
    size_t size = file_size(from);
    FILE *file = fopen(from.text, "rbe");
    bool whole = file ? fread(bytes, 1, size, file) == size : !size;
    if (file) fclose(file);
    return whole ? 0 : INTERNAL_ERROR;
}

const char *nvrtcGetErrorString(int error) {
    if (error == COMPILATION_FAILED) return "NVRTC_ERROR_COMPILATION";
    return error ? "NVRTC_ERROR_INTERNAL_ERROR" : "NVRTC_SUCCESS";
}

int nvrtcCreateProgram(void **program, const char *source, const char *name, int header_count,
                       const char *const *headers, const char *const *header_names) {
    (void)name;
    unit *made = malloc(sizeof *made);
    if (!made) return NO_MEMORY;
    const char *temporary = getenv("TMPDIR");
    snprintf(made->folder, sizeof made->folder, "%s/tenon-twin-XXXXXX",
             temporary && *temporary ? temporary : "/tmp");
    if (!mkdtemp(made->folder)) {
        free(made);
        return INTERNAL_ERROR;
    }
    *program = made;
    bool written = write_text(join(made->folder, "kernel.cu"), source);
    for (int i = 0; written && i < header_count; i++)
        if (!file_size(join(TWIN_INCLUDE_FOLDER, header_names[i])))
            written = write_text(join(made->folder, header_names[i]), headers[i]);
    if (!written) nvrtcDestroyProgram(program);
    return written ? 0 : INTERNAL_ERROR;
}

static int remove_entry(const char *name, const struct stat *facts, int kind, struct FTW *walk) {
    (void)facts, (void)kind, (void)walk;
    return remove(name);
}

int nvrtcDestroyProgram(void **program) {
    unit *own = *program;
    if (own) nftw(own->folder, remove_entry, 4, FTW_DEPTH | FTW_PHYS);
    free(own);
    *program = NULL;
    return 0;
}

static bool run(const char *const *command, path log) {
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_addopen(&actions, STDERR_FILENO, log.text, O_WRONLY | O_CREAT, 0600);
    pid_t child;
    int error = posix_spawnp(&child, command[0], &actions, NULL, (char *const *)command, environ);
    posix_spawn_file_actions_destroy(&actions);
    if (error) return false;
    int status = -1;
    while (waitpid(child, &status, 0) < 0 && errno == EINTR) continue;
    return status == 0;
}

// Of NVRTC's options, only the macros apply.
int nvrtcCompileProgram(void *program, int option_count, const char *const *options) {
    const char *folder = ((unit *)program)->folder;
    path source = join(folder, "kernel.cu"), object = join(folder, "kernel.so");
    // clang-format off
    const char *command[32 + MOST_OPTIONS] = {
        TWIN_COMPILER, "-x", "c++", "-std=c++17", "-O1", "-w", "-pipe", "-shared", "-fPIC",
        "-fno-exceptions", "-fno-rtti", "-fno-strict-aliasing", "-fno-math-errno",
        "-ffp-contract=off", "-nostdinc++", "-U_GNU_SOURCE",
#ifdef TWIN_SANITIZE
        "-DTWIN_SANITIZE", "-g1", "-fsanitize=address,undefined", "-fno-sanitize-recover=all",
#else
        "-fsanitize=alignment", "-fno-sanitize-recover=all", "-nostdlib",
#endif
        "-I", TWIN_INCLUDE_FOLDER, source.text, "-o", object.text, "-lm", "-lc", "-lgcc"};
    // clang-format on
    int count = 0;
    while (command[count]) count++;
    for (int i = 0; i < option_count && i < MOST_OPTIONS; i++)
        if (!strncmp(options[i], "-D", 2)) command[count++] = options[i];
    return run(command, join(folder, "log")) ? 0 : COMPILATION_FAILED;
}

int nvrtcGetProgramLogSize(void *program, size_t *size) {
    *size = file_size(join(((unit *)program)->folder, "log")) + 1;
    return 0;
}

int nvrtcGetProgramLog(void *program, char *log) {
    path from = join(((unit *)program)->folder, "log");
    log[file_size(from)] = 0;
    return read_whole(from, log);
}

int nvrtcGetCUBINSize(void *program, size_t *size) {
    *size = sizeof(twin_image) + file_size(join(((unit *)program)->folder, "kernel.so"));
    return 0;
}

int nvrtcGetCUBIN(void *program, char *cubin) {
    path from = join(((unit *)program)->folder, "kernel.so");
    twin_image head = {TWIN_MAGIC, file_size(from)};
    memcpy(cubin, &head, sizeof head);
    return read_whole(from, cubin + sizeof head);
}
