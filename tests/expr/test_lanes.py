"""An element's result does not depend on its neighbours in a vector, on any driver."""

import numpy as np
import pytest

import anydnn
from anydnn.expr.functions import CHEAP, FUNCTIONS
from anydnn.graph.compute import Map
from tests.support import Case

NEIGHBOURS = [0, np.inf, -np.inf, np.nan, 1e30, -1e8]
FAULTY_SOMEWHERE = ["sin", "cos", "tan", "power", "fmod"]
LIBRARY = [name for name, x in FUNCTIONS.items() if x.cost > CHEAP and name != "erf_plus_one"]


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    "names", [FAULTY_SOMEWHERE, pytest.param(LIBRARY, marks=pytest.mark.large)], ids=["some", "all"]
)
def test_an_extreme_neighbour_spoils_no_function(each_device, dtype, names):
    if dtype == "float64" and not each_device.target.float64:
        pytest.skip("the device has no float64")
    random = np.random.default_rng(0)
    x, y = (random.standard_normal((2, 2048)) * 10 ** random.uniform(-6, 1, (2, 2048))).astype(
        dtype
    )
    x[::17], y[::23] = np.resize(NEIGHBOURS, len(x[::17])), np.resize(NEIGHBOURS, len(y[::23]))
    case = Case()
    values = case.input(x), case.input(y)
    counts = {name: 1 + ("{1}" in FUNCTIONS[name].form("f")) for name in names}
    for name, count in counts.items():
        case.topology.output(name, Map(name, np.dtype(dtype))(*values[:count]))
    results = anydnn.Network(case.topology, device=each_device).run(case.feed)
    for name, count in counts.items():
        with np.errstate(all="ignore"):
            wanted = FUNCTIONS[name].numpy(*np.float64([x, y][:count])).astype(dtype)
        tolerance = 32 * np.finfo(dtype).eps
        np.testing.assert_allclose(results[name], wanted, tolerance, 1e-37, err_msg=name)
