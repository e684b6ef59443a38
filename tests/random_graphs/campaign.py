"""The long run: `python -m tests.random_graphs FIRST COUNT`, on the default device."""

import argparse
import multiprocessing
import os
import sys
import tempfile
import traceback
import warnings
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext
from functools import partial
from unittest.mock import patch

from anydnn.runtime import build, select_device
from anydnn.runtime.binary import OPTIONS, Module
from tests.random_graphs.checking import check, shrunk
from tests.random_graphs.recipes import Recipe

GRAPHS_FOR_A_WORKER = 400


def plain_builds():
    from_source = partial(Module.from_source, options=f"{OPTIONS} -cl-opt-disable")
    return patch.object(Module, "from_source", from_source)


def verdict(seed, arguments):
    """The number of runs compared, or a failure's report."""
    device, recipe = select_device(), Recipe.draw(seed)
    warnings.filterwarnings("error", ".*portable kernels instead")
    is_plain = seed % arguments.optimiser_every
    with (
        plain_builds() if is_plain else nullcontext(),
        patch.object(build, "MAX_PROCESSES", 1),
        # Each empty cache would repeat the self-checks.
        patch("anydnn.network.self_check._pending", return_value=()),
        tempfile.TemporaryDirectory() as os.environ["ANYDNN_CACHE_DIR"],
    ):
        device._session.builder._built.clear()
        try:
            return check(recipe, device)
        except Exception as error:
            smallest = recipe if arguments.whole else shrunk(recipe, device, error)
            return f"{smallest}\n{''.join(traceback.format_exception(error, limit=-3))}"


def verdicts(seeds, arguments):
    """Workers are replaced now and then, since PoCL aborts once it has loaded too many kernels."""
    batch, context = GRAPHS_FOR_A_WORKER * arguments.jobs, multiprocessing.get_context("spawn")
    for start in range(0, len(seeds), batch):
        with ProcessPoolExecutor(arguments.jobs, context) as pool:
            yield from pool.map(partial(verdict, arguments=arguments), seeds[start : start + batch])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("first", type=int)
    parser.add_argument("count", type=int)
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--whole", action="store_true", help="do not shrink failures")
    parser.add_argument(
        "--optimiser-every",
        type=int,
        default=1,
        metavar="N",
        help="use the driver's own optimiser, which takes most of the time, for one graph in N",
    )
    arguments = parser.parse_args()
    seeds = range(arguments.first, arguments.first + arguments.count)
    print(select_device(), flush=True)
    agreed = failed = 0
    for seed, found in zip(seeds, verdicts(seeds, arguments), strict=True):
        if isinstance(found, str):
            print(f"seed {seed}: {found}", flush=True)
            failed += 1
        else:
            agreed += found > 0
        if (seed + 1) % 100 == 0 or seed == seeds[-1]:
            print(f"seeds {seeds[0]} to {seed}: {agreed} agree, {failed} fail", flush=True)
    sys.exit(bool(failed))
