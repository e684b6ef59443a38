"""Runs one recipe in each way, and compares."""

from contextlib import suppress
from dataclasses import replace
from functools import cache
from unittest.mock import patch

import numpy as np

import anydnn
from anydnn.compiler.passes import group_norms, winograd
from tests.random_graphs.twins import RATE, AmbiguousError, Twins
from tests.support import smallest_target
from tests.support.guards import GuardedDevice, guarded
from tests.support.interrupting import interrupt

TOLERANCES = {"float64": 1e-10, "float32": 1e-4, "float16": 1e-2, "bfloat16": 6e-2}
FIRST_SIZES = [(3, 5), (4, 18), (17, 32), (33, 8)]
LATER_SIZES = [(1, 1), (33, 1), (1, 7), (5, 3), (32, 17), (16, 16), (9, 20), (0, 4), (2, 0)]
DRAWS = 8
NUDGE = 1e-7


@cache
def guarded_device(device, target):
    targets = {"portable": device.target.portable(), "smallest": smallest_target(device.target)}
    return GuardedDevice(device, targets.get(target))


def networks_of(graph, device):
    recipe = graph.recipe
    device = guarded_device(device, recipe.target)
    options = {"device": device, "precision": graph.precision or None}
    member = "gemm_cpu" if device.kind == "cpu" else "gemm_portable"
    if device.target.nvidia_sm >= 80 and graph.precision:
        member = "gemm_wgmma" if device.target.nvidia_sm == 90 and recipe.seed % 2 else "gemm_mma"
    kernels = {"gemm": (member, {"splits": recipe.splits})} if recipe.splits else {}
    networks = {
        "reference": anydnn.Network(graph.topology, device="reference"),
        "optimised": anydnn.Network(graph.topology, kernels=kernels, **options),
        "unoptimised": anydnn.Network(graph.topology, optimize=False, **options),
    }
    for network in networks.values():
        # Symbolic from the first run, which saves a compilation.
        network.runner.programs.declare({})  # every dimension varies
    return networks


def unambiguous_feed(graph, sizes, state, random):
    for _ in range(DRAWS):
        feed = graph.feed(sizes, random)
        try:
            return feed, graph.evaluate(feed | state)
        except AmbiguousError:
            continue
    return None, None


def compare(what, got, wanted, tolerance):
    if got.dtype.kind in "iub":
        assert np.array_equal(got, wanted), f"{what} differs"
    else:
        got, wanted = got.astype(np.float64), wanted.astype(np.float64)
        is_same = (got == wanted) | (np.isnan(got) & np.isnan(wanted))
        worst = np.abs(got[~is_same] - wanted[~is_same]).max(initial=0)
        assert worst <= tolerance, f"{what} is off by {worst:.3g}, and {tolerance:.3g} is allowed"


def check_slope(graph, leaves, results, random):
    """The gradients give the loss's slope in a random direction, as NumPy's differences do."""
    gradients = {
        name: results[f"d{name}"] if f"d{name}" in results else (x - results[name]) / RATE
        for name, x in leaves.items()
        if x.dtype.kind == "f"
    }
    direction = {name: random.standard_normal(x.shape) for name, x in gradients.items()}
    try:
        losses = [
            graph.evaluate(leaves | {n: leaves[n] + step * x for n, x in direction.items()})[
                graph.loss
            ]
            for step in (-NUDGE, 0, NUDGE)
        ]
    except AmbiguousError:
        return
    below, above = np.diff(losses) / NUDGE
    tolerance = 1e-3 * max(sum(np.linalg.norm(x) for x in gradients.values()), 1)
    if abs(below - above) < tolerance / 2:
        slope = np.asarray(sum(np.vdot(gradients[name], x) for name, x in direction.items()))
        compare("the slope", slope, (below + above) / 2, tolerance)


def decided(graph, leaves, known, tolerance):
    """The results' elements that rounding cannot turn into a number, an infinity or a NaN, as it
    can where an infinity meets a factor near zero."""

    def kinds(x):
        return np.nan_to_num(np.where(np.isfinite(x), 0, x), nan=1)

    results = graph.outputs | graph.updates
    masks = {name: np.ones(known[x].shape, bool) for name, x in results.items()}
    for nudge in (-tolerance / 8, tolerance / 8) * graph.recipe.is_spoilt:
        other = graph.evaluate(leaves, nudge)
        for name, x in results.items():
            masks[name] &= kinds(other[x]) == kinds(known[x])
            with np.errstate(invalid="ignore"):
                masks[name] &= ~(abs(other[x] * 1.0 - known[x]) > 8 * tolerance)
    return masks


def interrupted(network, feed, state, random):
    """A run that is cut short, at other inputs. It may or may not have updated the variables."""
    other = {name: np.flip(x).copy() for name, x in feed.items()}
    seed, most = int(random.integers(2**31)), int(random.choice([1500, 200_000]))
    interrupt(lambda: network.run(other), seed, most)
    for name, contents in state.items():
        network.write(name, contents)


def check_run(graph, networks, feed, state, known, random):
    tolerance = TOLERANCES[graph.precision or graph.dtype.name]
    tolerance *= max(
        np.abs(known[x]).max(initial=1, where=np.isfinite(known[x]))
        for x in graph.all
        if x.is_float and x.value.ndim
    )
    expected = {n: (known[x], tolerance) for n, x in (graph.outputs | graph.updates).items()}
    masks = decided(graph, feed | state, known, tolerance)
    for way, network in networks.items():
        if graph.recipe.is_interrupted:
            interrupted(network, feed, state, random)
        results = network.run(feed) | {name: network.read(name) for name in graph.variables}
        # NumPy knows no gradients. The reference's are checked by their slope, and then stand in.
        if way == "reference" and graph.recipe.has_gradient:
            if not graph.is_coarse:
                check_slope(graph, feed | state, results, random)
            terms = max(x.size for x in known.values())
            for name, x in results.items():
                reach = max(
                    np.abs(x.astype(np.float64)).max(initial=1), (terms / max(x.size, 1)) ** 0.5
                )
                expected.setdefault(
                    name, (x, tolerance * (1 + RATE * reach if name in state else reach))
                )
        for name, (wanted, allowed) in expected.items():
            got, mask = results[name], masks.get(name, ...)
            assert got.shape == wanted.shape, (
                f"{name} has the shape {got.shape}, not {wanted.shape}"
            )
            compare(f"{way}: {name}", got[mask], wanted[mask], allowed)


def check(recipe, device):
    """Raises on any mismatch. Gives the number of runs compared: 0 if no input would do."""
    if recipe.numbers == "float64" and not device.target.float64:
        recipe = replace(recipe, numbers="float32")
    graph, random, runs = Twins(recipe), np.random.default_rng([recipe.seed, 2]), 0
    # These graphs are too small for some rewrites to pay, so every other one is made to take them.
    fewest = 0 if recipe.seed % 2 else winograd._FEWEST_FEATURES
    with (
        guarded(),
        patch.multiple(winograd, _FEWEST_FEATURES=fewest, _FEWEST_TILES=0),
        patch.multiple(group_norms, _FEWEST_ON_A_GPU=fewest),
    ):
        networks = networks_of(graph, device)
        for choices in (FIRST_SIZES, LATER_SIZES):
            sizes = dict(zip("nm", choices[random.integers(len(choices))], strict=True))
            state = {name: networks["optimised"].read(name) for name in graph.variables}
            for name, contents in state.items():
                for way in networks.keys() - {"optimised"}:
                    networks[way].write(name, contents)
            feed, known = unambiguous_feed(graph, sizes, state, random)
            if feed:
                with suppress(AmbiguousError):
                    check_run(graph, networks, feed, state, known, random)
                    runs += 1
    return runs


def shrunk(recipe, device, error):
    """The plainest recipe that still raises an error of this type."""

    def fails(plainer):
        try:
            check(plainer, device)
        except Exception as other:
            return type(other) is type(error)
        return False

    while plainer := next(filter(fails, recipe.simpler()), None):
        recipe = plainer
    return recipe
