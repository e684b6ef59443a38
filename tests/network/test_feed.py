"""What a run accepts as an input, and what it says about the rest."""

import array
import re

import numpy as np
import pytest
from PIL import Image

import anydnn

X = np.arange(6, dtype=np.float32).reshape(2, 3)


def doubling(shape=("rows", 3), dtype="float32", *, device):
    topology = anydnn.Topology()
    topology.output("y", topology.input("x", shape, dtype) * 2)
    network = anydnn.Network(topology, device=device)
    return lambda x: np.asarray(network.run({"x": x})["y"])


def offering(x, *names):
    """An object with these of an array's protocols, and no other."""
    return type(
        "Foreign", (), {name: property(lambda _, n=name: getattr(x, n)) for name in names}
    )()


def test_every_protocol_is_taken_with_any_strides(device):
    run = doubling(device=device)
    for x in (X, X.T.copy().T, np.repeat(X, 2, 1)[:, ::2], X[::-1].copy()[::-1], X.astype("f8")):
        protocols = [["__array__"], ["__array_interface__"], ["__dlpack__", "__dlpack_device__"]]
        for given in (x, memoryview(x), *(offering(x, *names) for names in protocols)):
            np.testing.assert_array_equal(run(given), 2 * X)
            np.testing.assert_array_equal(anydnn.to_device(given, device).numpy(), X)
    for given in (X.astype(">f4"), X.tolist(), [[0, 1, 2], (3, 4, 5)], list(X)):
        np.testing.assert_array_equal(run(given), 2 * X)
    assert doubling([2], "int64", device="reference")(array.array("h", [1, 2])).tolist() == [2, 4]


@pytest.mark.peers
def test_pytorchs_tensors_are_taken():
    torch = pytest.importorskip("torch")
    x = torch.tensor(X.T.copy()).T
    for given in (x, x.clone().requires_grad_(), x.bfloat16(), x.double()):
        np.testing.assert_array_equal(doubling(device="reference")(given), 2 * X)
    with pytest.raises(anydnn.InputError, match="the input 'x' cannot be made from this Tensor"):
        doubling(device="reference")(x.to("meta"))


@pytest.mark.parametrize(
    ("declared", "given", "message"),
    [
        ({}, X[0], "must have the shape ('rows', 3), but it has (3,); x[None] would fit"),
        ({}, X.T, "must have the shape ('rows', 3), but it has (3, 2)"),
        ({"shape": (1, 3, 4, 5)}, np.ones((4, 5, 3)), "x[None].transpose(0, 3, 1, 2) would fit"),
        ({}, X.astype(np.uint8), "must be float32, but it is uint8"),
        ({}, Image.new("L", (3, 2)), "must be float32, but it is uint8"),
        ({}, X.astype(np.complex64), "but it is complex64"),
        ({}, None, "must be float32, but it is None"),
        ({}, "x.npy", "must be float32, but it is a str"),
        ({}, [[1, 2, 3], [4]], "cannot be made from this list"),
        ({}, X.astype("f8") * 1e39, "cannot hold its value 1e+39"),
        ({"dtype": "int32"}, X, "must be int32, but it is float32"),
        ({"dtype": "int32"}, [[0, 1, 2**31]], "cannot hold its value 2147483648"),
    ],
)
def test_a_wrong_input_says_what_was_expected(declared, given, message):
    with pytest.raises(anydnn.InputError, match=f"^the input 'x' .*{re.escape(message)}"):
        doubling(**declared, device="reference")(given)
