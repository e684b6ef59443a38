"""Random graphs agree with NumPy, whether their sizes are symbolic or exact."""

import os

import numpy as np
import pytest

import anydnn
from tests.random_graphs import RandomGraph

FIRST, COUNT = (int(n) for n in os.environ.get("ANYDNN_RANDOM_GRAPHS", "0,24").split(","))
SIZES = [(3, 5), (4, 18), (1, 1), (33, 1), (1, 7), (17, 32), (0, 4), (2, 0)]


def check(graph, network, feed):
    results = network.run(feed)
    for name, wanted in graph.expected(feed).items():
        assert results[name].shape == wanted.shape
        scale = max(np.abs(wanted).max(initial=0), 1)
        np.testing.assert_allclose(results[name], wanted, rtol=0, atol=1e-4 * scale, err_msg=name)


@pytest.mark.parametrize("seed", range(FIRST, FIRST + COUNT))
def test_symbolic_and_specialised_programs_agree_with_numpy(device, seed):
    graph = RandomGraph(seed)
    options = {"device": device, "portable": seed % 3 == 1, "optimize": seed % 8 != 7}
    changing = anydnn.Network(graph.topology, **options)
    feeds = [graph.feed(n=n, m=m) for n, m in SIZES]
    for feed in feeds:
        check(graph, changing, feed)
    # The first shape above was exact. So is one more, which for some seeds has sizes of 1.
    check(graph, anydnn.Network(graph.topology, exact_shapes=True, **options), feeds[2 + seed % 4])
