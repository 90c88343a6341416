"""The standard's cases that Tenon does not pass. Any other that fails is a fault."""

import re

# Left out of the count, by a pattern for their names.
LEFT_ASIDE = {
    "image_decoder_.*": "Tenon does not decode images",
    "(adagrad|adam|momentum|nesterov_momentum|gradient_of_add).*": "Tenon does not train",
    "bernoulli.*|training_dropout(_default)?(_mask)?": "they expect NumPy's random stream",
}

NOISE = "it expects the rounding error of NumPy's float32 FFT, 1.9e-7, where the result is 0"

FAILURES = {
    "averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True": (
        "it counts as padding what `ceil_mode` adds past the input; ONNX Runtime does not"
    ),
    "dft_inverse": NOISE,
    "dft_inverse_opset19": NOISE,
}


def is_left_aside(name):
    return any(re.fullmatch(pattern, name) for pattern in LEFT_ASIDE)
