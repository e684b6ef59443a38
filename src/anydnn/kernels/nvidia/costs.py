"""Estimates the time of a tensor-core product, in cycles of one multiprocessor.

The constants are a fit to the times of some thousands of candidates, for the products of a dozen
networks and their gradients, on an H100 and an H200.
"""

from __future__ import annotations

import math
from functools import lru_cache
from typing import NamedTuple

from anydnn.expr import scalar
from anydnn.expr.functions import FUNCTIONS
from anydnn.expr.size import Scope
from anydnn.kernels.chunks import CHUNK_BYTES, as_stored
from anydnn.kernels.gemm import OPERANDS, Side, computed_side
from anydnn.kernels.problems import GemmOperand, GemmProblem
from anydnn.kernels.template import Parameters, Site, Workspace
from anydnn.target import Target
from anydnn.tensor.dtype import HALVES

MOST_MERGED_SPLITS = 8
_DEPTH = 64
"""A step's multiply-adds for each total, as a member's rate counts them."""

# For each of a step's lines of 128 bytes.
_FETCH, _FETCH_MASKED, _GATHER, _PASS_LOCALLY, _ROUND = 0.86, 0.24, 12.0, 1.0, 2.0
_ENGINE_FETCH, _ENGINE_GATHER, _ENGINE_FETCH_SHARED, _ENGINE_PASS = 2.87, 0.9, 1.54, 1.3
_SPLIT_A_LINE = 4.5
# For each element of a tile.
_STORE, _STORE_BYTE, _LOAD_BYTE = 0.021, 0.0089, 0.0068
_FUNCTION, _SUM, _TRADE = 0.0026, 0.02, 0.018
_HAND_OVER = 0.67
_ALONE_STORES, _ALONE_WAITS, _BEHIND_AN_EDGE = 1.63, 3.2, 4.4
# For each step, tile or launch.
_AWAIT_MULTIPLICATION, _MEMORY_LATENCY, _SHORTEST_STEP = 140.0, 1200.0, 340.0
_START_A_TILE, _SAVED_BY_PERSISTING, _START_THE_ENGINE = 1100.0, 500.0, 3600.0
_MERGE_SPLITS, _MERGE_AN_ELEMENT, _SECOND_LAUNCH = 2500.0, 0.13, 6000.0
_SPLIT_FIRST, _SPLIT_AN_ELEMENT = 3100.0, 2.2
_SUMMED_IN_A_CYCLE, _STREAMED_BYTE = 200.0, 0.074
_WHOLE_PACE, _SPLIT_PACE = 0.77, 0.88
"""The copy engine's form takes so many times what a member's rate says."""
_POWER_OF_A_LINE = 0.25
"""The card's power limits its clock, so reading local memory costs time even while it is hidden."""
_FETCH_APART = 1.15
"""Groups at different steps of k share less in the cache."""
_OVERLAP = 1.9
"""The power by which two times that hide each other are added."""


class Demands(NamedTuple):
    """What a product asks for beside its multiplications."""

    fetching: tuple[float, ...]
    """For a line of each operand."""
    stored_bytes: int
    loaded_bytes: int
    """For each element, by the epilogue."""
    functions: int
    sums: int
    trades: bool


def _fetching(side: Side, operand: GemmOperand, site: Site) -> float:
    """The members that decode weights to 16 bits count that apart."""
    is_counted = operand.is_decoded and operand.dtype in HALVES
    is_along = side.k_major or operand.dtype in HALVES
    is_whole = is_along and side.cost(CHUNK_BYTES // operand.dtype.itemsize, site) < 1
    is_copied = is_whole and as_stored(side.value, operand.dtype) is not None
    is_masked = any(len(load.indices) > 1 for load in scalar.loads([side.value]))
    return _FETCH + _FETCH_MASKED * is_masked + _GATHER * (not (is_copied or is_counted))


@lru_cache(maxsize=4)
def _demands(problem: GemmProblem, target: Target) -> Demands:
    site, dtype = Site(target, Scope({}), Workspace()), problem.a.dtype
    width = CHUNK_BYTES // dtype.itemsize
    sides = [computed_side(problem, which, width, site) for which in OPERANDS]
    fetching = (
        _fetching(side, operand, site) if side else _FETCH
        for side, operand in zip(sides, (problem.a, problem.b), strict=True)
    )
    values = [store.value for store in problem.stores + problem.block_sums]
    streams = (x for x in scalar.loads(values) if {problem.m, problem.n} <= x.leaves)
    calls = (x for x in scalar.operands_first(values, into_sums=False) if x.kind == "call")
    return Demands(
        tuple(fetching),
        sum(store.buffer.dtype.itemsize for store in problem.stores),
        sum(load.detail.dtype.itemsize for load in streams),
        sum(FUNCTIONS[x.detail].cost for x in calls),
        len(problem.block_sums),
        sides[1] is not None and not sides[1].k_major and dtype in HALVES,
    )


def _together(*times: float) -> float:
    return float(sum(x**_OVERLAP for x in times) ** (1 / _OVERLAP))


class Costs:
    """Of one candidate. `rate` is the member's multiply-adds in a cycle."""

    def __init__(
        self,
        problem: GemmProblem,
        sizes: tuple[int, int, int, int],
        parameters: Parameters,
        target: Target,
        rate: float,
    ) -> None:
        self._p, self._demands = p, demands = parameters, _demands(problem, target)
        batch, m, n, k = sizes
        rows, columns, itemsize = p["rows"], p["columns"], problem.a.dtype.itemsize
        self._results, self._tile, self._lines = batch * m * n, rows * columns, rows + columns
        self.groups = batch * math.ceil(m / rows) * math.ceil(n / columns) * p["splits"]
        self._units, self._right_elements = target.compute_units, n * k
        self._each_unit = math.ceil(self.groups / target.compute_units)
        self._steps = math.ceil(k * itemsize / 128 / p["splits"])
        self._has_edge = not isinstance(problem.m.extent, int) and m < 2 * rows
        # Each 64 rows read their own lines and all the columns', after those have been written.
        passing = _PASS_LOCALLY * (rows / 64 * (64 + columns) + self._lines)
        self._arithmetic = self._tile * _DEPTH / rate
        self._multiplying = max(self._arithmetic, passing)
        each = _STORE + _STORE_BYTE * demands.stored_bytes + _FUNCTION * demands.functions
        self._storing = self._tile * (each + _SUM * demands.sums + _TRADE * demands.trades)
        self._loading = self._tile * _LOAD_BYTE * demands.loaded_bytes
        streamed = self._results * (demands.stored_bytes + demands.loaded_bytes)
        self._streaming = _STREAMED_BYTE * streamed / target.compute_units

    def of_pipeline(self, resident: int, rounded_lines: int) -> float:
        """With so many groups on a multiprocessor, whose threads round so many lines in a step."""
        p, each_unit, steps = self._p, self._each_unit, self._steps
        of_a, of_b = self._demands.fetching
        fetching = of_a * p["rows"] + of_b * p["columns"] + _ROUND * rounded_lines
        epilogue = self._storing + self._loading
        throughput = each_unit * (steps * _together(self._multiplying, fetching) + epilogue)
        multiplying = self._multiplying + _AWAIT_MULTIPLICATION * (not p["in_flight"])
        waiting = _MEMORY_LATENCY / (p["stages"] - 1 - p["in_flight"])
        one_step = max(multiplying, waiting, _SHORTEST_STEP) + _ROUND * rounded_lines
        latency = math.ceil(each_unit / resident) * (_START_A_TILE + steps * one_step + epilogue)
        latency -= _SAVED_BY_PERSISTING * (each_unit - 1) * p["persistent"]
        cycles = _together(throughput, latency, self._streaming)
        if (splits := p["splits"]) > MOST_MERGED_SPLITS:
            return float(cycles + _SECOND_LAUNCH + splits * self._results / _SUMMED_IN_A_CYCLE)
        merging = _MERGE_SPLITS + (splits + each_unit) * self._tile * _MERGE_AN_ELEMENT
        return float(cycles + merging * (splits > 1))

    def of_copy_engine(self, teams: int, pieces: int, parts: int, taps: int) -> float:
        """Few threads store at a time, so they wait for whatever the epilogue reads. If m may be
        less than a tile there is an edge, behind whose test those loads wait in turn."""
        rows, columns, rounds = self._p["rows"], self._p["columns"], float(self._each_unit)
        is_gathered = self._demands.fetching[0] > _FETCH
        fetching = rows * (_ENGINE_FETCH + _ENGINE_GATHER * is_gathered) / taps
        fetching += _ENGINE_FETCH_SHARED * parts * columns
        fetching *= _FETCH_APART if pieces > 1 else 1
        passing = rows / 64 * (64 + columns)
        step = (
            _WHOLE_PACE * self._arithmetic + _POWER_OF_A_LINE * passing
            if parts == 1
            else _SPLIT_PACE * self._arithmetic + _SPLIT_A_LINE * rows
        )
        multiplying = self._steps * max(step, fetching, _ENGINE_PASS * passing)
        waits = _BEHIND_AN_EDGE if self._has_edge else 1
        storing = _ALONE_STORES * self._storing + _ALONE_WAITS * self._loading * waits
        both, extra = multiplying + teams * storing, 0.0
        if pieces > 1:
            rounds = max(self.groups / self._units, 1 / pieces)
            extra = self._tile * _HAND_OVER
        if parts > 1:
            extra += _SPLIT_FIRST + _SPLIT_AN_ELEMENT * self._right_elements / self._units
        later_tiles = (rounds - 1) * (max(multiplying, both / teams) if rounds > 1 else multiplying)
        return _START_THE_ENGINE + extra + _together(both + later_tiles, self._streaming)
