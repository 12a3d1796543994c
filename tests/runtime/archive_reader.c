/* The runtime's archive reader, with a program whose layout a test can set. */
#define bt_the_program declared_constant
#include "runtime.h"
#undef bt_the_program

#include <string.h>

bt_program bt_the_program;

/* `table` is the file's length, the data's offset, the number of tensors, and then each one's offset and length.
 * Their bytes are copied to `copy`, end to end. */
__attribute__((visibility("default"))) int read_archive(const char *path, const char *fingerprint,
                                                        const uint64_t *table, char *copy, buildtool_error *error) {
    int32_t count = (int32_t)table[2];
    bt_weight weights[count + 1];
    for (int32_t i = 0; i < count; i++) weights[i] = (bt_weight){"a tensor", table[3 + 2 * i], table[4 + 2 * i]};
    bt_the_program = (bt_program){.archive_fingerprint = fingerprint,
                                  .archive_bytes = table[0],
                                  .archive_data_offset = table[1],
                                  .weight_count = count,
                                  .weights = weights};
    const char *mapping;
    BT_TRY(bt_map_archive(path, 1, &mapping, error));
    for (int32_t i = 0; i < count; copy += weights[i++].bytes)
        memcpy(copy, mapping + weights[i].offset, weights[i].bytes);
    bt_unmap_weights(mapping);
    return 0;
}
