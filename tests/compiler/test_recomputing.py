"""memory_limit: less memory, and the same bits."""

import numpy as np
import pytest

import anydnn
from anydnn import SGD, Trainer
from tests.support import noise
from tests.support.onnx_helpers import parse
from tests.support.train_helpers import assert_weights

WIDTH, LAYERS, ROWS = 16, 8, 512


def residual_network():
    """Its layers have a concatenation that is written in parts, and dropout."""
    layers = (
        f"""n{n} = LayerNormalization(x{n}, s{n})
        a{n} = MatMul(n{n}, u{n})  b{n} = MatMul(n{n}, v{n})
        t{n} = Tanh(a{n})  c{n} = Concat<axis = 1>(t{n}, b{n})  d{n} = Dropout(c{n})
        e{n} = MatMul(d{n}, w{n})  x{n + 1} = Add(x{n}, e{n})"""
        for n in range(LAYERS)
    )
    shapes = {"s": [WIDTH], "u": [WIDTH, 64], "v": [WIDTH, 64], "w": [128, WIDTH]}
    weights = {
        f"{role}{n}": noise(*shape, seed=[n, ord(role)]) / 8
        for n in range(LAYERS)
        for role, shape in shapes.items()
    }
    ends = f"(float[N, {WIDTH}] x0) => (float[N, {WIDTH}] x{LAYERS})"
    return parse(f"g {ends} {{ {' '.join(layers)} }}", **weights)


def trained(device, rows=(ROWS, ROWS), profile=False, **options):
    model = anydnn.load(residual_network(), device=device, profile=profile)
    trainer = Trainer(model, "mse", SGD(0.1), **options)
    losses = [float(trainer.step(noise(n, WIDTH), noise(n, WIDTH, seed=1))) for n in rows]
    return trainer, losses


def test_a_step_keeps_within_its_limit_and_gives_the_same_bits(device):
    # A profile keeps the kernels out of chains, which would differ.
    free, wanted = trained(device, profile=True)
    most, launches = free.stats.peak_bytes, [free.stats.kernels]
    for share in (1.01, 0.75, 0.5, 0.001):
        trainer, losses = trained(device, profile=True, memory_limit=int(most * share))
        assert losses == wanted and trainer.stats.builds == 0
        assert_weights(trainer.model.weights, free.model.weights, 0)
        assert trainer.stats.peak_bytes <= most * max(share, 0.5)
        launches.append(trainer.stats.kernels)
    assert launches[0] == launches[1] < launches[2] < launches[3]


def test_a_batch_that_outgrows_the_limit_is_planned_again(device):
    options = {"rows": [ROWS // 4, ROWS // 3, ROWS, ROWS + 9], "shapes": {"x0": ("N", WIDTH)}}
    free, wanted = trained(device, **options)
    trainer, losses = trained(device, memory_limit=int(free.stats.peak_bytes * 0.75), **options)
    assert (free.stats.compilations, trainer.stats.compilations) == (1, 2)
    assert trainer.stats.peak_bytes <= free.stats.peak_bytes * 0.75
    np.testing.assert_allclose(losses, wanted, 1e-5)


def test_the_limit_is_a_whole_number():
    with pytest.raises(anydnn.InputError, match="memory_limit must be a whole number"):
        trained("reference", memory_limit="3 GB")
