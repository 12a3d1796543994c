/* Models: their lifetime, and swapping weights under running calls. */
#include <pthread.h>
#include <stdlib.h>

#include "runtime.h"

/* Guards every model's `weights`. It is held for a few instructions at a time, and across a fork so that the child
 * does not inherit it locked. */
static pthread_mutex_t weights_lock = PTHREAD_MUTEX_INITIALIZER;

static void lock_weights(void) { pthread_mutex_lock(&weights_lock); }
static void unlock_weights(void) { pthread_mutex_unlock(&weights_lock); }

static int guard_forks(void) {
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    static _Atomic int guarded;
    if (guarded) return 1;
    pthread_mutex_lock(&lock);
    if (!guarded) guarded = pthread_atfork(lock_weights, unlock_weights, unlock_weights) == 0;
    pthread_mutex_unlock(&lock);
    return guarded;
}

bt_weights *bt_acquire_weights(buildtool_model *model) {
    lock_weights();
    bt_weights *weights = model->weights;
    weights->references++;
    unlock_weights();
    return weights;
}

void bt_release_weights(buildtool_model *model, bt_weights *weights) {
    if (!weights || --weights->references) return;
    bt_device_drop_weights(model, weights->base);
    free(weights);
}

void bt_release_model(buildtool_model *model) {
    if (--model->references) return;
    bt_release_weights(model, model->weights);
    bt_device_close(model);
    free(model);
}

buildtool_status bt_model_update_weights_impl(buildtool_model *model, const char *path, buildtool_error *error) {
    if (!model) return bt_fail(error, BUILDTOOL_BAD_ARGUMENT, "model is NULL");
    bt_weights *weights = calloc(1, sizeof *weights);
    if (!weights) return bt_no_memory(error, "the weights");
    const char *mapping;
    buildtool_status status = bt_map_archive(path, model->options.check_weights, &mapping, error);
    if (!status && bt_the_program.fold) status = bt_fold_weights(&mapping, model->options.threads, error);
    if (!status) status = bt_device_place_weights(model, mapping, &weights->base, error);
    if (status) {
        free(weights);
        return status;
    }
    weights->references = 1;

    lock_weights();
    bt_weights *old = model->weights;
    model->weights = weights;
    unlock_weights();
    bt_release_weights(model, old);
    return BUILDTOOL_OK;
}

buildtool_status bt_model_open_impl(const char *path, const buildtool_model_options *given, buildtool_model **result,
                                    buildtool_error *error) {
    if (!result) return bt_fail(error, BUILDTOOL_BAD_ARGUMENT, "model is NULL");
    *result = NULL;
    buildtool_model_options options;
    BT_TRY(bt_copy_in(&options, sizeof options, given, BT_END_OF(buildtool_model_options, check_weights),
                      "the model options", error));
    if (options.threads < 0) return bt_fail(error, BUILDTOOL_BAD_ARGUMENT, "threads is %d", options.threads);
    BT_TRY(bt_check_cpu(error));

    buildtool_model *model = guard_forks() ? calloc(1, sizeof *model) : NULL;
    if (!model) return bt_no_memory(error, "the model");
    model->references = 1;
    model->options = options;
    buildtool_status status = bt_device_open(model, error);
    if (!status) status = bt_model_update_weights_impl(model, path, error);
    if (status)
        bt_release_model(model);
    else
        *result = model;
    return status;
}

buildtool_status bt_model_close_impl(buildtool_model *model, buildtool_error *error) {
    (void)error;
    if (model) bt_release_model(model);
    return BUILDTOOL_OK;
}

buildtool_status bt_buffer_allocate_impl(buildtool_model *model, uint64_t bytes, void **data, buildtool_error *error) {
    if (!model || !data) return bt_fail(error, BUILDTOOL_BAD_ARGUMENT, "%s is NULL", model ? "data" : "model");
    *data = NULL;
    BT_TRY(bt_device_allocate(model, bytes ? bytes : 1, data, error));
    model->references++;
    return BUILDTOOL_OK;
}

buildtool_status bt_buffer_free_impl(buildtool_model *model, void *data, buildtool_error *error) {
    if (!data) return BUILDTOOL_OK;
    if (!model) return bt_fail(error, BUILDTOOL_BAD_ARGUMENT, "model is NULL");
    bt_device_free(model, data);
    bt_release_model(model);
    return BUILDTOOL_OK;
}
