"""The standard's cases that Tenon does not pass. Any other that fails is a fault."""

from fnmatch import fnmatchcase

import ml_dtypes
import onnx

# Left out of the count: why, and patterns for their names.
LEFT_ASIDE = {
    "Tenon does not decode images": ["image_decoder_*"],
    "Tenon does not train": ["adagrad*", "adam*", "*momentum*", "gradient_of_*"],
    "they expect NumPy's random stream": [
        "bernoulli*",
        "training_dropout",
        "training_dropout_default*",
        "training_dropout_mask",
    ],
}

NOISE = "it expects the rounding error of NumPy's float32 FFT, 1.9e-7, where the result is 0"

ROUNDED = "it expects a float16 rounding after each step, and allows less than two last places"
UNDEFINED = "made with ml_dtypes 0.7, it expects 0 of an out-of-range float, which Tenon wraps"
CORRECTED = "onnx 1.24 corrected it, and Tenon passes it as corrected"

FAILURES = {
    "attention_4d_causal_fp16": ROUNDED,
    "attention_4d_causal_fp16_expanded": ROUNDED,
    "attention_4d_gqa_with_past_and_present_fp16": ROUNDED,
    "geglu_float16": "for a float16 result the GPU's erf is within 7e-7, and this allows 1e-7",
    **{
        pattern.format(f"{source}_to_{target}"): UNDEFINED
        for pattern in ["cast_{}", "castlike_{}", "castlike_{}_expanded"]
        for source in ["FLOAT", "FLOAT16"]
        for target in ["INT2", "INT4", "UINT2", "UINT4"]
    },
    "averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True": (
        "it counts as padding what `ceil_mode` adds past the input; ONNX Runtime does not"
    ),
    "dft_inverse": NOISE,
    "dft_inverse_opset19": NOISE,
    "maxunpool_export_with_output_shape": CORRECTED,
    "resize_downsample_scales_cubic_align_corners": CORRECTED,
    "resize_downsample_scales_linear_align_corners": CORRECTED,
}


def _release(package):
    return tuple(map(int, package.__version__.split(".")[:2]))


def may_fail():
    """The names of the cases that may fail with these releases of onnx and ml_dtypes."""
    holds = {CORRECTED: _release(onnx) < (1, 24), UNDEFINED: _release(ml_dtypes) >= (0, 7)}
    return {name for name, why in FAILURES.items() if holds.get(why, True)}


def matches(name, patterns):
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def is_left_aside(name):
    return any(matches(name, patterns) for patterns in LEFT_ASIDE.values())
