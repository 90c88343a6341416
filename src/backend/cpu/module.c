#include "backend/cpu/module.h"

#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/utsname.h>
#include <sys/wait.h>
#include <unistd.h>

typedef TN_VECTOR(const char *) words;

typedef struct loading {
    tn_arena *arena; // temporary
    tn_device *device;
    const tn_isa *isa;
    const char *source;
    const char *folder; // made when first needed
    void *handle;
} loading;

// Arithmetic keeps its order and its roundings; only errno and floating-point traps are given up.
static const char *const common_flags[] = {
    "-std=gnu11",
    "-O2",
    "-ftree-vectorize",
    "-fopenmp-simd",
    "-ffp-contract=off",
    "-fno-math-errno",
    "-fno-trapping-math",
    "-fno-strict-aliasing",
    "-fPIC",
    "-shared",
    "-s",
    "-pipe",
    "-w",
    NULL,
};

static void remove_path(void *path) {
    if (unlink(path) != 0) rmdir(path);
}

static const char *temporary_path(loading *l, const char *name) {
    if (!l->folder) {
        const char *parent = getenv("TMPDIR");
        if (!parent || !*parent) parent = "/tmp";
        char *folder = tn_format(l->arena, "%s/tenon-XXXXXX", parent);
        if (!mkdtemp(folder))
            tn_raise(TN_IO_ERROR,
                     "cannot make a folder in %s to compile kernels: %s\n  set TMPDIR to a folder "
                     "that can be written",
                     parent, strerror(errno));
        tn_defer(l->arena, remove_path, folder);
        l->folder = folder;
    }
    char *path = tn_format(l->arena, "%s/%s", l->folder, name);
    tn_defer(l->arena, remove_path, path);
    return path;
}

static const char *temporary_file(loading *l, const char *name, const void *data, size_t size) {
    const char *path = temporary_path(l, name);
    tn_output_file *file = tn_create_file(l->arena, path);
    tn_write_file(file, data, size);
    tn_commit_file(file, false);
    return path;
}

// ---- Compiling.

// Returns the command's wait status, or -1 if it cannot be started.
static int run_command(const char *const *command, const char *log) {
    posix_spawn_file_actions_t actions;
    posix_spawnattr_t attributes;
    sigset_t signals;
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_addopen(&actions, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
    posix_spawn_file_actions_addopen(&actions, STDOUT_FILENO, log, O_WRONLY | O_CREAT | O_TRUNC,
                                     0600);
    posix_spawn_file_actions_adddup2(&actions, STDOUT_FILENO, STDERR_FILENO);
    // The compiler waits for children of its own, whatever this program does with signals.
    posix_spawnattr_init(&attributes);
    sigemptyset(&signals);
    posix_spawnattr_setsigmask(&attributes, &signals);
    sigaddset(&signals, SIGCHLD);
    posix_spawnattr_setsigdefault(&attributes, &signals);
    posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSIGMASK | POSIX_SPAWN_SETSIGDEF);
    pid_t child;
    int error =
        posix_spawnp(&child, command[0], &actions, &attributes, (char *const *)command, environ);
    posix_spawn_file_actions_destroy(&actions);
    posix_spawnattr_destroy(&attributes);
    if (error) return -1;
    // A program that reaps its own children hides the status, and then the output has to tell.
    int status = 0;
    while (waitpid(child, &status, 0) < 0 && errno == EINTR) continue;
    return status;
}

// $CC may hold arguments too, as in "ccache gcc".
static words command_for(loading *l, const char *compiler, const char *source, const char *output) {
    words command = {0};
    char *rest = NULL;
    for (char *word = strtok_r(tn_format(l->arena, "%s", compiler), " \t", &rest); word;
         word = strtok_r(NULL, " \t", &rest))
        TN_PUSH(l->arena, command, word);
    const char *const *lists[] = {common_flags, l->isa->flags,
                                  (const char *[]){source, "-o", output, "-lm", NULL}};
    for (int i = 0; i < TN_COUNT(lists); i++)
        for (const char *const *word = lists[i]; *word; word++) TN_PUSH(l->arena, command, *word);
    TN_PUSH(l->arena, command, NULL);
    return command;
}

static const char *chosen_compiler(void) {
    const char *compiler = getenv("CC");
    return compiler && compiler[strspn(compiler, " \t")] ? compiler : NULL;
}

static tn_bytes compile(loading *l) {
    const char *source = temporary_file(l, "kernels.c", l->source, strlen(l->source));
    const char *output = temporary_path(l, "kernels.so"), *log = temporary_path(l, "log");
    const char *const chosen[] = {chosen_compiler(), NULL}, *const usual[] = {"cc", "gcc", "clang",
                                                                              NULL};
    for (const char *const *compiler = chosen[0] ? chosen : usual; *compiler; compiler++) {
        int status = run_command(command_for(l, *compiler, source, output).items, log);
        if (status == -1) continue;
        l->device->compiler_calls++;
        if (status == 0 && access(output, R_OK) == 0) return tn_map_file(l->arena, output);
        tn_bytes said = tn_map_file(l->arena, log);
        tn_raise(TN_UNAVAILABLE,
                 "the C compiler '%s' failed on the CPU's kernels\n%.*s\n  set CC to a working GCC "
                 "or Clang, or use the reference device",
                 *compiler, (int)tn_least((int64_t)said.size, 1500),
                 said.size ? (const char *)said.data : "");
    }
    tn_raise(TN_UNAVAILABLE,
             "the cpu device needs a C compiler, and cannot run %s\n  install GCC or Clang, name "
             "one in CC, or use the reference device",
             chosen[0] ? tn_format(l->arena, "'%s', which CC names", chosen[0])
                       : "cc, gcc or clang");
}

// The compiler counts by the name that it is asked for under, as its version cannot be had without
// it.
static tn_hash key_of(const loading *l) {
    struct utsname system = {0};
    uname(&system);
    tn_hash key = tn_hash_string(tn_hash_string((tn_hash){0}, system.machine), l->isa->name);
    key = tn_hash_string(key, chosen_compiler() ? chosen_compiler() : "");
    for (const char *const *flag = common_flags; *flag; flag++) key = tn_hash_string(key, *flag);
    for (const char *const *flag = l->isa->flags; *flag; flag++) key = tn_hash_string(key, *flag);
    return tn_hash_string(key, l->source);
}

// ---- Loading.

// dlopen takes two libraries with one path to be the same, and a descriptor's number comes round
// again. So the path also spells the file's inode number, in steps that lead nowhere.
static void *open_from_memory(tn_bytes code) {
    int descriptor = memfd_create("tenon-kernels", MFD_CLOEXEC);
    if (descriptor < 0) return NULL;
    void *handle = NULL;
    struct stat status;
    if (write(descriptor, code.data, code.size) == (ssize_t)code.size &&
        fstat(descriptor, &status) == 0) {
        char path[192] = "/proc/self/fd", *end = path + strlen(path);
        for (uint64_t bits = status.st_ino; bits; bits >>= 1)
            end = stpcpy(end, bits & 1 ? "/." : "//");
        (void)snprintf(end, (size_t)(path + sizeof(path) - end), "/%d", descriptor);
        handle = dlopen(path, RTLD_NOW | RTLD_LOCAL);
    }
    close(descriptor);
    return handle;
}

static void *open_code(loading *l, tn_bytes code) {
    void *handle = open_from_memory(code);
    return handle ? handle
                  : dlopen(temporary_file(l, "loaded.so", code.data, code.size),
                           RTLD_NOW | RTLD_LOCAL);
}

static void dump_source(const loading *l, tn_hash key) {
    const char *folder = getenv("TENON_DUMP");
    if (!folder || !*folder) return;
    uint64_t number;
    memcpy(&number, &key, sizeof number);
    tn_output_file *file = tn_create_file(
        l->arena, tn_format(l->arena, "%s/cpu-%016llx.c", folder, (unsigned long long)number));
    tn_write_file(file, l->source, strlen(l->source));
    tn_commit_file(file, false);
}

static void load(tn_arena *arena, void *argument) {
    loading *l = argument;
    l->arena = arena;
    tn_hash key = key_of(l);
    dump_source(l, key);
    tn_bytes code = tn_store_get(l->device->store, TN_BLOB_HOST_CODE, key);
    // Stored code may have been linked against a later C library than this machine's.
    if (code.data) l->handle = open_code(l, code);
    if (l->handle) return;
    code = compile(l);
    l->handle = open_code(l, code);
    if (!l->handle)
        tn_raise(TN_UNAVAILABLE, "cannot load the CPU's compiled kernels: %s", dlerror());
    tn_store_put(l->device->store, (tn_blob){TN_BLOB_HOST_CODE, key, code});
}

static void unload(void *handle) {
    dlclose(handle);
}

tn_module *tn_load_module(tn_arena *arena, tn_device *device, const tn_isa *isa,
                          const char *source) {
    loading l = {.device = device, .isa = isa, .source = source};
    tn_check(tn_with_arena(load, &l));
    tn_defer(arena, unload, l.handle);
    return l.handle;
}

void *tn_module_symbol(tn_module *module, const char *name) {
    void *symbol = dlsym(module, name);
    if (!symbol) tn_raise(TN_INTERNAL, "internal error: the compiled kernels lack %s", name);
    return symbol;
}
