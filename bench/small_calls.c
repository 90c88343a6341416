// Prints the seconds that one call of a model takes through Tenon's C API and through ONNX
// Runtime's: the median of turns. The model turns x, 16 floats, into as many named "output". Each
// call names its input and its output buffer anew.
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#include <onnxruntime_c_api.h>
#include <tenon/tenon.h>

enum { TURNS = 41, CALLS = 2000 };

static const int64_t shape[] = {1, 16};
static float x[16], y[16];
static tn_context *context;
static const OrtApi *api;
static OrtSession *session;
static OrtValue *input, *output;

static void ours(tn_status status) {
    if (status == TN_OK) return;
    fprintf(stderr, "%s\n", tn_last_error());
    exit(1);
}

static void theirs(OrtStatus *status) {
    if (!status) return;
    fprintf(stderr, "%s\n", api->GetErrorMessage(status));
    exit(1);
}

static void open_both(const char *path) {
    tn_network *network;
    tn_engine *engine;
    tn_runtime_options runtime = {.size = sizeof runtime, .device = TN_DEVICE_CPU, .threads = 1};
    ours(tn_network_load(path, &network));
    ours(tn_engine_build(network, NULL, &runtime, &engine));
    ours(tn_context_create(engine, NULL, &context));

    OrtEnv *environment;
    OrtSessionOptions *options;
    OrtMemoryInfo *memory;
    api = OrtGetApiBase()->GetApi(ORT_API_VERSION);
    theirs(api->CreateEnv(ORT_LOGGING_LEVEL_ERROR, "bench", &environment));
    theirs(api->CreateSessionOptions(&options));
    theirs(api->SetIntraOpNumThreads(options, 1));
    theirs(api->CreateSession(environment, path, options, &session));
    theirs(api->CreateCpuMemoryInfo(OrtArenaAllocator, OrtMemTypeDefault, &memory));
    for (int i = 0; i < 2; i++)
        theirs(api->CreateTensorWithDataAsOrtValue(memory, i ? y : x, sizeof x, shape, 2,
                                                   ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT,
                                                   i ? &output : &input));
}

static void call_tenon(void) {
    ours(tn_context_set_input(context, "x", &(tn_tensor){TN_FLOAT32, 2, shape, x, TN_HOST_MEMORY}));
    ours(tn_context_set_output(context, "output", y, sizeof y, TN_HOST_MEMORY));
    ours(tn_context_run(context, NULL));
}

static void call_peer(void) {
    theirs(api->Run(session, NULL, (const char *[]){"x"}, (const OrtValue *[]){input}, 1,
                    (const char *[]){"output"}, 1, &output));
}

static double processor_seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

static int compare(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

int main(int count, char **words) {
    if (count != 2) return 2;
    open_both(words[1]);
    for (int i = 0; i < 16; i++) x[i] = (float)i / 8 - 1;
    double times[2][TURNS];
    for (int turn = 0; turn < TURNS; turn++) {
        for (int side = 0; side < 2; side++) {
            double start = processor_seconds();
            for (int i = 0; i < CALLS; i++) (side ? call_peer : call_tenon)();
            times[side][turn] = (processor_seconds() - start) / CALLS;
        }
    }
    for (int side = 0; side < 2; side++) {
        qsort(times[side], TURNS, sizeof(double), compare);
        printf("%g\n", times[side][TURNS / 2]);
    }
    return 0;
}
