"""The mma.sync kernels on a CPU driver, with each PTX instruction replaced by plain OpenCL C.

This checks their indexing where there is no GPU. Only a GPU checks the instructions themselves.
"""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from anydnn import ops, runtime
from anydnn.kernels import accessors
from tests import test_attention, test_gemm, test_inspection
from tests.support import Case, kernels_of, noise
from tests.test_quantized import integers, wide

pytestmark = pytest.mark.large

REGION_BYTES, MOST_GROUPS = 2**19, 256


@pytest.fixture
def emulated(monkeypatch, tmp_path):
    device, memory = runtime.select_device("cpu"), np.zeros(MOST_GROUPS * REGION_BYTES, np.uint8)
    where = f"#define HOST_ADDRESS {memory.ctypes.data}UL\n#define REGION_BYTES {REGION_BYTES}\n"
    text, real = (
        where + Path(__file__).with_name("emulated_nvidia.cl").read_text(),
        accessors.template_text,
    )
    monkeypatch.setattr(
        accessors, "template_text", lambda f: text if f == "nvidia/instructions.cl" else real(f)
    )
    target = replace(
        device.target.portable().as_nvidia(80), local_bytes=163 * 1024, compute_units=2
    )
    monkeypatch.setattr(device, "target", target)
    monkeypatch.setenv("ANYDNN_CACHE_DIR", str(tmp_path))
    yield device
    device.synchronize()


@pytest.mark.parametrize(
    "parameters", [{"rows": 64}, {"rows": 64, "splits": 2}, {"persistent": True}], ids=str
)
def test_products(emulated, parameters):
    case, a, b = Case(), noise(140, 136, dtype="float16"), noise(136, 264, dtype="float16")
    wanted = a.astype(np.float64) @ b.astype(np.float64)
    case.expect(case.input(a) @ b, wanted, 5e-4)
    case.expect(case.input(a.T.copy()).T @ case.input(b), wanted, 5e-4)
    a, b = integers("uint8", 140, 272), integers("int8", 272, 264)
    case.expect(ops.integer_matmul(case.input(a), case.input(b)), wide(a) @ wide(b), 0)
    case.expect(ops.integer_matmul(case.input(b.T.copy()), b), wide(b.T) @ wide(b), 0)
    network = case.check(device=emulated, kernels={"gemm": ("gemm_mma", parameters)})
    assert "gemm_mma" in kernels_of(network)


@pytest.mark.parametrize(
    ("test", "dtype"),
    [
        (test_attention.test_as_exporters_spell_it, "float16"),
        (test_attention.test_gradients_with_dropout, "bfloat16"),
        (test_attention.test_lengths_that_change, "float16"),
        (test_attention.test_a_nan_or_an_empty_row_shows_as_it_would_unfused, "float16"),
    ],
)
def test_attention_kernels(emulated, test, dtype):
    test(emulated, "attention_mma", dtype)


def test_ragged_tiles(emulated):
    test_gemm.test_a_residual_and_an_update_in_place_on_ragged_tiles(
        emulated, "gemm_mma", "float16", rows=64, columns=32
    )


def test_sums_in_the_epilogue(emulated):
    test_gemm.test_batch_statistics_after_a_convolution(emulated, "gemm_mma", rows=128, columns=64)


def test_a_kept_scale_stays_out_of_the_tensor_cores(emulated):
    test_inspection.test_a_scale_that_is_kept_in_float32_is_not_folded_into_16_bit_weights(emulated)
