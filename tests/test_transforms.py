"""DFT, STFT and Det, against NumPy in float64."""

import numpy as np
import pytest

rng = np.random.default_rng(0)

CUDA = pytest.param("cuda", marks=pytest.mark.gpu)
uncompiled = pytest.mark.parametrize("device", ["reference", CUDA], indirect=True)


def floats(*shape):
    return rng.normal(size=shape).astype(np.float32)


def as_complex(x):
    return x.astype(np.float64) @ np.array([1, 1j][: x.shape[-1]])


def as_pairs(z):
    return np.stack([z.real, z.imag], -1).astype(np.float32)


@pytest.mark.parametrize("length", [1, 13, 360, 67])
@uncompiled
def test_dft_of_a_known_length(device, length):
    model = f"""g (float[2, {length}, 3, 2] x) => (float[] y) <int64 axis = {{1}}> {{
        y = DFT(x, , axis)
    }}"""
    x = floats(2, length, 3, 2)
    device.check(model, {"x": x}, expected=[[as_pairs(np.fft.fft(as_complex(x), axis=1))]])


def test_dft_of_many_rows(device):
    x = floats(20, 96, 2)
    model = "g (float[20, 96, 2] x) => (float[] y) { y = DFT(x) }"
    device.check(model, {"x": x}, expected=[[as_pairs(np.fft.fft(as_complex(x)))]])


def test_real_dft_and_back_at_any_length(reference):
    model = """g (float[B, N, 1] x, int64 n) => (float[] spectrum, float[] back) {
        spectrum = DFT<onesided = 1>(x, n)
        back = DFT<onesided = 1, inverse = 1>(spectrum, n)
    }"""
    sizes = [(20, 20), (20, 31), (20, 17), (300, 251)]
    data_sets = [{"x": floats(2, size, 1), "n": np.array(n)} for size, n in sizes]
    spectra = [np.fft.rfft(as_complex(d["x"]).real, int(d["n"])) for d in data_sets]
    expected = [
        [as_pairs(spectrum), as_pairs(np.fft.irfft(spectrum, n))[..., :1]]
        for spectrum, (_, n) in zip(spectra, sizes, strict=True)
    ]
    reference.check(model, *data_sets, expected=expected)


def test_a_long_dft_of_prime_length_keeps_float64s_precision(cpu):
    model = "g (double[1, 100003, 2] x) => (double[] y) { y = DFT<inverse = 1>(x) }"
    x = rng.normal(size=(1, 100003, 2))
    y = cpu.run(model, {"x": x}, opset=17)["y"]
    np.testing.assert_allclose(as_complex(y), np.fft.ifft(as_complex(x)), rtol=0, atol=1e-15)


@uncompiled
def test_stft(device):
    model = """g (float[B, N, 1] x, float[40] window) => (float[B, F, 21, 2] y)
        <int64 step = {16}> {
        y = STFT(x, step, window)
    }"""
    device.check(model, *({"x": floats(2, n, 1), "window": floats(40)} for n in (200, 40, 71)))


@pytest.mark.parametrize("length", [2, 6, 15, 134, 360])
@pytest.mark.parametrize("inverse", [0, 1])
@uncompiled
def test_real_dft_of_a_known_length(device, length, inverse):
    model = f"g (float[3, {length}, 1] x) => (float[] y) {{ y = DFT<inverse = {inverse}>(x) }}"
    x = floats(3, length, 1)
    spectrum = (np.fft.ifft if inverse else np.fft.fft)(as_complex(x))
    device.check(model, {"x": x}, expected=[[as_pairs(spectrum)]])


@pytest.mark.parametrize("length", [20, 25])
def test_the_faint_terms_of_a_steady_signal_have_a_phase(device, length):
    """Vocoders take Atan(imaginary / real) of such frames wherever speech is unvoiced."""
    model = f"""g (float[B, {length}, 1] x, float[{length}] window) => (float[] y, float[] phase)
        <int64 zero = {{0}}, int64 one = {{1}}> {{
        y = STFT(x, one, window)
        real = Gather<axis = 3>(y, zero)
        imaginary = Gather<axis = 3>(y, one)
        slope = Div(imaginary, real)
        phase = Atan(slope)
    }}"""
    window = np.hanning(length + 1)[:-1].astype(np.float32)
    x = floats(16, 1, 1).repeat(length, 1)
    got = device.run(model, {"x": x, "window": window})
    spectrum = np.fft.rfft(as_complex(x).real * window)[:, None]
    assert np.isfinite(got["phase"]).all()
    np.testing.assert_allclose(as_complex(got["y"]), spectrum, rtol=1e-4)


def test_faint_terms_keep_their_phase_in_float16(device):
    model = """g (float[B, 20, 1] x, float[20] window) => (float[] polar)
        <int64 zero = {0}, int64 one = {1}, int64[1] last = {3}> {
        y = STFT(x, one, window)
        real = Gather<axis = 3>(y, zero)
        imaginary = Gather<axis = 3>(y, one)
        slope = Div(imaginary, real)
        phase = Atan(slope)
        size = ReduceL2<keepdims = 0>(y, last)
        polar = Concat<axis = 1>(phase, size)
    }"""
    x, window = floats(16, 20, 1) * np.float32(1e-9), floats(20)
    got = device.run(model, {"x": x, "window": window}, flags=["--precision", "fp16"])
    spectrum = np.fft.rfft(as_complex(x).real * window)[:, None]
    phase = np.arctan(spectrum.imag / spectrum.real)
    np.testing.assert_allclose(got["polar"][:, :1], phase, atol=2e-3)


@pytest.mark.parametrize("size", [1, 3, 4, 20])
@uncompiled
def test_det(device, size):
    model = f"g (float[2, B, {size}, {size}] x) => (float[2, B] y) {{ y = Det(x) }}"
    x = floats(2, 3, size, size) / np.float32(size**0.4)
    x[0, 0] = np.eye(size)[::-1]
    x[0, 1, :, 0] = 0
    device.check(model, {"x": x}, expected=[[np.linalg.det(x.astype(float)).astype(np.float32)]])
