// The host twin must notice the faults that it exists to find.
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

#include "backend/cuda/api/driver.h"
#include "backend/cuda/api/nvrtc.h"

enum { BLOCKS = 2, THREADS = 64, INVALID_VALUE = 1, LAUNCH_FAILED = 719 };

static tn_driver_api driver;
static tn_nvrtc_api nvrtc;
static void *stream;

static int open_twin(void **state) {
    (void)state;
    void *library = dlopen(TENON_BUILD_FOLDER "/libtenon_twin.so", RTLD_NOW), *context;
    assert_non_null(library);
#define DRIVER(result, name, ...) assert_non_null(*(void **)&driver.name = dlsym(library, #name));
#define NVRTC(result, name, ...) assert_non_null(*(void **)&nvrtc.name = dlsym(library, #name));
    TN_DRIVER_FUNCTIONS(DRIVER)
    TN_NVRTC_FUNCTIONS(NVRTC)
    return driver.cuInit(0) || driver.cuDevicePrimaryCtxRetain(&context, 0) ||
           driver.cuCtxPushCurrent_v2(context) || driver.cuStreamCreate(&stream, 0);
}

// The body sees `t`, its thread's number; `out`, its block's integers; and `shared`, as many more.
static void *compile(const char *body) {
    char source[2048];
    snprintf(source, sizeof source,
             "#define TN_NAME trial\n#include \"warp.cuh\"\nstruct tn_arguments { int *out; };\n"
             "TN_KERNEL(64, 1) { int t = threadIdx.x, *out = args->out + 64 * blockIdx.x,\n"
             "*shared = (int *)tn_shared(); %s }",
             body);
    void *program, *module, *function;
    size_t size;
    assert_int_equal(nvrtc.nvrtcCreateProgram(&program, source, "trial", 0, NULL, NULL), 0);
    assert_int_equal(nvrtc.nvrtcCompileProgram(program, 0, NULL), 0);
    assert_int_equal(nvrtc.nvrtcGetCUBINSize(program, &size), 0);
    char *cubin = malloc(size);
    assert_int_equal(nvrtc.nvrtcGetCUBIN(program, cubin), 0);
    nvrtc.nvrtcDestroyProgram(&program);
    assert_int_equal(driver.cuModuleLoadData(&module, cubin), 0);
    free(cubin);
    assert_int_equal(driver.cuModuleGetFunction(&function, module, "trial"), 0);
    return function;
}

static int *new_integers(void) {
    void *memory;
    assert_int_equal(driver.cuMemAlloc_v2(&memory, sizeof(int[BLOCKS][THREADS])), 0);
    return memory;
}

static int launch(void *function, int *out, unsigned shared_bytes) {
    tn_launch_config config = {{BLOCKS, 1, 1}, {THREADS, 1, 1}, shared_bytes, .stream = stream};
    return driver.cuLaunchKernelEx(&config, function, (void *[]){(void *)&out}, NULL);
}

// How many threads did not get the number of the thread opposite.
static int wrong_results(const char *body) {
    int *out = new_integers(), wrong = 0;
    void *function = compile(body);
    assert_int_equal(launch(function, out, sizeof(int[THREADS])), 0);
    for (int i = 0; i < BLOCKS * THREADS; i++) wrong += out[i] != THREADS - 1 - i % THREADS;
    driver.cuMemFree_v2(out);
    driver.cuModuleUnload(function);
    return wrong;
}

// In a child, since a fault ends the context, or under a sanitizer the process.
static void assert_faults(const char *body) {
    void *function = compile(body);
    pid_t child = fork();
    if (!child) _exit(launch(function, new_integers(), sizeof(int[THREADS])) == LAUNCH_FAILED);
    int status;
    assert_int_equal(waitpid(child, &status, 0), child);
    assert_int_not_equal(status, 0);
    driver.cuModuleUnload(function);
}

static void a_missing_barrier_shows(void **state) {
    (void)state;
    assert_int_equal(wrong_results("shared[t] = t; tn_barrier(); out[t] = shared[63 - t];"), 0);
    assert_int_equal(wrong_results("shared[t] = t; tn_warp_barrier(); out[t] = shared[63 - t];"),
                     THREADS);
}

#define COPY                                                                                       \
    "out[t] = t; tn_barrier(); if (t < 16) tn_copy_async(shared + 4 * t, out + 4 * t, true);"      \
    "tn_commit_copies();"

static void a_copy_lands_only_at_its_wait(void **state) {
    (void)state;
    assert_int_equal(
        wrong_results(COPY "tn_wait_for_copies<0>(); tn_barrier(); out[t] = shared[63 - t];"), 0);
    assert_int_equal(
        wrong_results(COPY "tn_wait_for_copies<1>(); tn_barrier(); out[t] = shared[63 - t];"),
        BLOCKS * THREADS);
}

static void lanes_exchange_values(void **state) {
    (void)state;
    assert_int_equal(wrong_results("out[t] = (int)tn_shuffle_xor((double)t, 31) % 32 +"
                                   "__popc(tn_ballot(t < 32));"),
                     0);
}

static void faults_end_the_launch(void **state) {
    (void)state;
    assert_faults("if (t == 5) tn_barrier(); else tn_warp_barrier();");
    assert_faults("*(int4 *)shared = *(int4 *)(out + (t == 9));");
    assert_faults("shared[t + 1] = 0;");
    assert_faults("unsigned r[4]; if (t != 3) tn_load_matrices(r, shared);");
}

static void shared_memory_must_be_asked_for(void **state) {
    (void)state;
    void *function = compile("");
    assert_int_equal(launch(function, NULL, 50 << 10), INVALID_VALUE);
    driver.cuFuncSetAttribute(function, TN_CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                              50 << 10);
    assert_int_equal(launch(function, NULL, 50 << 10), 0);
    driver.cuModuleUnload(function);
}

static void *capture(void *function, int *out) {
    void *graph;
    assert_int_equal(driver.cuStreamBeginCapture_v2(stream, TN_CU_STREAM_CAPTURE_MODE_RELAXED), 0);
    assert_int_equal(launch(function, out, 0), 0);
    assert_int_equal(driver.cuStreamEndCapture(stream, &graph), 0);
    return graph;
}

static void a_graph_replays_and_updates(void **state) {
    (void)state;
    int *first = new_integers(), *second = new_integers();
    void *function = compile("out[t] += 10;"), *executable;
    void *graphs[] = {capture(function, first), capture(function, second)};
    assert_int_equal(driver.cuGraphInstantiateWithFlags(&executable, graphs[0], 0), 0);
    driver.cuGraphLaunch(executable, stream);
    driver.cuGraphLaunch(executable, stream);
    assert_int_equal(driver.cuGraphExecUpdate_v2(executable, graphs[1], &(tn_graph_update){0}), 0);
    driver.cuGraphLaunch(executable, stream);
    assert_int_equal(first[7], 19); // poison is -1
    assert_int_equal(second[7], 9);
    for (int i = 0; i < 2; i++) driver.cuGraphDestroy(graphs[i]);
    driver.cuGraphExecDestroy(executable);
    driver.cuModuleUnload(function);
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(a_missing_barrier_shows),
                                       cmocka_unit_test(a_copy_lands_only_at_its_wait),
                                       cmocka_unit_test(lanes_exchange_values),
                                       cmocka_unit_test(faults_end_the_launch),
                                       cmocka_unit_test(shared_memory_must_be_asked_for),
                                       cmocka_unit_test(a_graph_replays_and_updates)};
    return cmocka_run_group_tests(tests, open_twin, NULL);
}
