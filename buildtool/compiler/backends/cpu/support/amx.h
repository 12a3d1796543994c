/* AMX's registers, as GEMMs and attention both use them: 0 to 3 for sums, 4 and 5 for rows, 6 and 7 for panels. */
#ifndef BT_AMX_H
#define BT_AMX_H

#include "kernel.h"

/* A register holds 16 lines of 64 bytes: 16 rows of the left operand, or 16 steps of a panel. */
enum { LINES = 16, LINE_BYTES = 64, REGISTER_BYTES = LINES * LINE_BYTES, SIDE = 2 * LINES };

/* gcc's loads and stores of these registers do not declare what they touch. */
#define BT_MEMORY_BARRIER() __asm__ volatile("" ::: "memory")

typedef struct {
    uint8_t palette, reserved[15];
    uint16_t bytes[16];
    uint8_t lines[16];
} __attribute__((aligned(64))) bt_amx_shapes;

BT_INLINE void bt_configure_amx(void) {
    static const bt_amx_shapes shapes = {1, {0}, {64, 64, 64, 64, 64, 64, 64, 64}, {16, 16, 16, 16, 16, 16, 16, 16}};
    _tile_loadconfig(&shapes);
}

#endif
