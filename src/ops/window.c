#include "ops/window.h"

tn_auto_pad tn_read_auto_pad(tn_lowering *op) {
    return (tn_auto_pad)choice_attribute(
        op, "auto_pad", (const char *[]){"NOTSET", "SAME_UPPER", "SAME_LOWER", "VALID", NULL});
}

const int64_t *tn_positive_attribute(tn_lowering *op, const char *name, int count) {
    const int64_t *values = counted_attribute(op, name, count, 1);
    for (int k = 0; k < count; k++)
        if (values[k] < 1 || values[k] > INT32_MAX)
            fail(op, "%s's %s hold %lld; each must be from 1 to 2^31 - 1", op->node->type, name,
                 (long long)values[k]);
    return values;
}

tn_sliding tn_read_window(tn_lowering *op, tn_value *x, tn_dims kernel) {
    return tn_slide_over(op, x->shape, kernel);
}

tn_sliding tn_slide_over(tn_lowering *op, tn_dims shape, tn_dims kernel) {
    int rank = kernel.rank;
    tn_auto_pad mode = tn_read_auto_pad(op);
    const int64_t *pads = counted_attribute(op, "pads", 2 * rank, 0);
    tn_sliding window = {kernel,
                         tn_positive_attribute(op, "strides", rank),
                         tn_positive_attribute(op, "dilations", rank),
                         kernel,
                         kernel,
                         kernel};
    for (int k = 0; k < rank; k++) {
        tn_dim extent = shape.at[2 + k], stride = size(op, window.strides[k]);
        tn_dim reach = tn_plus(tn_times(tn_plus(kernel.at[k], -1), window.dilations[k]), 1);
        if (mode == TN_SAME_UPPER || mode == TN_SAME_LOWER) {
            window.size.at[k] = tn_ceil_quotient(extent, stride);
            tn_dim covered = tn_add(tn_multiply(tn_plus(window.size.at[k], -1), stride), reach);
            tn_dim total = tn_max(tn_subtract(covered, extent), size(op, 0));
            window.before.at[k] = tn_quotient(tn_plus(total, mode == TN_SAME_LOWER), size(op, 2));
            window.after.at[k] = tn_subtract(total, window.before.at[k]);
            continue;
        }
        window.before.at[k] = size(op, mode == TN_VALID ? 0 : pads[k]);
        window.after.at[k] = size(op, mode == TN_VALID ? 0 : pads[rank + k]);
        tn_dim end = tn_add(extent, window.before.at[k]);
        tn_dim slack = tn_subtract(tn_add(end, window.after.at[k]), reach);
        window.size.at[k] = tn_plus(tn_quotient(slack, stride), 1);
        // Rounding up adds a window, unless it would start in the padding.
        if (integer_attribute(op, "ceil_mode", 0))
            window.size.at[k] =
                tn_min(tn_plus(tn_ceil_quotient(slack, stride), 1), tn_ceil_quotient(end, stride));
        tn_demand(tn_less(size(op, 0), window.size.at[k]),
                  "%s's window %s does not fit its input %s", op->node->type,
                  tn_shape_text(op->ir, kernel), tn_shape_text(op->ir, shape));
    }
    return window;
}

tn_dims tn_window_position(const tn_sliding *window, tn_dims output, tn_dims tap) {
    for (int k = 0; k < output.rank; k++)
        output.at[k] = tn_subtract(tn_add(tn_times(output.at[k], window->strides[k]),
                                          tn_times(tap.at[k], window->dilations[k])),
                                   window->before.at[k]);
    return output;
}
