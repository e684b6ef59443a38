"""Concatenations that start with each other, as a dense block's do."""

import numpy as np
import pytest

import anydnn
from anydnn import ops
from tests.support import convolve, error, noise

SAME = (1, 1), ((1, 1), (1, 1)), (1, 1), 1
LAYERS, GROWTH = 6, 8
WEIGHTS = [noise(GROWTH, GROWTH * max(n, 1), 3, 3, seed=n) / 8 for n in range(LAYERS)]


def dense_block(x, is_nested, concat, layer):
    """Each concatenation. One either lists all earlier parts, or extends the one before."""
    parts = [layer(x, WEIGHTS[0])]
    wholes = [parts[0]]
    for weights in WEIGHTS[1:]:
        parts.append(layer(wholes[-1], weights))
        wholes.append(concat([wholes[-1], parts[-1]] if is_nested else parts, 1))
    return wholes


def traced(x, is_nested=False):
    return dense_block(
        x, is_nested, ops.concatenation, lambda x, w: ops.tanh(ops.convolution(x, w, padding=1))
    )


def by_numpy(x):
    return dense_block(x, False, np.concatenate, lambda x, w: np.tanh(convolve(x, w, *SAME)))


@pytest.mark.parametrize("is_nested", [False, True])
def test_each_part_is_written_once(device, is_nested):
    t, x = anydnn.Topology(), noise(2, GROWTH, 5, 7)
    ours, wanted = traced(t.input("x", x.shape), is_nested), by_numpy(x)
    t.output("y", ops.sum(ours[-1], 3))
    network = anydnn.Network(t, device=device)
    assert error(network.run({"x": x})["y"], wanted[-1].sum(3)) < 1e-5
    launches = network.runner.inspection.executable.program.launches
    _, *later = (x for x in launches if x.source.template.startswith("gemm"))
    assert [len(x.written) for x in later] == [1] * (LAYERS - 1)


@pytest.mark.parametrize(
    "options", [{}, {"memory_limit": 2**20}, {"precision": "float16"}], ids=str
)
def test_beside_results_and_state_as_sizes_change(device, options):
    t = anydnn.Topology()
    ours = traced(t.input("x", ("batch", GROWTH, "height", 4)))
    t.output("middle", ours[3])
    t.output("moved", ours[1].transpose(0, 2, 3, 1) + 1)
    t.output("last", ours[-1] * 2)
    t.output("branch", ops.relu(ops.concatenation([ours[2], ours[0] * 3], 1)))
    total = t.variable("total", np.zeros(5 * GROWTH, "f"))
    t.update(total, ops.sum(ours[4], (0, 2, 3)))
    network, tolerance = (
        anydnn.Network(t, device=device, **options),
        1e-2 if "precision" in options else 1e-5,
    )
    for batch, height in ((1, 4), (3, 9), (2, 1)):
        x = noise(batch, GROWTH, height, 4)
        wholes = by_numpy(x)
        got = network.run({"x": x}) | {"total": network.read("total")}
        wanted = {
            "middle": wholes[3],
            "moved": wholes[1].transpose(0, 2, 3, 1) + 1,
            "last": wholes[-1] * 2,
            "branch": np.maximum(np.concatenate([wholes[2], wholes[0] * 3], 1), 0),
            "total": wholes[4].sum((0, 2, 3)),
        }
        for name, array in wanted.items():
            assert error(got[name], array) < tolerance, name
