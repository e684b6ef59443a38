"""The operators of ai.onnx.ml but for trees, and casts of strings, against onnxruntime."""

import numpy as np
import pytest
from onnx import TensorProto, helper

import anydnn
from tests.support.onnx_helpers import by_anydnn, by_onnxruntime, ints, one_node, parse
from tests.support.onnx_ml import CASES, X, assert_like_onnxruntime, ml_node, svm


@pytest.mark.parametrize("name", CASES)
def test_like_onnxruntime(name):
    assert_like_onnxruntime(*CASES[name], "reference")


@pytest.mark.parametrize("name", ["svc of 4 with probabilities", "labels of floats"])
def test_on_a_device(name, device):
    assert_like_onnxruntime(*CASES[name], device)


def test_a_missing_feature_gives_no_probabilities():
    x = np.where(np.arange(20)[:, None] == 3, np.nan, X)
    _, scores = by_anydnn(*svm(3, probabilities=True, x=x), "reference")
    assert np.isnan(scores[3]).all() and np.isnan(scores).sum() == 3


def of_a_map(operator, given, value_type, **attributes):
    model, _ = ml_node(operator, [X], **attributes)
    key = TensorProto.STRING if isinstance(next(iter(given)), str) else TensorProto.INT64
    values = helper.make_tensor_type_proto(value_type, [])
    model.graph.input[0].type.CopyFrom(helper.make_map_type_proto(key, values))
    return model, {"x0": given}


@pytest.mark.parametrize(
    "case",
    [
        of_a_map("DictVectorizer", {"b": 2.5, "x": 1.0}, 1, string_vocabulary=["a", "b"]),
        of_a_map("DictVectorizer", {4: 0.5}, 1, int64_vocabulary=[4, 1]),
        *(
            of_a_map("CastMap", {3: 1.5, 0: -2.0, 9: 1.0}, 1, cast_to=to, map_form=form, max_map=4)
            for to in ("TO_FLOAT", "TO_INT64", "TO_STRING")
            for form in ("DENSE", "SPARSE")
        ),
    ],
)
def test_maps_as_inputs(case):
    assert_like_onnxruntime(*case, "reference")


def test_maps_of_strings():
    """onnxruntime's Python interface cannot take them."""
    given = {2: "7", 1: "-3"}, TensorProto.STRING
    cases = of_a_map("CastMap", *given), of_a_map("DictVectorizer", *given, int64_vocabulary=[2, 0])
    assert [by_anydnn(*case, "reference")[0].tolist() for case in cases] == [[[-3, 7]], [["7", ""]]]


@pytest.mark.parametrize("given", [{1: 2.0}, [{"a": 1.0}] * 2, {"a": "x"}, {"a": [1, 2]}, X, None])
def test_a_wrong_map_is_named(given):
    model, _ = of_a_map("DictVectorizer", {"a": 1}, 1, string_vocabulary=["a"])
    with pytest.raises(anydnn.InputError, match="the input 'x0' must"):
        by_anydnn(model, {"x0": given}, "reference")


@pytest.mark.parametrize("text", ["", "1_0", "twelve", "nan", "1e30", "١"])  # noqa: RUF001
def test_a_string_that_is_no_integer_is_named(text):
    case = one_node("Cast", [np.array([text], object)], to=TensorProto.INT64)
    with pytest.raises(anydnn.InputError, match=f"the string {text!r} cannot be read as int64"):
        by_anydnn(*case, "reference")


def test_an_unknown_category_is_an_error_if_the_model_says_so(device):
    case = ml_node("OneHotEncoder", [ints(4, 5)], cats_int64s=[4, 1], zeros=0)
    with pytest.raises(anydnn.InputError, match="none of the categories"):
        by_anydnn(*case, device)


def test_what_lies_between_two_casts_runs_on_the_device(device):
    proto = parse("""g (string[n] x) => (string[n] y) {
        same = Identity(x)
        number = Cast<to=1>(same)
        square = Mul(number, number)
        text = CastLike(square, x)
        y = StringConcat(text, x)
    }""")
    model, feed = anydnn.load(proto, device=device), {"x": np.array(["1.5", "-2"], object)}
    assert model(**feed).tolist() == by_onnxruntime(proto, feed)[0].tolist() == ["2.251.5", "4-2"]
    assert "Mul" in {x["type"] for x in model.describe()}
