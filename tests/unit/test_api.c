// The C API, through the public header alone. Each test runs on the reference and cpu devices.
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <tenon/tenon.h>
#include <unistd.h>

#define OK(call)                                                                                   \
    do {                                                                                           \
        if ((call) != TN_OK) fail_msg("%s: %s", #call, tn_last_error());                           \
    } while (0)

#define FAILS(call, status, text)                                                                  \
    do {                                                                                           \
        assert_int_equal(call, status);                                                            \
        if (!strstr(tn_last_error(), text)) fail_msg("no '%s' in: %s", text, tn_last_error());     \
    } while (0)

#define NAMES(...) ((const char *const[]){__VA_ARGS__, NULL})
#define SHAPE(...) ((const int64_t[]){__VA_ARGS__})

static tn_runtime_options runtime = {.size = sizeof runtime, .threads = 2};

// ---- Networks ----

static void add_input(tn_network *network, const char *name, tn_type type, int rank,
                      const int64_t *shape) {
    tn_port port = {.size = sizeof port, .name = name, .type = type, .rank = rank, .shape = shape};
    OK(tn_network_add_input(network, &port));
}

static void add_output(tn_network *network, const char *name) {
    OK(tn_network_add_output(network, &(tn_port){.size = sizeof(tn_port), .name = name}));
}

static void add_node(tn_network *network, const char *type, const char *const *inputs,
                     const char *output, const tn_attribute *attributes, int attribute_count) {
    tn_operation node = {.size = sizeof node,
                         .type = type,
                         .inputs = inputs,
                         .outputs = &output,
                         .output_count = 1,
                         .attributes = attributes,
                         .attribute_count = attribute_count};
    while (inputs[node.input_count]) node.input_count++;
    OK(tn_network_add_operation(network, &node));
}

// y[n, 2] = LeakyRelu(x[n, 3] @ w, alpha = 0.5), where each row of x gives (a + c, b - c).
static tn_network *layer_network(void) {
    tn_network *network;
    OK(tn_network_create(17, &network));
    add_input(network, "x", TN_FLOAT32, 2, SHAPE(-1, 3));
    float weights[] = {1, 0, 0, 1, 1, -1}, alpha = 0.5F;
    OK(tn_network_add_constant(network, "w",
                               &(tn_tensor){TN_FLOAT32, 2, SHAPE(3, 2), weights, TN_HOST_MEMORY}));
    memset(weights, 0, sizeof weights); // they were copied
    add_node(network, "MatMul", NAMES("x", "w"), "product", NULL, 0);
    add_node(network, "LeakyRelu", NAMES("product"), "y",
             &(tn_attribute){"alpha", TN_ATTRIBUTE_FLOAT, 1, &alpha}, 1);
    add_output(network, "y");
    return network;
}

static float layer_input[] = {1, 2, 3, 4, 5, 1};
static const float layer_output[] = {4, -0.5F, 5, 4};

static tn_status bind_rows(tn_context *context, float *rows, int64_t count) {
    return tn_context_set_input(context, "x",
                                &(tn_tensor){TN_FLOAT32, 2, SHAPE(count, 3), rows, TN_HOST_MEMORY});
}

static tn_engine *build_and_drop(tn_network *network) {
    tn_engine *engine;
    OK(tn_engine_build(network, NULL, &runtime, &engine));
    tn_network_destroy(network);
    return engine;
}

static tn_context *start_and_drop(tn_engine *engine, const tn_context_options *options) {
    tn_context *context;
    OK(tn_context_create(engine, options, &context));
    tn_engine_destroy(engine);
    return context;
}

static void assert_run_gives(tn_context *context, const void *expected, size_t bytes) {
    const tn_tensor *output;
    int count;
    OK(tn_context_run(context, NULL));
    OK(tn_context_read_output(context, "y", &output, &count));
    assert_int_equal(count, 1);
    int64_t elements = 1;
    for (int axis = 0; axis < output->rank; axis++) elements *= output->shape[axis];
    assert_int_equal(tn_type_bytes(output->type, elements), bytes);
    if (bytes) assert_memory_equal(output->data, expected, bytes);
}

static void assert_is_layer(tn_engine *engine) {
    tn_context *context = start_and_drop(engine, NULL);
    for (int rows = 2; rows >= 0; rows--) {
        OK(bind_rows(context, layer_input, rows));
        assert_run_gives(context, layer_output, rows * 2 * sizeof(float));
    }
    tn_context_destroy(context);
}

static void test_a_network_made_by_calls(void **state) {
    (void)state;
    tn_engine *engine = build_and_drop(layer_network());
    assert_int_equal(tn_engine_device(engine), runtime.device);
    assert_int_equal(tn_engine_input_count(engine), 1);
    assert_int_equal(tn_engine_output_count(engine), 1);
    assert_null(tn_engine_input(engine, 1));
    assert_null(tn_engine_output(engine, -1));
    const tn_port *x = tn_engine_input(engine, 0), *y = tn_engine_output(engine, 0);
    assert_string_equal(x->name, "x");
    assert_memory_equal(x->shape, SHAPE(-1, 3), 2 * sizeof(int64_t));
    assert_string_equal(y->name, "y");
    assert_int_equal(y->type, TN_FLOAT32);
    assert_is_layer(engine);
}

static tn_network *branch(const char *type, const char *output) {
    tn_network *network;
    OK(tn_network_create(17, &network));
    add_node(network, type, NAMES("x"), output, NULL, 0);
    add_output(network, output);
    return network;
}

static void test_subgraphs_made_by_calls(void **state) {
    (void)state;
    tn_network *network, *negate = branch("Neg", "a"), *sign = branch("Sign", "b");
    OK(tn_network_create(17, &network));
    add_input(network, "x", TN_INT64, 1, SHAPE(2));
    add_input(network, "flag", TN_BOOL, 0, NULL);
    tn_attribute branches[] = {{"then_branch", TN_ATTRIBUTE_GRAPH, 1, negate},
                               {"else_branch", TN_ATTRIBUTE_GRAPH, 1, sign}};
    add_node(network, "If", NAMES("flag"), "y", branches, 2);
    tn_network_destroy(negate);
    tn_network_destroy(sign);
    add_output(network, "y");

    tn_context *context = start_and_drop(build_and_drop(network), NULL);
    int64_t x[] = {7, -9};
    bool flag = true;
    OK(tn_context_set_input(context, "x", &(tn_tensor){TN_INT64, 1, SHAPE(2), x, TN_HOST_MEMORY}));
    OK(tn_context_set_input(context, "flag", &(tn_tensor){.type = TN_BOOL, .data = &flag}));
    assert_run_gives(context, SHAPE(-7, 9), sizeof x);
    flag = false; // bound data is read again by each run
    assert_run_gives(context, SHAPE(1, -1), sizeof x);
    tn_context_destroy(context);
}

static void test_networks_and_engines_are_saved_and_loaded(void **state) {
    (void)state;
    char model_path[] = P_tmpdir "/tenon-model-XXXXXX", engine_path[] = P_tmpdir "/tenon-XXXXXX";
    close(mkstemp(model_path));
    close(mkstemp(engine_path));
    tn_network *network = layer_network();
    OK(tn_network_save(network, model_path));
    tn_engine *engine = build_and_drop(network);
    OK(tn_engine_save(engine, engine_path));
    tn_engine_destroy(engine);

    assert_true(tn_is_engine_file(engine_path));
    assert_false(tn_is_engine_file(model_path));
    FAILS(tn_engine_load(model_path, &runtime, &engine), TN_INVALID_MODEL, "engine");
    OK(tn_engine_load(engine_path, &runtime, &engine));
    assert_is_layer(engine);

    char bytes[4096];
    FILE *file = fopen(model_path, "rb");
    size_t size = fread(bytes, 1, sizeof bytes, file);
    fclose(file);
    OK(tn_network_parse(bytes, size, NULL, &network));
    memset(bytes, 0, sizeof bytes);
    assert_is_layer(build_and_drop(network));
    unlink(model_path);
    unlink(engine_path);
}

// ---- Buffers ----

static void test_a_bound_output(void **state) {
    (void)state;
    tn_context *context = start_and_drop(build_and_drop(layer_network()), NULL);
    OK(bind_rows(context, layer_input, 2));
    tn_tensor output;
    OK(tn_context_output_bound(context, "y", &output));
    assert_int_equal(output.type, TN_FLOAT32);
    assert_memory_equal(output.shape, SHAPE(2, 2), 2 * sizeof(int64_t));

    float buffer[5] = {[3] = 77, [4] = 99};
    OK(tn_context_set_output(context, "y", buffer, 3 * sizeof(float), TN_HOST_MEMORY));
    FAILS(tn_context_run(context, NULL), TN_INVALID_ARGUMENT, "y");
    assert_true(buffer[3] == 77);

    OK(tn_context_set_output(context, "y", buffer, sizeof layer_output, TN_HOST_MEMORY));
    OK(tn_context_run(context, NULL));
    OK(tn_context_output(context, "y", &output));
    assert_ptr_equal(output.data, buffer);
    assert_memory_equal(buffer, layer_output, sizeof layer_output);
    assert_true(buffer[4] == 99);

    buffer[0] = -1;
    OK(tn_context_set_output(context, "y", NULL, 0, TN_HOST_MEMORY));
    assert_run_gives(context, layer_output, sizeof layer_output);
    assert_true(buffer[0] == -1);
    tn_context_destroy(context);
}

static void *lend_four_floats(void *user, const char *name, const tn_tensor *output, size_t bytes) {
    return strcmp(name, "y") == 0 && output->rank == 2 && bytes <= 4 * sizeof(float) ? user : NULL;
}

static void test_outputs_from_a_callback(void **state) {
    (void)state;
    float buffer[4], three_rows[9] = {0};
    tn_context_options options = {
        .size = sizeof options, .allocate_output = lend_four_floats, .user = buffer};
    tn_context *context = start_and_drop(build_and_drop(layer_network()), &options);
    OK(bind_rows(context, three_rows, 3));
    assert_int_not_equal(tn_context_run(context, NULL), TN_OK);
    OK(bind_rows(context, layer_input, 2));
    OK(tn_context_run(context, NULL));
    assert_memory_equal(buffer, layer_output, sizeof buffer);
    tn_context_destroy(context);
}

// y[2, count] = NonZero(x[2, 3]).
static tn_network *nonzero_network(void) {
    tn_network *network;
    OK(tn_network_create(17, &network));
    add_input(network, "x", TN_FLOAT32, 2, SHAPE(2, 3));
    add_node(network, "NonZero", NAMES("x"), "y", NULL, 0);
    add_output(network, "y");
    return network;
}

static void *lend_for_two_places(void *user, const char *name, const tn_tensor *output,
                                 size_t bytes) {
    (void)name;
    return output->shape[1] == 2 && bytes == 4 * sizeof(int64_t) ? user : NULL;
}

static void test_an_output_whose_size_depends_on_data(void **state) {
    (void)state;
    float x[] = {0, 7, 0, 0, 0, 7};
    int64_t lent[4], bound[12], places[] = {0, 1, 1, 2};
    tn_context_options options = {
        .size = sizeof options, .allocate_output = lend_for_two_places, .user = lent};
    tn_context *context = start_and_drop(build_and_drop(nonzero_network()), &options);
    tn_tensor y;
    OK(bind_rows(context, x, 2));
    OK(tn_context_output_bound(context, "y", &y));
    assert_memory_equal(y.shape, SHAPE(2, 6), 2 * sizeof(int64_t));
    OK(tn_context_run(context, NULL));
    assert_memory_equal(lent, places, sizeof places);

    OK(tn_context_set_output(context, "y", bound, sizeof bound, TN_HOST_MEMORY));
    x[1] = 0;
    assert_run_gives(context, SHAPE(1, 2), 2 * sizeof(int64_t));
    OK(tn_context_output(context, "y", &y));
    assert_memory_equal(y.shape, SHAPE(2, 1), 2 * sizeof(int64_t));
    assert_ptr_equal(y.data, bound);
    tn_context_destroy(context);
}

// y = (x @ x) @ x, whose first product needs scratch memory.
static tn_network *cube_network(void) {
    tn_network *network;
    OK(tn_network_create(17, &network));
    add_input(network, "x", TN_FLOAT32, 2, SHAPE(3, 3));
    add_node(network, "MatMul", NAMES("x", "x"), "square", NULL, 0);
    add_node(network, "MatMul", NAMES("square", "x"), "y", NULL, 0);
    add_output(network, "y");
    return network;
}

static void test_scratch_memory(void **state) {
    (void)state;
    float x[9] = {2, 0, 0, 0, 1, 1, 0, 0, 1}, cube[9] = {8, 0, 0, 0, 1, 3, 0, 0, 1};
    tn_context *context = start_and_drop(build_and_drop(cube_network()), NULL);
    size_t bytes;
    OK(bind_rows(context, x, 3));
    OK(tn_context_scratch_size(context, &bytes));
    assert_true(bytes >= sizeof x);
    void *scratch = aligned_alloc(256, (bytes + 255) / 256 * 256);
    OK(tn_context_set_scratch(context, scratch, bytes));
    assert_run_gives(context, cube, sizeof cube);
    OK(tn_context_set_scratch(context, NULL, 0));
    free(scratch);
    assert_run_gives(context, cube, sizeof cube);
    tn_context_destroy(context);

    tn_context_options options = {.size = sizeof options, .scratch_limit = 1};
    context = start_and_drop(build_and_drop(cube_network()), &options);
    OK(bind_rows(context, x, 3));
    FAILS(tn_context_run(context, NULL), TN_OUT_OF_MEMORY, "scratch");
    tn_context_destroy(context);
}

// ---- Threads ----

typedef struct client {
    tn_engine *engine;
    pthread_t thread;
    int number, right_answers;
} client;

enum { CLIENTS = 4, CALLS = 50, MOST_ROWS = 9 };

static void *serve(void *argument) {
    client *self = argument;
    tn_context *context;
    if (tn_context_create(self->engine, NULL, &context) != TN_OK) return NULL;
    for (int call = 0; call < CALLS; call++) {
        int rows = 1 + (call + self->number) % MOST_ROWS;
        float x[MOST_ROWS][3], y[MOST_ROWS][2] = {0};
        for (int row = 0; row < rows; row++)
            memcpy(x[row], (float[]){(float)self->number, (float)(call + row), (float)row}, 12);
        bool right = bind_rows(context, x[0], rows) == TN_OK &&
                     tn_context_set_output(context, "y", y, sizeof y, TN_HOST_MEMORY) == TN_OK &&
                     tn_context_run(context, NULL) == TN_OK;
        for (int row = 0; row < rows; row++)
            right &= y[row][0] == (float)(self->number + row) && y[row][1] == (float)call;
        self->right_answers += right;
    }
    tn_context_destroy(context);
    return NULL;
}

static void test_contexts_on_threads_share_an_engine(void **state) {
    (void)state;
    tn_engine *engine = build_and_drop(layer_network());
    client clients[CLIENTS];
    for (int i = 0; i < CLIENTS; i++) {
        clients[i] = (client){.engine = engine, .number = i};
        assert_int_equal(pthread_create(&clients[i].thread, NULL, serve, &clients[i]), 0);
    }
    for (int i = 0; i < CLIENTS; i++) pthread_join(clients[i].thread, NULL);
    for (int i = 0; i < CLIENTS; i++) assert_int_equal(clients[i].right_answers, CALLS);
    tn_engine_destroy(engine);
}

static void test_a_new_size_calls_no_compiler(void **state) {
    (void)state;
    tn_context *context = start_and_drop(build_and_drop(layer_network()), NULL);
    tn_statistics before = {.size = sizeof before}, after = before;
    OK(tn_context_statistics(context, &before));
    float x[40 * 3] = {0};
    for (int rows = 1; rows <= 40; rows++) {
        OK(bind_rows(context, x, rows));
        OK(tn_context_run(context, NULL));
    }
    OK(tn_context_statistics(context, &after));
    assert_int_equal(after.compiler_calls, before.compiler_calls);
    assert_int_equal(after.variants, 1);
    assert_true(after.launches > 0);
    tn_context_destroy(context);
}

// ---- Errors ----

static void test_bad_calls_leave_a_context_usable(void **state) {
    (void)state;
    tn_context *context = start_and_drop(build_and_drop(layer_network()), NULL);
    tn_tensor tensor = {TN_FLOAT32, 2, SHAPE(2, 3), layer_input, TN_HOST_MEMORY}, output;
    FAILS(tn_context_run(context, NULL), TN_INVALID_ARGUMENT, "x");
    FAILS(tn_context_output(context, "y", &output), TN_INVALID_ARGUMENT, "run");
    FAILS(tn_context_set_input(context, "zebra", &tensor), TN_INVALID_ARGUMENT, "zebra");
    FAILS(tn_context_set_output(context, "zebra", &output, 1, TN_HOST_MEMORY), TN_INVALID_ARGUMENT,
          "zebra");

    const tn_tensor wrong[] = {
        {TN_INT32, 2, SHAPE(2, 3), layer_input, TN_HOST_MEMORY},
        {TN_FLOAT32, 2, SHAPE(3, 2), layer_input, TN_HOST_MEMORY},
        {TN_FLOAT32, 1, SHAPE(6), layer_input, TN_HOST_MEMORY},
        {TN_FLOAT32, 2, SHAPE(-2, 3), layer_input, TN_HOST_MEMORY},
        {TN_FLOAT32, 2, SHAPE(INT64_MAX, 3), layer_input, TN_HOST_MEMORY},
        {TN_FLOAT32, 2, NULL, layer_input, TN_HOST_MEMORY},
        {TN_FLOAT32, 2, SHAPE(2, 3), NULL, TN_HOST_MEMORY},
    };
    for (size_t i = 0; i < sizeof wrong / sizeof *wrong; i++) {
        tn_status status = tn_context_set_input(context, "x", &wrong[i]);
        if (status == TN_OK) status = tn_context_run(context, NULL);
        if (status == TN_OK || status == TN_INTERNAL) fail_msg("tensor %zu: status %d", i, status);
    }
    OK(tn_context_set_input(context, "x", &tensor));
    assert_run_gives(context, layer_output, sizeof layer_output);
    tn_context_destroy(context);
}

static void test_null_arguments(void **state) {
    (void)state;
    tn_network *network;
    tn_engine *engine;
    tn_context *context;
    assert_int_equal(tn_network_load(NULL, &network), TN_INVALID_ARGUMENT);
    assert_int_equal(tn_network_create(17, NULL), TN_INVALID_ARGUMENT);
    assert_int_equal(tn_engine_build(NULL, NULL, &runtime, &engine), TN_INVALID_ARGUMENT);
    assert_int_equal(tn_engine_load(NULL, &runtime, &engine), TN_INVALID_ARGUMENT);
    assert_int_equal(tn_context_create(NULL, NULL, &context), TN_INVALID_ARGUMENT);
    assert_int_equal(tn_context_run(NULL, NULL), TN_INVALID_ARGUMENT);
    tn_network_destroy(NULL);
    tn_engine_destroy(NULL);
    tn_context_destroy(NULL);
    tn_proto_destroy(NULL);
    tn_text_destroy(NULL);
}

static void test_bad_networks(void **state) {
    (void)state;
    tn_network *network;
    tn_engine *engine;
    FAILS(tn_network_load(TENON_TESTS_FOLDER "/absent.onnx", &network), TN_IO_ERROR, "absent.onnx");
    FAILS(tn_network_parse("not a model", 11, NULL, &network), TN_INVALID_MODEL, "ONNX");

    network = branch("Neg", "y"); // nothing defines x
    FAILS(tn_engine_build(network, NULL, &runtime, &engine), TN_INVALID_MODEL, "x");
    tn_network_destroy(network);

    network = layer_network();
    OK(tn_engine_build(network, NULL, &runtime, &engine));
    tn_port late = {.size = sizeof late, .name = "product"};
    assert_int_equal(tn_network_add_output(network, &late), TN_INVALID_ARGUMENT);
    tn_network_destroy(network);
    assert_is_layer(engine);
}

static void test_an_index_out_of_range_is_reported_once(void **state) {
    (void)state;
    tn_network *network;
    OK(tn_network_create(17, &network));
    add_input(network, "x", TN_FLOAT32, 2, SHAPE(-1, 3));
    add_input(network, "row", TN_INT64, 0, NULL);
    add_node(network, "Gather", NAMES("x", "row"), "y", NULL, 0);
    add_output(network, "y");
    tn_context *context = start_and_drop(build_and_drop(network), NULL);
    int64_t row = 2;
    OK(bind_rows(context, layer_input, 2));
    OK(tn_context_set_input(context, "row", &(tn_tensor){.type = TN_INT64, .data = &row}));
    tn_status status = tn_context_run(context, NULL);
    FAILS(status ? status : tn_context_wait(context), TN_INVALID_ARGUMENT, "Gather");
    row = -1;
    assert_run_gives(context, layer_input + 3, 3 * sizeof(float));
    tn_context_destroy(context);
}

// ---- Hooks and options ----

typedef struct observer {
    int messages, progress_calls, allocations, live;
    bool cancel, out_of_memory;
} observer;

static void count_message(void *user, tn_severity severity, const char *message) {
    ((observer *)user)->messages += severity >= TN_WARNING && *message;
}

static bool count_progress(void *user, const char *phase, int64_t done, int64_t total) {
    observer *seen = user;
    seen->progress_calls += *phase && done <= total;
    return !seen->cancel;
}

static void *count_allocation(void *user, size_t bytes) {
    observer *seen = user;
    if (seen->out_of_memory) return NULL;
    seen->allocations++;
    seen->live++;
    return aligned_alloc(256, (bytes / 256 + 1) * 256);
}

static void count_release(void *user, void *memory) {
    ((observer *)user)->live--;
    free(memory);
}

static void test_hooks(void **state) {
    (void)state;
    observer seen = {.cancel = true};
    tn_hooks hooks = {sizeof hooks,     &seen,        count_message, count_progress,
                      count_allocation, count_release};
    tn_runtime_options options = runtime;
    options.hooks = &hooks;
    tn_network *network = layer_network();
    tn_engine *engine;
    assert_int_equal(tn_engine_build(network, NULL, &options, &engine), TN_CANCELLED);
    assert_int_equal(seen.live, 0);

    seen = (observer){0};
    OK(tn_engine_build(network, NULL, &options, &engine));
    tn_network_destroy(network);
    assert_true(seen.progress_calls > 0 && seen.messages > 0);

    tn_context *context = start_and_drop(engine, NULL);
    OK(bind_rows(context, layer_input, 2));
    seen.out_of_memory = true;
    assert_int_equal(tn_context_run(context, NULL), TN_OUT_OF_MEMORY);
    seen.out_of_memory = false;
    assert_run_gives(context, layer_output, sizeof layer_output);
    tn_context_destroy(context);
    assert_true(seen.allocations > 0);
    assert_int_equal(seen.live, 0);
}

// A program compiled against an older header passes a shorter struct.
static void test_fields_past_a_structs_size_are_not_read(void **state) {
    (void)state;
    tn_build_options options;
    memset(&options, 0xff, sizeof options);
    options.size = offsetof(tn_build_options, shapes);
    options.precision = TN_PRECISION_MODEL;
    tn_network *network = layer_network();
    tn_engine *engine;
    OK(tn_engine_build(network, &options, &runtime, &engine));
    tn_network_destroy(network);
    assert_is_layer(engine);
}

// The output outgrows its memory on the way.
static void test_an_output_is_the_next_input(void **state) {
    (void)state;
    tn_network *network;
    OK(tn_network_create(17, &network));
    add_input(network, "x", TN_FLOAT32, 1, SHAPE(-1));
    add_node(network, "Neg", NAMES("x"), "negative", NULL, 0);
    add_node(network, "Concat", NAMES("negative", "x"), "y",
             &(tn_attribute){"axis", TN_ATTRIBUTE_INT, 1, SHAPE(0)}, 1);
    add_output(network, "y");
    tn_engine *engine;
    tn_context *context;
    OK(tn_engine_build(network, NULL, &runtime, &engine));
    OK(tn_context_create(engine, NULL, &context));
    tn_tensor x = {TN_FLOAT32, 1, SHAPE(1), (float[]){1}, TN_HOST_MEMORY};
    for (int run = 0; run < 10; run++) {
        OK(tn_context_set_input(context, "x", &x));
        OK(tn_context_run(context, NULL));
        OK(tn_context_output(context, "y", &x));
    }
    for (unsigned i = 0; i < 1024; i++)
        assert_true(((float *)x.data)[i] == (__builtin_parity(i) ? -1 : 1));
    tn_context_destroy(context);
    tn_engine_destroy(engine);
    tn_network_destroy(network);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_a_network_made_by_calls),
        cmocka_unit_test(test_subgraphs_made_by_calls),
        cmocka_unit_test(test_networks_and_engines_are_saved_and_loaded),
        cmocka_unit_test(test_a_bound_output),
        cmocka_unit_test(test_an_output_is_the_next_input),
        cmocka_unit_test(test_outputs_from_a_callback),
        cmocka_unit_test(test_an_output_whose_size_depends_on_data),
        cmocka_unit_test(test_scratch_memory),
        cmocka_unit_test(test_contexts_on_threads_share_an_engine),
        cmocka_unit_test(test_a_new_size_calls_no_compiler),
        cmocka_unit_test(test_bad_calls_leave_a_context_usable),
        cmocka_unit_test(test_null_arguments),
        cmocka_unit_test(test_bad_networks),
        cmocka_unit_test(test_an_index_out_of_range_is_reported_once),
        cmocka_unit_test(test_hooks),
        cmocka_unit_test(test_fields_past_a_structs_size_are_not_read),
    };
    runtime.device = TN_DEVICE_REFERENCE;
    int failed = cmocka_run_group_tests_name("reference", tests, NULL, NULL);
    runtime.device = TN_DEVICE_CPU;
    return failed + cmocka_run_group_tests_name("cpu", tests, NULL, NULL);
}
