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
    tn_arena *lasting;
    tn_module *modules;
    int count;
    const char *folder; // made when first needed
    int files;
} loading;

typedef struct compilation {
    tn_module *module;
    tn_hash key;
    const char *compiler, *output, *log;
    pid_t child; // 0 unless it is running
} compilation;

// Arithmetic keeps its order and its roundings; only errno and floating-point traps are given up.
static const char *const common_flags[] = {
    "-std=gnu11",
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

static const char *const *effort_flags(const tn_module *module) {
    static const char *const hasty[] = {"-Og", NULL}, *const full[] = {"-O2", "-ftree-vectorize",
                                                                       NULL};
    return module->hasty ? hasty : full;
}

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
    char *path = tn_format(l->arena, "%s/%d-%s", l->folder, l->files++, name);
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

// Returns 0 if the command cannot be started.
static pid_t start_command(const char *const *command, const char *log) {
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
    return error ? 0 : child;
}

// A program that reaps its own children hides the status, and then the output has to tell.
static int await_compiler(compilation *c) {
    int status = 0;
    while (c->child && waitpid(c->child, &status, 0) < 0 && errno == EINTR) continue;
    c->child = 0;
    return status;
}

static void abandon(void *c) {
    await_compiler(c);
}

// $CC may hold arguments too, as in "ccache gcc".
static words command_for(loading *l, const compilation *c, const char *source) {
    words command = {0};
    char *rest = NULL;
    for (char *word = strtok_r(tn_format(l->arena, "%s", c->compiler), " \t", &rest); word;
         word = strtok_r(NULL, " \t", &rest))
        TN_PUSH(l->arena, command, word);
    const char *const *lists[] = {common_flags, effort_flags(c->module), l->isa->flags,
                                  (const char *[]){source, "-o", c->output, "-lm", NULL}};
    for (int i = 0; i < TN_COUNT(lists); i++)
        for (const char *const *word = lists[i]; *word; word++) TN_PUSH(l->arena, command, *word);
    TN_PUSH(l->arena, command, NULL);
    return command;
}

static const char *chosen_compiler(void) {
    const char *compiler = getenv("CC");
    return compiler && compiler[strspn(compiler, " \t")] ? compiler : NULL;
}

static void start_compiler(loading *l, compilation *c) {
    const char *source =
        temporary_file(l, "kernels.c", c->module->source, strlen(c->module->source));
    c->output = temporary_path(l, "kernels.so");
    c->log = temporary_path(l, "log");
    tn_defer(l->arena, abandon, c);
    const char *const chosen[] = {chosen_compiler(), NULL};
    const char *const usual[] = {"cc", "gcc", "clang", NULL};
    for (const char *const *compiler = chosen[0] ? chosen : usual; *compiler; compiler++) {
        c->compiler = *compiler;
        c->child = start_command(command_for(l, c, source).items, c->log);
        if (c->child) return;
    }
    tn_raise(TN_UNAVAILABLE,
             "the cpu device needs a C compiler, and cannot run %s\n  install GCC or Clang, name "
             "one in CC, or use the reference device",
             chosen[0] ? tn_format(l->arena, "'%s', which CC names", chosen[0])
                       : "cc, gcc or clang");
}

static tn_bytes compiled_code(loading *l, compilation *c) {
    l->device->compiler_calls++;
    if (await_compiler(c) == 0 && access(c->output, R_OK) == 0)
        return tn_map_file(l->arena, c->output);
    tn_bytes said = tn_map_file(l->arena, c->log);
    tn_raise(TN_UNAVAILABLE,
             "the C compiler '%s' failed on the CPU's kernels\n%.*s\n  set CC to a working GCC "
             "or Clang, or use the reference device",
             c->compiler, (int)tn_least((int64_t)said.size, 1500),
             said.size ? (const char *)said.data : "");
}

// The compiler is left out, so that an engine's code serves a machine with another or with none.
static tn_hash key_of(const loading *l, const tn_module *module) {
    struct utsname system = {0};
    uname(&system);
    tn_hash key = tn_hash_string(tn_hash_string((tn_hash){0}, system.machine), l->isa->name);
    for (const char *const *flag = common_flags; *flag; flag++) key = tn_hash_string(key, *flag);
    for (const char *const *flag = l->isa->flags; *flag; flag++) key = tn_hash_string(key, *flag);
    return tn_hash_string(tn_hash_string(key, effort_flags(module)[0]), module->source);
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

static void dump_source(const loading *l, const char *source, tn_hash key) {
    const char *folder = getenv("TENON_DUMP");
    if (!folder || !*folder) return;
    mkdir(folder, 0777);
    uint64_t number;
    memcpy(&number, &key, sizeof number);
    tn_output_file *file = tn_create_file(
        l->arena, tn_format(l->arena, "%s/cpu-%016llx.c", folder, (unsigned long long)number));
    tn_write_file(file, source, strlen(source));
    tn_commit_file(file, false);
}

static void unload(void *handle) {
    dlclose(handle);
}

static bool open_module(loading *l, tn_module *module, tn_bytes code) {
    module->handle = open_code(l, code);
    if (module->handle) tn_defer(l->lasting, unload, module->handle);
    return module->handle;
}

static void load(tn_arena *arena, void *argument) {
    loading *l = argument;
    l->arena = arena;
    tn_store *store = l->device->store;
    const char *maker = chosen_compiler(); // by name, as its version cannot be had without it
    compilation *missing = TN_NEW(arena, compilation, l->count);
    int count = 0;
    for (tn_module *module = l->modules; module < l->modules + l->count; module++) {
        tn_hash key = key_of(l, module);
        dump_source(l, module->source, key);
        tn_bytes code = tn_store_get_made_by(store, TN_BLOB_HOST_CODE, key, maker);
        // Stored code may have been linked against a later C library than this machine's.
        if (!code.data || !open_module(l, module, code))
            missing[count++] = (compilation){.module = module, .key = key};
    }
    int at_once = tn_pool_size(l->device->pool);
    for (int i = 0; i < count; i++) {
        if (!missing[i].output) start_compiler(l, &missing[i]);
        for (int next = i + 1; next < count && next < i + at_once; next++)
            if (!missing[next].output) start_compiler(l, &missing[next]);
        tn_bytes code = compiled_code(l, &missing[i]);
        if (!open_module(l, missing[i].module, code))
            tn_raise(TN_UNAVAILABLE, "cannot load the CPU's compiled kernels: %s", dlerror());
        tn_store_put_made_by(store, (tn_blob){TN_BLOB_HOST_CODE, missing[i].key, code}, maker);
    }
}

void tn_load_modules(tn_arena *arena, tn_device *device, const tn_isa *isa, tn_module *modules,
                     int count) {
    loading l = {
        .device = device, .isa = isa, .lasting = arena, .modules = modules, .count = count};
    tn_check(tn_with_arena(load, &l));
}

void *tn_module_symbol(const tn_module *module, const char *name) {
    void *symbol = dlsym(module->handle, name);
    if (!symbol) tn_raise(TN_INTERNAL, "internal error: the compiled kernels lack %s", name);
    return symbol;
}
