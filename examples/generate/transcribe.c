/* Prints the token ids of a transcription. Standard input has the float32 log-mel features of one clip.
 *
 *   buildtool build recipes/whisper.yaml
 *   PACKAGE=dist/whisper-2.0.0/TARGET/fp32
 *   cc examples/generate/transcribe.c -I$PACKAGE/include -L$PACKAGE -lwhisper -o transcribe
 *   LD_LIBRARY_PATH=$PACKAGE ./transcribe $PACKAGE/whisper.weights.safetensors 50259 50359 50363 < features.bin
 */
#include <stdio.h>
#include <stdlib.h>

#include "whisper.h"

enum { LONGEST_PROMPT = 16 };

static buildtool_error error;

static void check(buildtool_status status) {
    if (status == BUILDTOOL_OK) return;
    fprintf(stderr, "error: %s\n", error.message);
    exit(1);
}

int main(int argc, char **argv) {
    if (argc < 2 || argc - 2 > LONGEST_PROMPT) {
        fprintf(stderr, "usage: %s WEIGHTS [TOKEN...] < FEATURES\n", argv[0]);
        return 2;
    }
    int32_t prompt[LONGEST_PROMPT], token;
    for (int i = 2; i < argc; i++) prompt[i - 2] = atoi(argv[i]);

    buildtool_generation_info generation = {.size = sizeof generation};
    buildtool_tensor_info input = {.size = sizeof input};
    check(whisper_describe_generation(&generation, &error));
    check(whisper_describe_input(generation.encoder_entry, 0, &input, &error));
    int64_t shape[] = {1, input.max_shape[1], input.max_shape[2]};
    const size_t count = (size_t)(shape[1] * shape[2]);
    buildtool_tensor features = {calloc(count, sizeof(float)), {BUILDTOOL_CPU, 0}, 3, input.dtype, shape, NULL, 0};
    if (!features.data || fread(features.data, sizeof(float), count, stdin) != count) {
        fprintf(stderr, "error: cannot read %zu floats\n", count);
        return 1;
    }

    buildtool_model *model;
    buildtool_generator *generator;
    buildtool_sequence *sequence;
    const buildtool_request request = {.size = sizeof request, .tokens = prompt, .token_count = argc - 2};
    check(whisper_model_open(argv[1], NULL, &model, &error));
    check(whisper_generator_create(model, NULL, &generator, &error));
    check(whisper_sequence_create(generator, &sequence, &error));
    check(whisper_sequence_encode(sequence, &features, &error));
    check(whisper_sequence_start(sequence, &request, &error));
    while (check(whisper_sequence_next(sequence, &token, &error)), token >= 0) printf("%d ", token);
    printf("\n");
    check(whisper_sequence_destroy(sequence, &error));
    check(whisper_generator_destroy(generator, &error));
    check(whisper_model_close(model, &error));
    free(features.data);
    return 0;
}
