/* The symbols that a package exports: the only part of the runtime that knows its name and version. */
#include "api_types.h"

#define BT_API(name) bt_##name##_impl
#include "api_functions.h"
#ifdef BT_GENERATES
#include "api_generation.h"
#endif
#undef BT_API

/* GNU C predefines these, and a package may be called either. */
#undef linux
#undef unix

#define JOIN(prefix, name) prefix##_##name
#define PREFIXED(prefix, name) JOIN(prefix, name)
#define QUOTE(text) #text
#define QUOTED(text) QUOTE(text)
#define BT_API(name) PREFIXED(BT_PREFIX, name)

const char bt_package_name[] = QUOTED(BT_PREFIX);
const char bt_package_version[] = BT_VERSION;

#pragma GCC visibility push(default)
#include "api_functions.h"
#ifdef BT_GENERATES
#include "api_generation.h"
#endif
#pragma GCC visibility pop

#define EXPORT(name, parameters, arguments) \
    buildtool_status BT_API(name) parameters { return bt_##name##_impl arguments; }

EXPORT(describe_package, (buildtool_package_info *info, buildtool_error *error), (info, error))
EXPORT(describe_dim, (int32_t dim, buildtool_dim_info *info, buildtool_error *error), (dim, info, error))
EXPORT(describe_entry, (int32_t entry, buildtool_entry_info *info, buildtool_error *error), (entry, info, error))
EXPORT(describe_input, (int32_t entry, int32_t input, buildtool_tensor_info *info, buildtool_error *error),
       (entry, input, info, error))
EXPORT(describe_output, (int32_t entry, int32_t output, buildtool_tensor_info *info, buildtool_error *error),
       (entry, output, info, error))
EXPORT(find_entry, (const char *name, int32_t *entry, buildtool_error *error), (name, entry, error))

EXPORT(model_open,
       (const char *path, const buildtool_model_options *options, buildtool_model **model, buildtool_error *error),
       (path, options, model, error))
EXPORT(model_update_weights, (buildtool_model *model, const char *path, buildtool_error *error), (model, path, error))
EXPORT(model_close, (buildtool_model *model, buildtool_error *error), (model, error))
EXPORT(buffer_allocate, (buildtool_model *model, uint64_t bytes, void **data, buildtool_error *error),
       (model, bytes, data, error))
EXPORT(buffer_free, (buildtool_model *model, void *data, buildtool_error *error), (model, data, error))

EXPORT(context_create,
       (buildtool_model *model, const buildtool_context_options *options, buildtool_context **context,
        buildtool_error *error),
       (model, options, context, error))
EXPORT(context_reset, (buildtool_context *context, buildtool_error *error), (context, error))
EXPORT(context_cancel, (buildtool_context *context, buildtool_error *error), (context, error))
EXPORT(context_destroy, (buildtool_context *context, buildtool_error *error), (context, error))
EXPORT(output_shapes, (buildtool_context *context, const buildtool_call *call, buildtool_error *error),
       (context, call, error))
EXPORT(run, (buildtool_context *context, const buildtool_call *call, buildtool_error *error), (context, call, error))
EXPORT(wait, (buildtool_context *context, buildtool_error *error), (context, error))

#ifdef BT_GENERATES
EXPORT(describe_generation, (buildtool_generation_info *info, buildtool_error *error), (info, error))
EXPORT(generator_create,
       (buildtool_model *model, const buildtool_generator_options *options, buildtool_generator **generator,
        buildtool_error *error),
       (model, options, generator, error))
EXPORT(generator_destroy, (buildtool_generator *generator, buildtool_error *error), (generator, error))
EXPORT(sequence_create, (buildtool_generator *generator, buildtool_sequence **sequence, buildtool_error *error),
       (generator, sequence, error))
EXPORT(sequence_encode, (buildtool_sequence *sequence, const buildtool_tensor *input, buildtool_error *error),
       (sequence, input, error))
EXPORT(sequence_fork, (buildtool_sequence *sequence, buildtool_sequence **copy, buildtool_error *error),
       (sequence, copy, error))
EXPORT(sequence_length, (buildtool_sequence *sequence, int32_t *length, buildtool_error *error),
       (sequence, length, error))
EXPORT(sequence_truncate, (buildtool_sequence *sequence, int32_t length, buildtool_error *error),
       (sequence, length, error))
EXPORT(sequence_destroy, (buildtool_sequence *sequence, buildtool_error *error), (sequence, error))
EXPORT(append, (buildtool_addition *additions, int32_t count, buildtool_error *error), (additions, count, error))
EXPORT(sequence_start, (buildtool_sequence *sequence, const buildtool_request *request, buildtool_error *error),
       (sequence, request, error))
EXPORT(sequence_next, (buildtool_sequence *sequence, int32_t *token, buildtool_error *error), (sequence, token, error))
EXPORT(sequence_read,
       (buildtool_sequence *sequence, int32_t least, int32_t room, int32_t *tokens, int32_t *count,
        buildtool_error *error),
       (sequence, least, room, tokens, count, error))
#endif
