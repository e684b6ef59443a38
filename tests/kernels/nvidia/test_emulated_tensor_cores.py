"""The mma.sync kernels on a CPU driver, with each PTX instruction replaced by plain OpenCL C.

This checks their indexing where there is no GPU. Only a GPU checks the instructions themselves.
"""

import numpy as np
import pytest

from anydnn import ops
from tests.support import Case, kernels_of, noise
from tests.support.products import check_ragged_tiles, integers, wide

pytestmark = pytest.mark.large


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


def test_ragged_tiles(emulated):
    check_ragged_tiles(emulated, "gemm_mma", "float16", rows=64, columns=32)
