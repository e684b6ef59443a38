"""Fused attention and its gradients in every form, against float64 formulas."""

from dataclasses import replace

import numpy as np
import pytest

import anydnn
from anydnn import ops
from tests.support import Case, assert_alike, error, kernels_of, members, noise, short_id
from tests.support.products import by_formula
from tests.support.template_cases import softmax

LOWEST = np.finfo(np.float32).min
TOLERANCES = {"float32": 3e-6, "float16": 2e-3, "bfloat16": 1.5e-2}

each_form = pytest.mark.parametrize(
    ("device", "form", "dtype"),
    [
        (device, form, dtype)
        for device, form in members("attention")
        for dtype in (["float16", "bfloat16"] if form.endswith("mma") else ["float32"])
    ],
    ids=short_id,
)


def operands(rows, columns, depth, features, dtype):
    shapes = [(rows, depth), (columns, depth), (columns, features)]
    return [noise(2, 3, *shape, dtype=dtype, seed=n) for n, shape in enumerate(shapes)]


def fused(case, device, form, launches):
    network = case.check(device=device, kernels={"attention": form})
    kernels = [kernel["kernel"] for kernel in network.plan()["kernels"]]
    assert kernels.count(form) == launches
    assert not any(name.startswith(("gemm", "row")) for name in kernels)


@each_form
def test_as_exporters_spell_it(device, form, dtype):
    case, tolerance = Case(), TOLERANCES[dtype]
    arrays = operands(70, 133, 40, 24, dtype)
    q, k, v = map(case.input, arrays)
    padding = np.where(noise(2, 1, 1, 133) > 0.5, LOWEST, 0).astype(np.float32)
    padding[1] = LOWEST
    y = ops.scaled_dot_product_attention(q, k, v, case.input(padding))
    case.expect(y, by_formula(*arrays, padding), tolerance, "a mask of the lowest float")

    arrays = operands(64, 128, 64, 64, dtype)
    q, k, v = map(case.input, arrays)
    mask = np.where(noise(64, 128) > 0, -np.inf, 0).astype(np.float32)
    mask[5], mask[6, :100] = -np.inf, -np.inf
    scores = (q * 8**-0.5) @ (k.transpose(0, 1, 3, 2) * 8**-0.5)
    weights = ops.softmax(scores + case.input(mask)).astype(dtype)
    y = ops.where(ops.isnan(weights), 0, weights) @ v
    case.expect(y, by_formula(*arrays, mask), tolerance, "scaled operands, and empty rows as zeros")

    arrays = noise(1, 4, 19, 16, dtype=dtype), *(noise(1, 2, 19, n, dtype=dtype) for n in (16, 128))
    y = ops.scaled_dot_product_attention(*map(case.input, arrays), is_causal=True)
    future = np.triu(np.full((19, 19), -np.inf), 1)
    wanted = by_formula(arrays[0], *(np.repeat(x, 2, 1) for x in arrays[1:]), future)
    case.expect(y + 1, wanted + 1, tolerance, "causal, with shared heads and an epilogue")
    fused(case, device, form, 3)


def test_with_registers_to_spare_a_thread_takes_eight_rows(device, monkeypatch):
    monkeypatch.setattr(device, "target", replace(device.target, registers_per_item=255))
    case, arrays = Case(), operands(150, 200, 40, 56, "float32")
    y = ops.scaled_dot_product_attention(*map(case.input, arrays), is_causal=True)
    future = np.triu(np.full((150, 200), -np.inf), 1)
    case.expect(y, by_formula(*arrays, future), TOLERANCES["float32"])
    case.check(device=device, kernels={"attention": ("attention_portable", {"own_rows": 8})})


@each_form
def test_gradients_with_dropout(device, form, dtype):
    case, arrays = Case(), operands(37, 72, 32, 16, dtype)
    q, k, v = map(case.input, arrays)
    kept, grad = noise(2, 3, 37, 72) > -0.5, noise(2, 3, 37, 16, dtype=dtype, seed=9)
    bias = noise(2, 1, 1, 72)
    weights = ops.softmax((q @ k.transpose(0, 1, 3, 2)) / 32**0.5 + case.input(bias)).astype(dtype)
    y = ops.where(case.input(kept), weights / 0.75, 0) @ v
    case.expect(y, by_formula(*arrays, bias, kept / 0.75), TOLERANCES[dtype])
    wanted = by_formula(*arrays, bias, kept / 0.75, grad.astype(np.float64))
    found = anydnn.grad(ops.sum(y * case.input(grad)), [q, k, v])
    for name, value, expected in zip("qkv", found, wanted, strict=True):
        case.expect(value, expected, TOLERANCES[dtype], name)
    fused(case, device, form, 5)


@each_form
def test_lengths_that_change(device, form, dtype):
    t = anydnn.Topology()
    q, k, v = (t.input(n, ("b", 2, "m" if n == "q" else "n", 16), dtype) for n in "qkv")
    t.output("y", ops.scaled_dot_product_attention(q, k, v, t.input("mask", ("b", 1, "m", "n"))))
    network = anydnn.Network(t, device=device, kernels={"attention": form})
    for b, m, n in [(2, 9, 7), (3, 70, 33), (1, 1, 1), (1, 1, 200), (2, 130, 64)]:
        arrays = [noise(b, 2, size, 16, dtype=dtype, seed=s) for s, size in enumerate((m, n, n))]
        mask = noise(b, 1, m, n)
        y = network.run(dict(zip("qkv", arrays, strict=True), mask=mask))["y"]
        assert error(y, by_formula(*arrays, mask)) <= TOLERANCES[dtype], (b, m, n)
    assert (network.stats.compilations, network.stats.kernels) == (2, 1)


@each_form
def test_a_nan_or_an_empty_row_shows_as_it_would_unfused(device, form, dtype):
    t, arrays, mask = anydnn.Topology(), operands(16, 70, 16, 16, dtype), np.zeros((16, 70), "f")
    mask[3], mask[7, 66], mask[9, 2] = -np.inf, np.nan, np.inf
    q, k, v = (t.input(name, x.shape, dtype) for name, x in zip("qkv", arrays, strict=True))
    t.output("y", ops.scaled_dot_product_attention(q, k, v, mask))
    network = anydnn.Network(t, device=device, kernels={"attention": form})
    y = network.run(dict(zip("qkv", arrays, strict=True)))["y"].astype(np.float32)
    assert (np.isnan(y) == np.isin(np.arange(16), [3, 7, 9])[:, None]).all()


@each_form
def test_replacing_nan_weights_hides_no_value_that_is_not_finite(device, form, dtype):
    t, arrays, mask = anydnn.Topology(), operands(16, 70, 16, 16, dtype), np.zeros((16, 70), "f")
    mask[3], mask[7, 66], mask[9, 2] = -np.inf, np.nan, np.inf
    arrays[2][..., 5, 4], arrays[2][..., 69, 11] = np.nan, np.inf
    q, k, v = (t.input(name, x.shape, dtype) for name, x in zip("qkv", arrays, strict=True))
    weights = ops.softmax(q @ k.transpose(0, 1, 3, 2) / 4 + mask).astype(dtype)
    t.output("y", ops.where(ops.isnan(weights), 0, weights) @ v)
    network = anydnn.Network(t, device=device, kernels={"attention": form})
    y = network.run(dict(zip("qkv", arrays, strict=True)))["y"].astype(np.float32)
    assert network.stats.kernels == 1
    with np.errstate(invalid="ignore"):
        weights = by_formula(*arrays[:2], np.eye(70), mask)
        wanted = np.nan_to_num(weights) @ arrays[2].astype(np.float64)
    assert_alike(y, wanted, TOLERANCES[dtype])


@each_form
def test_zeros_selected_after_the_softmax_hide_an_empty_row(device, form, dtype):
    case, is_hidden = Case(), noise(2, 1, 16, 70) > 0
    is_hidden[0, :, 3] = is_hidden[1, :, 15] = True
    mask = np.where(is_hidden, -np.inf, 0).astype(np.float32)
    arrays = operands(16, 70, 16, 16, dtype)
    for name, zeroed in {
        "by element": lambda weights: ops.where(case.input(is_hidden), 0, weights),
        "by row": lambda w: ops.where(case.input(~is_hidden.all(-1, keepdims=True)), w, 0),
    }.items():
        q, k, v = map(case.input, arrays)
        weights = ops.softmax(q @ k.transpose(0, 1, 3, 2) / 4 + case.input(mask)).astype(dtype)
        case.expect(zeroed(weights) @ v, by_formula(*arrays, mask), TOLERANCES[dtype], name)
    fused(case, device, form, 2)


@each_form
def test_zeros_selected_after_the_softmax_hide_no_value_that_is_not_finite(device, form, dtype):
    t, arrays, mask = anydnn.Topology(), operands(16, 70, 16, 16, dtype), np.zeros((16, 70), "f")
    arrays[2][0, 1, 5, 4], arrays[2][1, 2, 69, 11] = np.nan, np.inf
    mask[[3, 4, 5]] = -np.inf
    first, second = np.ones((2, 16, 70), bool)
    first[[3, 8]] = first[4, :30] = second[4, 30:] = second[5, 1:] = False
    feed = dict(zip("qkvab", [*arrays, first, second], strict=True))
    q, k, v, a, b = (t.input(name, x.shape, x.dtype) for name, x in feed.items())
    weights = ops.softmax(q @ k.transpose(0, 1, 3, 2) / 4 + mask).astype(dtype)
    t.output("y", ops.where(b, ops.where(a, weights, 0), 0) @ v)
    network = anydnn.Network(t, device=device, kernels={"attention": form})
    y = network.run(feed)["y"].astype(np.float32)
    assert form in kernels_of(network)
    with np.errstate(invalid="ignore"):
        q, k, v = (x.astype(np.float64) for x in arrays)
        wanted = np.where(first & second, softmax(q @ k.mT / 4 + mask), 0) @ v
    assert_alike(y, wanted, TOLERANCES[dtype])


def test_a_test_for_nan_hides_those_of_an_earlier_factor(device):
    case, arrays, factor = Case(), operands(16, 20, 8, 8, "float32"), noise(16, 20)
    factor[2, 3] = np.nan
    q, k, v = map(case.input, arrays)
    weights = ops.softmax(q @ k.transpose(0, 1, 3, 2) * 8**-0.5) * case.input(factor)
    wanted = by_formula(*arrays, factor=np.nan_to_num(factor))
    case.expect(ops.where(ops.isnan(weights), 0, weights) @ v, wanted)
    case.check(device=device)


def test_weights_that_are_needed_elsewhere_are_stored(device):
    case, arrays = Case(), operands(20, 24, 8, 8, "float32")
    q, k, v = map(case.input, arrays)
    weights = ops.softmax(q @ k.transpose(0, 1, 3, 2) * 8**-0.5)
    case.expect(weights @ v, by_formula(*arrays))
    case.expect(weights, by_formula(*arrays[:2], np.eye(24)))
    case.check(device=device)


def highest(x):
    return (np if isinstance(x, np.ndarray) else ops).max(x, -1, keepdims=True)


CHAINS = {
    "three layers": lambda s, a, b, c, d: s(s(s(a @ b) @ c) @ d),
    "five layers": lambda s, a, b, c, d: s(s(s(s(s(a @ b) @ c) @ d) @ b) @ c),
    "two end in one product": lambda s, a, b, c, d: s(a @ b) @ s(c @ d),
    "one product ends two": lambda s, a, b, c, d: (
        (p := s(a @ b)) @ c + (q := s(c @ d)) @ a + p.T @ q
    ),
    "one gives the values": lambda s, a, b, c, d: s(a @ b) @ (s(c @ d) @ a),
    "each needs the other's maximum": lambda s, a, b, c, d: (
        s(a @ b) @ (a * highest(c @ d)) + s(c @ d) @ (b * highest(a @ b))
    ),
}


@pytest.mark.parametrize("name", CHAINS)
def test_softmaxes_that_share_products(device, name):
    case, arrays = Case(), [noise(32, 32, seed=seed) / 2 for seed in range(4)]
    wanted = CHAINS[name](softmax, *(x.astype(float) for x in arrays))
    case.expect(CHAINS[name](ops.softmax, *map(case.input, arrays)), wanted)
    case.check(device=device)


def test_q_k_and_v_come_from_one_product(device):
    case, x = Case(), noise(2, 20, 32)
    value, heads, arrays = case.input(x), [], []
    for seed, has_bias in enumerate([True, False, True]):
        w, bias = noise(32, 32, seed=seed) / 6, noise(32, seed=seed) if has_bias else None
        heads.append(ops.linear(value, w, bias).reshape(2, 20, 2, 16).transpose(0, 2, 1, 3))
        arrays.append((x @ w.T + (bias if has_bias else 0)).reshape(2, 20, 2, 16).swapaxes(1, 2))
    case.expect(ops.scaled_dot_product_attention(*heads), by_formula(*arrays))
    assert case.check(device=device).stats.kernels == 2


@pytest.mark.parametrize(
    ("test", "dtype"),
    [
        pytest.param(test_as_exporters_spell_it, "float16", marks=pytest.mark.peers),
        pytest.param(test_gradients_with_dropout, "bfloat16", marks=pytest.mark.peers),
        (test_lengths_that_change, "float16"),
        (test_a_nan_or_an_empty_row_shows_as_it_would_unfused, "float16"),
    ],
)
def test_tensor_cores_over_their_emulation(emulated, test, dtype):
    test(emulated, "attention_mma", dtype)


@each_form
def test_our_op_and_its_gradients_reach_the_kernels_unmatched(device, form, dtype, monkeypatch):
    monkeypatch.setattr("anydnn.compiler.passes.attention.fusing.matches_in", lambda *_: [])
    shapes = [(2, 4, 19, 16), (2, 2, 23, 16), (2, 2, 23, 8), (2, 4, 19, 8)]
    *arrays, grad = (noise(*shape, dtype=dtype, seed=n) for n, shape in enumerate(shapes))
    case, mask = Case(), noise(2, 1, 1, 23)
    q, k, v = map(case.input, arrays)
    y = ops.scaled_dot_product_attention(q, k, v, case.input(mask), is_causal=True)
    repeated = arrays[0], *(np.repeat(x, 2, 1) for x in arrays[1:])
    bias = mask + np.triu(np.full((19, 23), -np.inf), 1)
    case.expect(y, by_formula(*repeated, bias), TOLERANCES[dtype])
    of_query, *shared = by_formula(*repeated, bias, grad=grad.astype(np.float64))
    wanted = of_query, *(x.reshape(2, 2, 2, 23, -1).sum(2) for x in shared)
    found = anydnn.grad(ops.sum(y * case.input(grad)), [q, k, v])
    for name, value, expected in zip("qkv", found, wanted, strict=True):
        case.expect(value, expected, TOLERANCES[dtype], name)
    network = case.check(device=device, kernels={"attention": form})
    kernels = [kernel["kernel"] for kernel in network.plan()["kernels"]]
    assert kernels.count(form) == 4 and not any(name.startswith("gemm") for name in kernels)


@pytest.mark.parametrize("learns_mask", [False, True])
def test_gradients_under_a_soft_cap_match_finite_differences(device, learns_mask):
    def loss(q, k, v, mask):
        powers = np.exp(np.tanh(q @ k.mT * 0.7 / 1.5) * 1.5 + mask)
        return (powers / powers.sum(-1, keepdims=True) @ v * grad).sum()

    arrays, grad = [*operands(9, 11, 8, 8, "float32"), noise(3, 9, 11)], noise(2, 3, 9, 8, seed=7)
    t = anydnn.Topology()
    values = [t.input(f"x{n}", x.shape) for n, x in enumerate(arrays)]
    y = ops.scaled_dot_product_attention(*values, scale=0.7, softcap=1.5)
    for n, found in enumerate(anydnn.grad(ops.sum(y * grad), values[: 3 + learns_mask])):
        t.output(str(n), found)
    results = anydnn.Network(t, device=device).run({f"x{n}": x for n, x in enumerate(arrays)})
    for n, found in enumerate(results.values()):
        step = noise(*found.shape, seed=20 + n).astype(np.float64) * 1e-6
        ahead, behind = (
            loss(
                *(
                    x.astype(np.float64) + (sign * step if m == n else 0)
                    for m, x in enumerate(arrays)
                )
            )
            for sign in (1, -1)
        )
        assert (found * step).sum() == pytest.approx((ahead - behind) / 2, rel=1e-4)


def test_attention_over_constants_runs(device):
    case, (q, k, v) = Case(), operands(9, 11, 8, 8, "float32")
    case.expect(ops.scaled_dot_product_attention(q, k, case.input(v)), by_formula(q, k, v))
    case.check(device=device)
