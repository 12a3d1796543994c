/* Copies between strided tensors and dense ones. */
#include <string.h>

#include "runtime.h"

void bt_view_of(const buildtool_tensor *tensor, bt_view *view) {
    view->rank = 0;
    view->element_bytes = tensor->dtype.bits / 8;
    for (int32_t axis = 0; axis < tensor->ndim; axis++) {
        int64_t extent = tensor->shape[axis], whole;
        if (extent == 1) continue;
        int64_t stride = tensor->strides[axis] * view->element_bytes;
        int last = view->rank - 1;
        if (last >= 0 && !__builtin_mul_overflow(stride, extent, &whole) && view->strides[last] == whole)
            view->extents[last] *= extent;
        else
            view->extents[view->rank++] = extent;
        view->strides[view->rank - 1] = stride;
    }
}

/* Inlined into each caller, so that the host's copies of single elements cost no call. */
static inline __attribute__((always_inline)) int visit_pieces(const bt_operand *operand, char *dense, bt_visitor visit,
                                                              void *state) {
    if (!operand->bytes) return 0;
    if (operand->dense) return visit(state, operand->data, dense, operand->bytes);
    bt_view view;
    bt_view_of(operand->tensor, &view);
    size_t bytes = (size_t)view.element_bytes;
    if (view.strides[view.rank - 1] == view.element_bytes) bytes *= (size_t)view.extents[--view.rank];

    int64_t index[64] = {0};
    char *piece = operand->data;
    for (char *end = dense + operand->bytes; dense < end; dense += bytes) {
        int result = visit(state, piece, dense, bytes);
        if (result) return result;
        int axis = view.rank - 1;
        for (; axis >= 0 && ++index[axis] == view.extents[axis]; axis--) {
            piece -= (view.extents[axis] - 1) * view.strides[axis];
            index[axis] = 0;
        }
        if (axis >= 0) piece += view.strides[axis];
    }
    return 0;
}

static inline void copy(char *to, const char *from, size_t bytes) {
    switch (bytes) {
    case 1: memcpy(to, from, 1); break;
    case 2: memcpy(to, from, 2); break;
    case 4: memcpy(to, from, 4); break;
    case 8: memcpy(to, from, 8); break;
    default: memcpy(to, from, bytes);
    }
}

static inline int pack_piece(void *state, char *piece, char *dense, size_t bytes) {
    (void)state;
    copy(dense, piece, bytes);
    return 0;
}

static inline int unpack_piece(void *state, char *piece, char *dense, size_t bytes) {
    (void)state;
    copy(piece, dense, bytes);
    return 0;
}

int bt_visit_pieces(const bt_operand *operand, char *dense, bt_visitor visit, void *state) {
    return visit_pieces(operand, dense, visit, state);
}

void bt_pack(const bt_operand *operand, char *dense) { visit_pieces(operand, dense, pack_piece, NULL); }
void bt_unpack(const bt_operand *operand, char *dense) { visit_pieces(operand, dense, unpack_piece, NULL); }
