"""`gemm_matrix` over an emulation of each maker's instruction, and on a card that has one."""

import numpy as np
import pytest

import anydnn
from anydnn import ops
from anydnn.kernels.matrix import gemm
from anydnn.target.families import EXAMPLES, target_named
from tests.support import Case, assert_alike, gemm_cases, noise
from tests.support.emulation import emulating, unquestioned, with_a_wrong_lane
from tests.support.packed_products import Quantised
from tests.support.products import TOLERANCES, check_ragged_tiles, force, integers, wide

INSTRUCTIONS = {
    f"{family} {x.title}": (family, x.operand_types)
    for family in EXAMPLES
    for x in target_named(family).matrix_instructions
    if x.file
}
FAMILIES = [family for family, types in INSTRUCTIONS.values() if types == ("float16",)]
BYTES = [key for key, (_, types) in INSTRUCTIONS.items() if "int8" in types]


def both_ways(dtype):
    case, a, b = Case(), noise(72, 104, dtype=dtype), noise(104, 45, dtype=dtype)
    case.expect(case.input(a) @ b, wide(a) @ wide(b), TOLERANCES[dtype])
    case.expect(case.input(a.T.copy()).T @ case.input(b), wide(a) @ wide(b), TOLERANCES[dtype])
    return case


@pytest.mark.parametrize("key", [key for key in INSTRUCTIONS if key not in BYTES])
def test_floats(key, tmp_path):
    family, (dtype,) = INSTRUCTIONS[key]
    force(both_ways(dtype), emulating(family, tmp_path), "gemm_matrix")


@pytest.mark.peers
@pytest.mark.parametrize("key", BYTES)
def test_integers_of_either_sign(key, tmp_path):
    (family, types), case = INSTRUCTIONS[key], Case()
    for n, (left, right) in enumerate((x, y) for x in types for y in types):
        a, b = integers(left, 48, 150), integers(right, 150, 48)
        case.expect(ops.integer_matmul(case.input(a), b), wide(a) @ wide(b), 0)
        if n % 3 == 0:
            y = ops.integer_matmul(case.input(a.T.copy()).T, case.input(b))
            case.expect(y, wide(a) @ wide(b), 0)
    force(case, emulating(family, tmp_path), "gemm_matrix")


@pytest.mark.peers
@pytest.mark.parametrize("family", FAMILIES)
def test_every_tile_that_is_offered(family, tmp_path):
    device, a, b = emulating(family, tmp_path), *noise(2, 136, 136, dtype="float16")
    offered = 0
    for tile in gemm.TILES:
        case = Case()
        case.expect(case.input(a) @ b, wide(a) @ wide(b), TOLERANCES["float16"])
        try:
            force(case, device, "gemm_matrix", **dict(zip(gemm.PARAMETERS, tile, strict=True)))
            offered += 1
        except anydnn.UnsupportedError as error:
            assert "has no candidate" in str(error)
    assert offered >= 4


@pytest.mark.peers
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("operand", ["a", "b", "totals"])
def test_a_planted_error_in_a_lane_table_is_caught(family, operand, tmp_path):
    device = emulating(family, tmp_path)
    device.target = with_a_wrong_lane(device.target, operand)
    with pytest.raises(AssertionError, match="y 0"):
        force(both_ways("float16"), device, "gemm_matrix")


def test_decoded_weights_and_what_is_not_finite(tmp_path):
    x, weights = noise(40, 128, dtype="float16"), Quantised(128, 48, dtype="float16")
    x[3, 5], x[7, 127] = np.nan, np.inf
    t = anydnn.Topology()
    t.output("y", weights.times(t.input("x", x.shape, x.dtype)))
    network = anydnn.Network(t, device=emulating("amd-rdna3", tmp_path))
    with np.errstate(invalid="ignore"):
        assert_alike(network.run({"x": x})["y"], wide(x) @ weights.numbers, 2e-3)
    assert [kernel["kernel"] for kernel in network.plan()["kernels"]] == ["gemm_matrix"]


CHECKS = (
    gemm_cases.check_either_axis,
    gemm_cases.check_split_k,
    gemm_cases.check_known_operands,
    gemm_cases.check_convolutions,
    check_ragged_tiles,
    gemm_cases.check_changing_sizes,
)


@pytest.mark.large
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("check", CHECKS)
def test_what_every_member_must_pass(check, family, tmp_path):
    check(emulating(family, tmp_path), "gemm_matrix", "float16")


@pytest.mark.parametrize("check", CHECKS)
def test_on_the_card_itself(check, device):
    """NVIDIA's later cards have Turing's instruction too."""
    target = device.target
    target = target.portable().as_nvidia(75) if target.nvidia_sm >= 75 else target
    if not target.instruction_for("float16"):
        pytest.skip("it needs a GPU with a matrix instruction")
    check(unquestioned(device, target), "gemm_matrix", "float16")
