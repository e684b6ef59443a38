"""Generates the accessors through which a template reaches memory, and assembles its source.

Type, format, padding, ragged edges, prologue and epilogue all live in these functions. A template
calls them with positions alone; a macro of the same name passes the kernel's arguments along.
"""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Sequence
from typing import Any

from anydnn.expr import index, scalar
from anydnn.expr.functions import FUNCTIONS
from anydnn.expr.index import Atom, Coordinate, Index
from anydnn.expr.printer import Printer, aligned_lanes, c_literal, mask_dtype, spread, without_lane
from anydnn.expr.scalar import Scalar
from anydnn.expr.signature import Signature, c_type
from anydnn.kernels.problems import Store, substitute_stores
from anydnn.kernels.source import template_text
from anydnn.kernels.walk import Walk
from anydnn.program import Kernel, Source
from anydnn.target import Target
from anydnn.tensor.dtype import DType, float32


def _lane(walks: Sequence[Walk]) -> Coordinate | None:
    return next((walk.lane for walk in walks if walk.lane), None)


def _coordinates(walks: Sequence[Walk]) -> dict[Atom, Index]:
    return {axis: position for walk in walks for axis, position in walk.coordinates.items()}


def _before_zeros(x: Scalar, lane: Coordinate | None) -> tuple[Scalar, list[Index]]:
    """If x is some lanes of a vector and then zeros: that vector, and where those lanes end."""
    if lane and x.kind == "select" and x.operands[2] == scalar.literal(0, x.dtype):
        condition, vector, _ = x.operands
        ends = list(condition.indices)
        if condition.kind == "holds" and all(
            lane not in index.leaves(c + lane.index) for c in ends
        ):
            return vector, ends
    return x, []


def _indented(lines: Sequence[str]) -> list[str]:
    return ["  " + line for line in lines]


def _filled(number: float, dtype: DType, width: int) -> str:
    return spread(c_literal(number, dtype), dtype, width)


class KernelBuilder:
    def __init__(self, signature: Signature, target: Target) -> None:
        self.signature, self.target = signature, target
        self._macros: list[str] = []
        self._functions: list[str] = []

    def define(self, **constants: Index | str | bool) -> None:
        """JIT constants. A symbolic size becomes an argument under the same name."""
        for name, value in constants.items():
            text = value if isinstance(value, str) else self.signature.size(value + 0)
            self._macros.append(f"#define {name} {text}")

    def macro(self, head: str, text: str) -> None:
        self._macros.append(f"#define {head} {text}")

    def shared(self, function: str, **constants: int | str | bool) -> None:
        """Defines all the constants that a function depends on. Of the kernels in one build that
        have the same, only the first has DEFINES_<function>."""
        name = f"{function}_{hashlib.sha256(repr(constants).encode()).hexdigest()[:12]}"
        self.define(**constants, **{function: name})
        self._macros += [f"#ifndef SHARED_{name}", f"#define SHARED_{name}"]
        self._macros += [f"#define DEFINES_{function}", "#endif"]

    def repetition(self, **counts: int) -> None:
        """`name(BODY)` is BODY(0), BODY(1) and so on. It is for a long body that indexes an array,
        which would lie in memory under a compiler that ignores UNROLL, as some of Intel's do."""
        for name, count in counts.items():
            self.macro(f"{name}(BODY)", " ".join(f"BODY({n})" for n in range(count)))

    def combiner(self, name: str, combines: Sequence[str], dtype: DType, width: int) -> None:
        """`name(which, a, b)`, for a constant `which`."""
        vector, cases = c_type(dtype, width), []
        for which, combine in enumerate(combines):
            form = "{1}" if combine == "replace" else FUNCTIONS[combine].form(dtype.kind)
            assert form is not None
            if combine == "maximum" and dtype == float32 and self.target.has_maximum:
                lanes = [f".s{lane:x}" for lane in range(width)] if width > 1 else [""]
                form = f"({vector})({', '.join(f'greater(a{x}, b{x})' for x in lanes)})"
            cases.append(f"if (which == {which}) return {form.format('a', 'b', T=vector)};")
        header = f"INLINE {vector} {name}(int which, {vector} a, {vector} b) {{"
        self._functions += [header, *_indented([*cases, "return a;"]), "}"]

    def identities(self, name: str, numbers: Sequence[float], dtype: DType, width: int) -> None:
        """`name(which)`, for a constant `which`."""
        choices = (f"(which) == {n} ? {_filled(x, dtype, width)} : " for n, x in enumerate(numbers))
        self.macro(f"{name}(which)", f"({''.join(choices)}{_filled(0, dtype, width)})")

    def read(self, name: str, walks: Sequence[Walk], value: Scalar) -> None:
        """`name(positions...)` gives a vector of the value, with zeros beyond the edges."""
        vector = c_type(value.dtype, max(walk.width for walk in walks))
        body = self._reading(walks, [value], [0], (), ["result"])
        self._function(vector, name, walks, [], [f"{vector} result;", *body, "return result;"])

    def read_many(
        self,
        name: str,
        walks: Sequence[Walk],
        values: Sequence[Scalar],
        given: Sequence[Scalar] | None = None,
        fills: Sequence[float] = (),
    ) -> None:
        """`name(positions..., [given,] out)` gives vectors; beyond the edges, `fills` or zeros."""
        width = max(walk.width for walk in walks)
        targets = [f"out[{n}]" for n in range(len(values))]
        extra = [*self._given(walks, given), (f"{c_type(values[0].dtype, width)} *", "out")]
        body = self._reading(walks, values, fills or [0] * len(values), given or (), targets)
        self._function("void", name, walks, extra, body)

    def write(
        self,
        name: str,
        walks: Sequence[Walk],
        stores: Sequence[Store],
        given: Sequence[Scalar] | None = None,
    ) -> None:
        """`name(positions..., [given])` stores what lies inside the edges."""
        placed = substitute_stores(stores, _coordinates(walks))
        body = self._within_edges(walks, given or (), lambda printer, _: printer.stores(placed))
        self._function("void", name, walks, self._given(walks, given), body)

    def address(self, name: str, walks: Sequence[Walk], value: Scalar, fewest: int = 0) -> int:
        """Defines these if the value's vectors are bytes in memory, aligned as a whole or else in
        pieces of at least the `fewest` lanes. It gives the lanes of a piece, or 0 if they are not.

        `name(positions...)` points to a vector. `name_count(positions...)` is how many of its lanes
        to read; the others are zeros.
        """
        lane, (load,) = _lane(walks), scalar.substitute([value], _coordinates(walks))
        load, ends = _before_zeros(load, lane)
        # Behind an edge, an index that comes from data would itself be read out of bounds.
        if load.kind != "load" or lane is None or len(scalar.loads([load])) > 1:
            return 0
        edges = [without_lane(edge, lane) for walk in walks for edge in walk.edges] + ends
        masks = [without_lane(condition, lane) for condition in load.indices[1:]]
        piece = aligned_lanes(load.indices[0], lane)
        is_aligned = piece == lane.extent or 0 < fewest <= piece
        if not is_aligned or any(lane in index.leaves(c) for c in masks):
            return 0
        conditions = [index.substitute(condition, {lane: 0}) for condition in (*edges, *masks)]
        count = lane.extent
        for ragged in (edge for edge in edges if lane in index.leaves(edge)):
            count = index.minimum(count, index.substitute(ragged, {lane: 0}) + 1)

        base = self.signature.pointer(load.detail)
        for suffix, result in (("_offset", load.indices[0] - lane.index), ("_count", count)):
            printer = Printer(self.signature, self._names(walks, ()), None)
            text = printer.index(result)
            text = f"{printer.mask(conditions)[0]} ? {text} : 0" if conditions else text
            self._function("index_t", name + suffix, walks, [], [*printer.lines, f"return {text};"])
        positions = ", ".join(walk.name for walk in walks)
        self.macro(f"{name}({positions})", f"({base} + {name}_offset({positions}))")
        return piece

    def pointer(self, name: str, walks: Sequence[Walk], load: Scalar) -> None:
        """`name(positions...)` points to the load's first byte. It heeds no edge or condition."""
        printer = Printer(self.signature, self._names(walks, ()), None)
        offset = printer.index(index.substitute(load.indices[0], _coordinates(walks)))
        self._function(
            "index_t", f"{name}_offset", walks, [], [*printer.lines, f"return {offset};"]
        )
        positions = ", ".join(walk.name for walk in walks)
        address = f"{self.signature.pointer(load.detail)} + {name}_offset({positions})"
        self.macro(f"{name}({positions})", f"(__global const uchar *)({address})")

    def kernel(self, name: str, files: Sequence[str], groups: Index, group_size: int) -> Kernel:
        signature = self.signature
        lines = [*signature.definitions(), f"#define THREADS {group_size}", *self._macros]
        if self.target.attributes:
            lines.append(f"#define KERNEL_ATTRIBUTES __attribute__(({self.target.attributes}))")
        lines += ["#define MAY_BE_CUT"] * self.target.has_watchdog
        lines += ["#define PREFETCHES"] * self.target.prefetches
        lines += [template_text(self.target.header)] if self.target.header else []
        lines += [template_text("rough.cl")] * self.target.has_rough_functions
        text = "\n".join([*lines, *self._functions, *map(template_text, [*files, "entry.cl"])])
        return Kernel(
            Source(name, text),
            tuple(signature.buffers),
            frozenset(signature.written),
            tuple(signature.sizes),
            signature.index_dtype.itemsize,
            groups,
            group_size,
        )

    def _function(
        self,
        result: str,
        name: str,
        walks: Sequence[Walk],
        extra: Sequence[tuple[str, str]],
        body: Sequence[str],
    ) -> None:
        parameters = [*(("index_t", walk.name) for walk in walks), *extra]
        names = ", ".join(parameter for _, parameter in parameters)
        self.macro(f"{name}({names})", f"{name}_(ARGUMENTS, {names})")
        header = f"INLINE {result} {name}_(PARAMETERS, {', '.join(map(' '.join, parameters))}) {{"
        self._functions += [header, *_indented(body), "}"]

    def _given_width(self, walks: Sequence[Walk], given: Sequence[Scalar]) -> int:
        """Parameters are vectors if they differ along the axes that the vectors run on."""
        depends_on = frozenset().union(*(parameter.leaves for parameter in given))
        return max(
            (walk.width for walk in walks if not depends_on.isdisjoint(walk.axes)), default=1
        )

    def _given(
        self, walks: Sequence[Walk], given: Sequence[Scalar] | None
    ) -> list[tuple[str, str]]:
        if given is None:
            return []
        return [(f"const {c_type(given[0].dtype, self._given_width(walks, given))} *", "given")]

    def _names(self, walks: Sequence[Walk], given: Sequence[Scalar]) -> dict[Any, str]:
        names: dict[Any, str] = {x.detail: f"given[{n}]" for n, x in enumerate(given)}
        for walk in walks:
            shift = walk.width.bit_length() - 1
            names[walk.counter] = f"({walk.name} >> {shift})" if shift else walk.name
        return names

    def _reading(
        self,
        walks: Sequence[Walk],
        values: Sequence[Scalar],
        fills: Sequence[float],
        given: Sequence[Scalar],
        targets: Sequence[str],
    ) -> list[str]:
        width, dtype = max(walk.width for walk in walks), values[0].dtype
        values = scalar.substitute(values, _coordinates(walks))

        def assign(printer: Printer, one_lane: bool) -> None:
            for target, value in zip(targets, values, strict=True):
                text = printer.vector(value, printer.width)
                if one_lane:
                    numbers = c_type(mask_dtype(dtype), width)
                    is_own = (
                        f"({numbers})({', '.join(map(str, range(width)))}) == ({numbers})(lane)"
                    )
                    text = f"select({target}, {spread(text, dtype, width)}, {is_own})"
                printer.lines.append(f"{target} = {text};")

        start = [
            f"{t} = {_filled(fill, dtype, width)};" for t, fill in zip(targets, fills, strict=True)
        ]
        return start + self._within_edges(walks, given, assign)

    def _within_edges(
        self, walks: Sequence[Walk], given: Sequence[Scalar], emit: Callable[[Printer, bool], None]
    ) -> list[str]:
        """Runs `emit` on a whole vector if it lies inside, and else on each lane that does."""
        lane, names = _lane(walks), self._names(walks, given)
        edges = [edge for walk in walks for edge in walk.edges]
        whole = Printer(self.signature, names, lane)
        emit(whole, False)
        if not edges:
            return whole.lines
        last_lane: dict[Atom, Index] = {lane: lane.extent - 1} if lane else {}
        test = Printer(self.signature, names, None)
        inside, _ = test.mask([index.substitute(edge, last_lane) for edge in edges])
        lines = [*test.lines, f"if ({inside}) {{", *_indented(whole.lines), "}"]
        if lane is None or all(lane not in index.leaves(edge) for edge in edges):
            return lines
        setup, names = [], names | {lane: "lane"}
        for n, x in enumerate(given if self._given_width(walks, given) > 1 else ()):
            setup += [
                f"{c_type(x.dtype)} lanes{n}[{lane.extent}];",
                f"vstore{lane.extent}(given[{n}], 0, lanes{n});",
            ]
            names[x.detail] = f"({'-' if x.dtype.kind == 'b' else ''}lanes{n}[lane])"
        single = Printer(self.signature, names, None)
        single.lines.append(f"if (!{single.mask(edges)[0]}) break;")
        emit(single, True)
        loop = [
            f"for (index_t lane = 0; lane < {lane.extent}; lane++) {{",
            *_indented(single.lines),
            "}",
        ]
        return [*lines[:-1], "} else {", *_indented(setup + loop), "}"]
