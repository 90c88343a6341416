// Whole-tensor building blocks over tn_map and the other primitives. Axes are not negative here,
// and shapes are taken to fit: the caller has checked them and reported in ONNX's terms.
#pragma once

#include "ir/graph.h"

// ---- Shapes and indices ----

tn_dims tn_dims_insert(tn_dims dims, int position, tn_dim dim); // fails past TN_MAX_RANK
tn_dims tn_dims_append(tn_dims dims, tn_dim dim);
tn_dims tn_dims_remove(tn_dims dims, int position);
tn_dims tn_dims_set(tn_dims dims, int position, tn_dim dim);
tn_dims tn_dims_range(tn_dims dims, int first, int end);
tn_dims tn_dims_join(tn_dims front, tn_dims back);

// NumPy's broadcasting. False if the shapes do not broadcast.
bool tn_broadcast_shapes(tn_dims a, tn_dims b, tn_dims *result);

// The index into `shape` for an index into `whole`, a shape that it broadcasts to.
tn_dims tn_broadcast_index(tn_dims shape, tn_dims whole, tn_dims index);

// x's element for the map of shape `whole`.
tn_expr *tn_load_broadcast(tn_value *x, tn_dims whole);

// The element at a row-major position; and that of a value with one element.
tn_expr *tn_load_flat(tn_value *x, tn_dim position);
tn_expr *tn_load_scalar(tn_value *x);

// ---- Views ----

tn_value *tn_reshape(tn_value *x, tn_dims shape);
// Output axis k is x's axis order[k].
tn_value *tn_transpose(tn_value *x, const int *order);
tn_value *tn_move_axis(tn_value *x, int from, int to);
tn_value *tn_expand(tn_value *x, tn_dims shape);
tn_value *tn_slice(tn_value *x, int axis, tn_dim start, tn_dim length);
// x with zeros after it along an axis, up to a multiple of `alignment`.
tn_value *tn_padded_to_multiple(tn_value *x, int axis, int64_t alignment);

// ---- Maps ----

tn_value *tn_concat(tn_value *const *parts, int count, int axis);
tn_value *tn_convert_value(tn_value *x, tn_type type);

// Combines x over the axes in `mask`, which stay with extent 1. A narrow float gives float32.
tn_value *tn_reduce_axes(tn_value *x, tn_op combine, uint64_t mask);

// x's element, or `outside` where the index is out of range.
tn_expr *tn_load_padded(tn_value *x, tn_dims index, tn_expr *outside);

// The low nibble of a uint8 for an even `place`, and the high one for an odd.
tn_expr *tn_nibble_of(tn_expr *byte, tn_dim place);

// A float type of at least 32 bits for x's intermediate results; an integer type is left as it is.
tn_type tn_wide_type(tn_type type);

tn_value *tn_softmax(tn_value *x, uint64_t mask);

// ---- Other primitives ----

// [..., M, K] times [..., K, N], with equal leading dimensions or none on b.
tn_value *tn_matmul(tn_value *a, tn_value *b);

// A CONV node; `bias` may be NULL. `padding` is above and to the left, `size` the output's (OH,
// OW).
tn_value *tn_conv(tn_value *x, tn_value *weights, tn_value *bias, tn_window window, tn_dims padding,
                  tn_dims size);

// How a window slides through the slices of some volumes, which have `in` slices and give `out`.
typedef struct tn_slicing {
    int64_t taps, stride, dilation;
    tn_dim padding, volumes, in, out;
} tn_slicing;

// A CONV node's. One of images has a volume of one slice for each.
tn_slicing tn_slicing_of(const tn_node *conv);

// A CONV node that has slices, of x [N, D, H, W, C].
tn_value *tn_sliced_conv(tn_value *x, tn_value *weights, tn_value *bias, tn_window window,
                         tn_dims padding, tn_dims size, tn_slicing slicing);

// x [N, D, ..., C] as [N * OD, ..., groups * T * C / groups]: each place of the window among the
// slices is an image, and each of its taps is more channels.
tn_value *tn_stacked_slices(tn_value *x, tn_slicing slicing, int64_t groups);

// A SCATTER node: `update` and `index` are over tn_axes(domain). `active` may be NULL.
tn_value *tn_scatter(tn_value *base, tn_dims domain, tn_dims index, tn_expr *update, tn_op combine,
                     tn_expr *active);

// A shape with one dimension moved to its end, and the index into `shape` for the new one's axes.
tn_dims tn_with_axis_last(tn_dims shape, int axis, tn_dims *index);

// Whether a map's load takes the element at the map's own place in memory.
bool tn_loads_in_place(const tn_value *map, tn_expr *load);

// How many it has at the sizes that the symbols hint at.
int64_t tn_expected_elements(const tn_value *value);
