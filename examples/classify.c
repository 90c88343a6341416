// Runs demo.onnx on the bytes of each text that it is given, and prints the four scores.
//
//     cc classify.c $(pkg-config --cflags --libs tenon) -o classify
//     ./classify demo.onnx "one text" "and a longer one"
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <tenon/tenon.h>

enum { CLASSES = 4 };

static void require(tn_status status) {
    if (status == TN_OK) return;
    fprintf(stderr, "error: %s\n", tn_last_error());
    exit(EXIT_FAILURE);
}

static void classify(tn_context *context, const char *text) {
    size_t length = strlen(text);
    int64_t *tokens = calloc(length + 1, sizeof *tokens);
    if (!tokens) abort();
    for (size_t i = 0; i < length; i++) tokens[i] = (unsigned char)text[i];

    int64_t shape[] = {1, (int64_t)length};
    tn_tensor input = {.type = TN_INT64, .rank = 2, .shape = shape, .data = tokens};
    float scores[CLASSES];
    require(tn_context_set_input(context, "tokens", &input));
    require(tn_context_set_output(context, "scores", scores, sizeof scores, TN_HOST_MEMORY));
    require(tn_context_run(context, NULL));
    require(tn_context_wait(context));

    for (int i = 0; i < CLASSES; i++) printf("%.5f ", scores[i]);
    printf(" %s\n", text);
    free(tokens);
}

int main(int argc, char **argv) {
    if (argc < 3) {
        fprintf(stderr, "usage: %s demo.onnx TEXT...\n", argv[0]);
        return EXIT_FAILURE;
    }
    tn_network *network;
    tn_engine *engine;
    tn_context *context;
    require(tn_network_load(argv[1], &network));
    require(tn_engine_build(network, NULL, NULL, &engine)); // for the best device present
    require(tn_context_create(engine, NULL, &context));

    for (int i = 2; i < argc; i++) classify(context, argv[i]); // one engine serves every length

    tn_context_destroy(context);
    tn_engine_destroy(engine);
    tn_network_destroy(network);
    return EXIT_SUCCESS;
}
