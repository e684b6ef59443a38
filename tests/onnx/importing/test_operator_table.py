"""Every operator in every version and type, its gradient, and the page that lists them."""

import warnings

import numpy as np
import onnx
import pytest

import anydnn
from anydnn.onnx.registry import CONVERTERS, ON_HOST
from tests.support import onnx_operator_table as table
from tests.support.onnx_helpers import by_anydnn, by_onnx_reference, by_onnxruntime

PER_VERSION = 8
TOLERANCES = {"float16": 5e-3, "bfloat16": 4e-2}

# Examples on which onnxruntime differs from the result that the standard's suite gives for them.
WRONG_IN_ONNXRUNTIME = (
    "_dilations_same_upper",
    "_dilations_same_lower",
    "_to_FLOAT8E4M3FN",
    "mvn_zero_variance",
    "_mean",
    "_mean_integer",
    "_nan_key",
)
# In these types ONNX's reference alone runs the operator, and goes wrong.
WITHOUT_AN_ORACLE = {
    "GridSample": table.GROUPS["integers"],  # It rounds the weights to the input's type.
    "CenterCropPad": {"string"},  # It pads with the number 0.
    "Trilu": {"string"},
    # It rounds the weights or their sums to the input's type.
    **{name: {"int32", "int64"} for name in ("LinearRegressor", "TreeEnsembleRegressor")},
    "DequantizeLinear": {"float4e2m1"},  # It ignores the zero point.
}


def attempt(run, *example):
    try:
        with warnings.catch_warnings(action="ignore"):
            return run(*example)
    except Exception:
        return None


def agree(actual, expected, tolerance):
    if isinstance(actual, list | tuple):
        pairs = zip(actual, expected, strict=True)
        return all(agree(mine, theirs, tolerance) for mine, theirs in pairs)
    if actual is None or actual.dtype == object or np.shape(actual) != np.shape(expected):
        return np.array_equal(actual, expected)
    mine, theirs = (np.asarray(x).astype(float) for x in (actual, expected))
    scale = np.abs(theirs[np.isfinite(theirs)]).max(initial=1)
    return np.allclose(mine, theirs, tolerance, tolerance * scale, equal_nan=True)


@pytest.mark.peers
def test_every_version_against_onnxruntime():
    wrong, compared = [], 0
    for key, versions in table.schemas().items():
        for schema in versions:
            left = PER_VERSION
            for model, feed in table.examples(key):
                if left and not model.graph.name.endswith(WRONG_IN_ONNXRUNTIME):
                    example = table.rebuilt(model, feed, schema)
                    if (expected := attempt(by_onnxruntime, *example)) is not None:
                        left -= 1
                        if not agree(by_anydnn(*example, "reference"), expected, 1e-3):
                            wrong.append((key[1], schema.since_version, model.graph.name))
            compared += left < PER_VERSION
    print(f"{compared} of {sum(map(len, table.schemas().values()))} versions were compared")
    assert wrong == []
    assert compared >= 500


def in_float32(model, feed):
    wide = {n: x.astype("float32") if "float" in x.dtype.name else x for n, x in feed.items()}
    return by_onnxruntime(*table.rebuilt(model, wide))


@pytest.mark.peers
def test_every_type_agrees_with_an_oracle():
    wrong, compared = [], 0
    for key, versions in table.schemas().items():
        for name in sorted(table.allowed_types(versions[-1])):
            if not (example := table.retyped(key, name)):
                continue
            try:
                actual = by_anydnn(*example, "reference")
            except anydnn.UnsupportedError:
                assert name not in table.PLAIN
                continue
            for port, result in zip(example[0].graph.output, actual, strict=True):
                code = port.type.tensor_type.elem_type
                if code and result.dtype != onnx.helper.tensor_dtype_to_np_dtype(code):
                    wrong.append((key[1], name, result.dtype))
            oracles = (
                attempt(run, *example) for run in (by_onnxruntime, by_onnx_reference, in_float32)
            )
            verdicts = (
                agree(actual, x, TOLERANCES.get(name, 1e-4)) for x in oracles if x is not None
            )
            if (
                name not in WITHOUT_AN_ORACLE.get(key[1], ())
                and (first := next(verdicts, None)) is not None
            ):
                compared += 1
                wrong += [] if first or any(verdicts) else [(key[1], name)]
    print(f"{compared} pairs of an operator and a type were compared")
    assert wrong == []
    assert compared >= 1400


@pytest.mark.peers
def test_gradients_against_differences():
    wrong = [
        (key[1], name, pair)
        for key in table.operators()
        for name, pairs in (table.gradients_of(key) or {}).items()
        for pair in pairs
        if pair[0] != pytest.approx(pair[1], rel=0.01, abs=1e-9)
    ]
    assert wrong == []


def test_what_the_standard_calls_differentiable_has_a_gradient():
    lacking = [
        (key[1], formal.name)
        for key, versions in table.schemas().items()
        for formal in versions[-1].inputs
        if formal.differentiation_category.name == "Differentiable"
        and formal.name not in table.gradients_of(key)
    ]
    assert lacking == [("Hardmax", "input")]  # Its gradient is zero wherever it has one.


def test_the_page_is_current():
    assert table.PAGE.read_text("utf-8") == table.page()


@pytest.mark.large
@pytest.mark.parametrize("key", sorted(CONVERTERS), ids=".".join)
def test_symbolic_sizes_on_opencl(key, device):
    tensors_only = [case for case in table.examples(key) if table.has_only_tensors(case[0])]
    if not tensors_only or key[1] in ON_HOST:
        pytest.skip("no example has just tensors on the device")
    for original, feed in tensors_only[:2]:
        proto = onnx.ModelProto.FromString(original.SerializeToString())
        dims = [d for port in proto.graph.input for d in port.type.tensor_type.shape.dim]
        for dim in (dim for dim in dims if dim.dim_value > 1):
            dim.dim_param = f"size {dim.dim_value}"
        model = anydnn.load(proto, device=device)
        # As if it had seen other sizes.
        model.runner.programs.declare({})  # every dimension varies
        tolerance = 2e-2 if any(x.dtype.itemsize == 2 for x in feed.values()) else 1e-4
        assert agree(
            list(model.run(feed).values()), by_anydnn(original, feed, "reference"), tolerance
        )
