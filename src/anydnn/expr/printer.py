"""Prints index and scalar expressions as OpenCL C, several neighbouring elements at a time.

An expression that mentions the `lane` coordinate becomes a vector; any other stays one number.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np

from anydnn.expr import index, scalar
from anydnn.expr.functions import FUNCTIONS
from anydnn.expr.index import Atom, Coordinate, Index
from anydnn.expr.scalar import Buffer, Lookup, Scalar, is_half
from anydnn.expr.signature import Signature, c_type, stored_dtype

Pattern = Literal["uniform", "aligned", "contiguous", "scattered"]
_INT32 = np.dtype(np.int32)


def access_pattern(offset: Index, lane: Coordinate | None) -> Pattern:
    """How the lanes of a vector lie in memory."""
    if lane is None or lane not in index.leaves(offset):
        return "uniform"
    first = offset - lane.index
    if lane in index.leaves(first):
        return "scattered"
    return "contiguous" if index.divide_exactly(first, lane.extent) is None else "aligned"


def aligned_lanes(offset: Index, lane: Coordinate) -> int:
    """The lanes in each of a vector's aligned pieces, or 0 if it is scattered."""
    first, lanes = offset - lane.index, lane.extent
    assert isinstance(lanes, int)
    while index.divide_exactly(first, lanes) is None:
        lanes //= 2
    return 0 if lane in index.leaves(first) else lanes


def without_lane(condition: Index, lane: Coordinate | None) -> Index:
    """The same condition with no lane in it, if it holds for whole vectors or not at all."""
    if lane is None or lane not in index.leaves(condition):
        return condition
    coarse = condition // lane.extent
    return condition if lane in index.leaves(coarse) else coarse


def c_literal(number: float, dtype: np.dtype[Any]) -> str:
    name = c_type(dtype)
    if name not in ("float", "double"):
        if number == -(2**63):
            return "LONG_MIN"
        return f"(({name}){int(number)}{'UL' if dtype.kind == 'u' else 'L'})"
    if not math.isfinite(number):
        special = "NAN" if math.isnan(number) else "INFINITY" if number > 0 else "-INFINITY"
        return f"(({name}){special})"
    return f"({float(number)!r}{'f' if name == 'float' else ''})"


def spread(number: str, dtype: np.dtype[Any], width: int) -> str:
    """One number in every lane."""
    return f"({c_type(dtype, width)})({'-' if dtype.kind == 'b' and width > 1 else ''}{number})"


def mask_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """The type of the mask that selects between vectors of `dtype`."""
    return _INT32 if dtype.kind == "b" else np.dtype(f"i{dtype.itemsize}")


def _half_name(dtype: np.dtype[Any], width: int) -> str:
    return ("half" if dtype == np.float16 else "bfloat") + str(width)


def decode(bits: str, dtype: np.dtype[Any], width: int) -> str:
    """What was loaded, as a register's value."""
    if is_half(dtype):
        return f"from_{_half_name(dtype, width)}({bits})"
    return f"(convert_{c_type(dtype, width)}({bits}) != 0)" if dtype.kind == "b" else bits


def encode(value: str, dtype: np.dtype[Any], width: int) -> str:
    if is_half(dtype):
        return f"to_{_half_name(dtype, width)}({value})"
    return (
        f"convert_{c_type(stored_dtype(dtype), width)}({value} & 1)" if dtype.kind == "b" else value
    )


class Printer:
    """One block of statements. Each distinct expression is computed once."""

    def __init__(
        self, signature: Signature, names: Mapping[Any, str], lane: Coordinate | None
    ) -> None:
        """`names` gives the C for each Coordinate, and for each parameter by its name."""
        self.signature, self.lane = signature, lane
        self.lines: list[str] = []
        self._names: dict[Any, str] = dict(names)
        self._index_dtype = signature.index_dtype
        self.width = 1
        if lane is not None:
            assert isinstance(lane.extent, int)
            self.width = lane.extent
            lanes = ", ".join(map(str, range(self.width)))
            self._names[lane] = f"({c_type(self._index_dtype, self.width)})({lanes})"

    def _width(self, x: Index | Scalar | Atom) -> int:
        return self.width if not isinstance(x, int) and self.lane in x.leaves else 1

    def _define(self, type_name: str, text: str) -> str:
        name = f"v{len(self.lines)}"
        self.lines.append(f"const {type_name} {name} = {text};")
        return name

    def index(self, x: Index) -> str:
        if index.is_size(x):
            return self.signature.size(x)
        if x not in self._names:
            terms = []
            # Uniform terms first: they are summed once, not once for each lane.
            groups = index.by_coordinate(x).items()
            for atoms, weight in sorted(
                groups, key=lambda g: max(map(self._width, g[0]), default=1)
            ):
                factors = [self._atom(atom) for atom in atoms]
                terms.append(
                    " * ".join(factors + ([] if weight == 1 and atoms else [self.index(weight)]))
                )
            text = " + ".join(terms)
            type_name = c_type(self._index_dtype, self._width(x))
            self._names[x] = text if index.as_atom(x) else self._define(type_name, text)
        return self._names[x]

    def _index_as(self, x: Index, width: int) -> str:
        return f"({c_type(self._index_dtype, width)})({self.index(x)})"

    def _atom(self, atom: Atom) -> str:
        if atom not in self._names:
            width = self._width(atom)
            self._names[atom] = self._define(
                c_type(self._index_dtype, width), self._compound(atom, width)
            )
        return self._names[atom]

    def _compound(self, atom: Atom, width: int) -> str:
        if isinstance(atom, Lookup):
            source = c_type(atom.source.dtype, width)
            last = f"({source})({self.index(atom.extent - 1)})"
            clamped = f"max(min({self.scalar(atom.source)}, {last}), ({source})0)"
            return f"convert_{c_type(self._index_dtype, width)}({clamped})"
        assert isinstance(atom, index.Binary), f"the template gave no name to {atom}"
        if isinstance(atom, index.Quotient):
            return self._quotient(atom.left, atom.right, width)
        if isinstance(atom, index.Remainder):
            quotient = self._atom(index.Quotient(atom.left, atom.right))
            return f"{self.index(atom.left)} - {quotient} * {self.index(atom.right)}"
        return (
            f"{atom.sign}({self._index_as(atom.left, width)}, {self._index_as(atom.right, width)})"
        )

    def _quotient(self, x: Index, divisor: Index, width: int) -> str:
        signed, text = c_type(self._index_dtype, width), self.index(x)
        positive = self.index(index.maximum(divisor, 1))
        if index.least(x) < 0:
            return (
                f"({text} - ({text} < 0 ? ({signed})({positive} - 1) : ({signed})0)) / {positive}"
            )
        if isinstance(divisor, int) or self._index_dtype != _INT32:
            return f"as_{signed}(as_u{signed}({text}) / (u{signed})({positive}))"
        multiplier, shift = (self.signature.size(divisor, role) for role in ("multiplier", "shift"))
        high = f"mul_hi(as_u{signed}({text}) << 1, (u{signed})({multiplier}))"
        return f"as_{signed}({high} >> (uint){shift})"

    def mask(self, conditions: Sequence[Index]) -> tuple[str, int]:
        """Whether all conditions hold, as a bool, and how wide that is."""
        conditions = [without_lane(condition, self.lane) for condition in conditions]
        width = max(map(self._width, conditions))
        tests = []
        for condition in conditions:
            test = f"({self.index(condition)} >= 0)"
            if width > 1:
                test = f"convert_int{width}{test}" if self._width(condition) > 1 else f"-{test}"
            tests.append(test)
        return self._define(c_type(_INT32, width), " & ".join(tests)), width

    def vector(self, x: Scalar, width: int) -> str:
        """`x`, repeated across the lanes if it is the same in all of them."""
        return spread(self.scalar(x), x.dtype, width) if self._width(x) < width else self.scalar(x)

    def scalar(self, x: Scalar) -> str:
        if x not in self._names:
            for step in scalar.operands_first([x], into_sums=False):
                if step.kind == "literal":
                    self._names[step] = c_literal(step.detail, step.dtype)
                elif step.kind == "parameter":
                    self._names[step] = self._names[step.detail]
                elif step not in self._names:
                    text = self._expression(step, self._width(step))
                    self._names[step] = self._define(c_type(step.dtype, self._width(step)), text)
        return self._names[x]

    def _expression(self, x: Scalar, width: int) -> str:
        result = c_type(x.dtype, width)
        match x.kind:
            case "index" if index.is_size(x.indices[0]):
                return f"convert_{result}({self._size_as_data(x.indices[0], x.dtype)})"
            case "index":
                return f"convert_{result}({self._index_as(x.indices[0], width)})"
            case "holds":
                mask, mask_width = self.mask(x.indices)
                return mask if mask_width == width else spread(mask, x.dtype, width)
            case "load":
                return decode(
                    self._load(x.detail, x.indices[0], x.indices[1:], width), x.detail.dtype, width
                )
            case "select":
                chosen, other = (self.vector(y, width) for y in x.operands[1:])
                return self._select(x.operands[0], chosen, other, x.dtype)
            case "check":
                return self._check(x, width)
            case "redone":
                return self._redone(x, width)
        source, operands = x.operands[0].dtype, [self.vector(y, width) for y in x.operands]
        match x.kind:
            case "round":
                return decode(encode(operands[0], x.detail, width), x.detail, width)
            case "bitcast":
                bits = encode(operands[0], x.detail[0], width)
                return decode(
                    f"as_{c_type(stored_dtype(x.detail[1]), width)}({bits})", x.detail[1], width
                )
            case "convert" if x.dtype.kind == "b":
                return f"convert_{result}({operands[0]} != ({c_type(source, width)})0)"
            case "convert" if source.kind == "b":
                return f"convert_{result}({operands[0]} & 1)"
            case "convert" if source.kind == "f" and x.dtype.kind != "f":
                # OpenCL turns a NaN into 0, but NVIDIA's and Intel's conversions do not always.
                (number,), zero = operands, f"({c_type(source, width)})0"
                return f"convert_{result}_sat({number} == {number} ? {number} : {zero})"
            case "convert":
                return f"convert_{result}({operands[0]})"
        if x.detail == "log" and width == 2:
            # Intel's CPU runtime crashes on some kernels that take two logarithms of pairs.
            return f"log(({operands[0]}).xyxy).xy"
        function = FUNCTIONS[x.detail]
        form = function.form(source.kind)
        assert form is not None
        lanes = width if width > 1 else ""
        text = form.format(*operands, T=c_type(source, width), n=lanes, bits=8 * source.itemsize)
        return f"convert_{result}({text})" if function.is_predicate else text

    def _size_as_data(self, size: Index, dtype: np.dtype[Any]) -> str:
        """Unlike an extent, it may be anything that an int64 holds, however narrow the indices."""
        low = f"(uint){self.signature.size(size, 'low')}"
        if dtype == _INT32:
            return f"as_int({low})"
        return f"as_long((ulong)(uint){self.signature.size(size, 'high')} << 32 | {low})"

    def _select(self, condition: Scalar, chosen: str, other: str, dtype: np.dtype[Any]) -> str:
        if self._width(condition) == 1:
            return f"{self.scalar(condition)} ? {chosen} : {other}"
        return self._blend(self.scalar(condition), chosen, other, dtype)

    def _blend(self, mask: str, chosen: str, other: str, dtype: np.dtype[Any]) -> str:
        return f"select({other}, {chosen}, convert_{c_type(mask_dtype(dtype), self.width)}({mask}))"

    def _check(self, x: Scalar, width: int) -> str:
        fault, code, result = x.detail, self.scalar(x.operands[2]), c_type(x.dtype, width)
        given, extent = self.vector(x.operands[0], width), f"({result})({self.index(x.indices[0])})"
        wrapped = self._define(result, f"{given} < 0 ? {given} + {extent} : {given}")
        outside = f"convert_{c_type(_INT32, width)}(({wrapped} < 0) | ({wrapped} >= {extent}))"
        bad = f"({outside} & {self.vector(x.operands[1], width)})"
        word = f"(__global int *){self.signature.pointer(fault, writes=True)}"
        self.lines.append(f"if ({'any' if width > 1 else ''}{bad}) atomic_max({word}, {code});")
        return f"max(min({wrapped}, {extent} - 1), ({result})0)"

    def _redone(self, x: Scalar, width: int) -> str:
        first, result = self.vector(x.operands[0], width), c_type(x.dtype, width)
        is_spoilt = self._define(c_type(_INT32, width), f"{first} - {first} != 0")
        total, outside = f"total{len(self.lines)}", dict(self._names)
        self.lines += [f"{result} {total} = 0;", f"if ({'any' * (width > 1)}({is_spoilt}))"]
        for axis in x.detail:
            name = self._names[axis] = axis.name
            steps = f"index_t {name} = 0; {name} < {self.index(axis.extent)}; {name}++"
            self.lines.append(f'_Pragma("unroll 1") for ({steps}) {{')
        term = self.vector(x.operands[1], width)
        self.lines.append(f"{total} += {term}; {'}' * len(x.detail)}")
        self._names = outside
        return f"{is_spoilt} ? {total} : {first}"

    def _load(self, buffer: Buffer, offset: Index, conditions: Sequence[Index], width: int) -> str:
        pointer, stored = self.signature.pointer(buffer), stored_dtype(buffer.dtype)
        vector, pattern = c_type(stored, width), access_pattern(offset, self.lane)
        mask, mask_width = self.mask(conditions) if conditions else ("", 1)
        zero = f"({vector})0"

        def lane_by_lane() -> str:
            offsets = self._index_as(offset, width)
            if mask_width > 1:
                nowhere = f"({c_type(self._index_dtype, width)})0"
                offsets = self._blend(mask, offsets, nowhere, self._index_dtype)
            offsets = self._define(c_type(self._index_dtype, width), offsets)
            lanes = ", ".join(f"{pointer}[{offsets}.s{lane:x}]" for lane in range(width))
            text = f"({vector})({lanes})"
            return self._blend(mask, text, zero, stored) if mask_width > 1 else text

        if pattern == "uniform" and mask_width == 1:
            text = f"({vector})({pointer}[{self.index(offset)}])"
        elif pattern in ("uniform", "scattered"):
            text = lane_by_lane()
        else:
            first, pieces = self._pieces(pointer, offset, buffer.dtype, "__global const")
            text = ", ".join(pieces.values()) or f"vload{width}(0, {first})"
            text = f"({vector})({text})" if len(pieces) > 1 else text
            if mask_width > 1:
                text = f"all({mask}) ? {text} : {lane_by_lane()}"
        return f"({mask} ? {text} : {zero})" if mask and mask_width == 1 else f"({text})"

    def _pieces(
        self, pointer: str, offset: Index, dtype: np.dtype[Any], space: str
    ) -> tuple[str, dict[str, str]]:
        """A contiguous vector's address, and its aligned pieces by their lanes. A GPU takes any
        other vector number by number, which for 16 bits wastes most of each access."""
        assert self.lane is not None
        first = f"{pointer} + {self.index(offset - self.lane.index)}"
        lanes = aligned_lanes(offset, self.lane)
        place = f"*({space} {c_type(stored_dtype(dtype), lanes)} *)"
        if lanes == self.width:
            return first, {"": f"{place}({first})"}
        starts = range(0, self.width, lanes) if lanes > 1 and is_half(dtype) else ()
        digits = "0123456789abcdef"
        return first, {f".s{digits[n : n + lanes]}": f"{place}({first} + {n})" for n in starts}

    def stores(self, stores: Sequence[tuple[Buffer, Index, Scalar]]) -> None:
        """Every value is computed before any is written, since a buffer may be read as well."""
        contents = []
        for buffer, _, x in stores:
            unrounded = x.operands[0] if x.kind == "round" and x.detail == buffer.dtype else x
            bits = encode(self.vector(unrounded, self.width), buffer.dtype, self.width)
            contents.append(self._define(c_type(stored_dtype(buffer.dtype), self.width), bits))
        for (buffer, offset, _), bits in zip(stores, contents, strict=True):
            self._store(buffer, offset, bits)

    def _store(self, buffer: Buffer, offset: Index, bits: str) -> None:
        pointer = self.signature.pointer(buffer, writes=True)
        pattern = access_pattern(offset, self.lane)
        if self.lane is None:
            self.lines.append(f"{pointer}[{self.index(offset)}] = {bits};")
        elif pattern in ("uniform", "scattered"):
            offsets = self._define(
                c_type(self._index_dtype, self.width), self._index_as(offset, self.width)
            )
            self.lines += [
                f"{pointer}[{offsets}.s{n:x}] = {bits}.s{n:x};" for n in range(self.width)
            ]
        else:
            first, pieces = self._pieces(pointer, offset, buffer.dtype, "__global")
            writes = [f"{place} = {bits}{lanes};" for lanes, place in pieces.items()]
            self.lines += writes or [f"vstore{self.width}({bits}, 0, {first});"]
