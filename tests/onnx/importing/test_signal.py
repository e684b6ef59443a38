"""DFT and STFT, against NumPy in float64."""

import numpy as np
import pytest

import anydnn
from tests.support.onnx_helpers import (
    by_anydnn,
    normal,
    one_node,
    parse,
    relative_error,
    with_gradient,
)


def as_complex(x):
    return x.astype(np.float64) @ np.array([1, 1j])[: x.shape[-1]]


def as_pairs(z):
    return np.stack([z.real, z.imag], -1)


def dft(x, device, length=None, **attributes):
    inputs = [x] if length is None else [x, np.int64(length)]
    return by_anydnn(*one_node("DFT", inputs, constant=[1], **attributes), device)[0]


@pytest.mark.parametrize("length", [1, 2, 64, 65, 251, 257, 400, 2 * 1009, 4096, 67 * 71, 30030])
def test_any_length_in_each_form(length):
    x = normal(2, length, 2, dtype=np.float64)
    z, half = as_complex(x), x[:, : length // 2 + 1]
    for found, wanted in [
        (dft(x, "reference"), as_pairs(np.fft.fft(z))),
        (dft(x, "reference", inverse=1), as_pairs(np.fft.ifft(z))),
        (dft(x, "reference", length + 3), as_pairs(np.fft.fft(z, length + 3))),
        (dft(x[..., :1], "reference", onesided=1), as_pairs(np.fft.rfft(z.real))),
        (
            dft(half, "reference", length, inverse=1, onesided=1),
            np.fft.irfft(as_complex(half), length)[..., None],
        ),
    ]:
        assert found.shape == wanted.shape
        assert relative_error(found, wanted) < 1e-14


@pytest.mark.parametrize(("length", "kernels"), [(65536, 6), (10007, 14)])
def test_a_long_transform_is_accurate_and_takes_few_kernels(length, kernels, device):
    proto, feed = one_node("DFT", [x := normal(1, length, 2)])
    model = anydnn.load(proto, device=device)
    assert relative_error(model(**feed), as_pairs(np.fft.fft(as_complex(x)))) < 1e-6
    assert model.stats.kernels <= kernels


def test_lengths_between_two_powers_of_two_share_a_program(device):
    model = anydnn.load(parse("g (float[2, n, 1] x) => (float[] y) { y = DFT(x) }"), device=device)
    for length in (20, 21, 32, 17):
        y = model(x := normal(2, length, 1))
        assert relative_error(y, as_pairs(np.fft.fft(as_complex(x)))) < 1e-6
        assert not y[:, [0, 0 if length % 2 else length // 2], 1].any()
    assert model.stats.compilations == 2


def test_frames_and_their_gradient(device):
    signal, window, weights = normal(2, 1040, 1), np.hanning(400), normal(2, 5, 201, 2)
    inputs = [signal, np.int64(160), np.float32(window)]
    proto, feed = one_node("STFT", inputs, constant=[1, 2])
    y, slope = by_anydnn(with_gradient(proto, ["x0"], weights), feed, device)
    places = np.arange(5)[:, None] * 160 + np.arange(400)
    assert relative_error(y, as_pairs(np.fft.rfft(signal[:, places, 0] * window))) < 1e-6
    of_frames = np.fft.ifft(as_complex(weights), 400, norm="forward").real * window
    wanted = np.zeros((2, 1040))
    np.add.at(wanted, (slice(None), places), of_frames)
    assert relative_error(slope[..., 0], wanted) < 1e-6


@pytest.mark.parametrize("length", [100, 257])
def test_a_nan_fills_its_own_row_alone(length):
    x = normal(3, length, 1)
    x[1, 7] = np.nan
    assert (np.isnan(dft(x, "reference")) == np.array([0, 1, 0])[:, None, None]).all()


@pytest.mark.parametrize(("length", "cause"), [(0, "positive length"), (2**27, "at most")])
def test_a_bad_length(length, cause):
    with pytest.raises(anydnn.ModelError, match=cause):
        dft(normal(1, 4, 1), "reference", length)
