"""Each maker's matrix instructions: their shapes and types, and which lane holds which element."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

Steps = tuple[tuple[int, int], ...]

_HALF, _BFLOAT, _BYTES = ("float16",), ("bfloat16",), ("int8", "uint8")
_IN_A_WORD = {_HALF: 2, _BFLOAT: 2, _BYTES: 4}
TF32 = "tf32"
"""The leading 19 bits of a float32."""
_SAME: Steps = ((0, 0),)


class Fragment(NamedTuple):
    """Which lane holds which element of a matrix. Each bit of a lane's number, and of an element's
    number within its lane, moves by a step of (rows, columns). The lowest bit comes first."""

    lane_steps: Steps
    element_steps: Steps

    def transposed(self) -> Fragment:
        return Fragment(*(tuple((across, down) for down, across in steps) for steps in self))


class MatrixInstruction(NamedTuple):
    """Some threads together add the product of a, m x k, and b, k x n, to their totals."""

    name: str
    shape: tuple[int, int, int]
    """m, n and k."""
    operand_types: tuple[str, ...]
    """Each operand may have any of these."""
    total_type: str
    totals: Fragment
    a: Fragment | None = None
    """None for an operand that it reads from local memory."""
    b: Fragment | None = None
    file: str | None = None
    """Among the kernels, the one that wraps it. None if it has templates of its own."""
    rate: int = 0
    """Multiply-adds in a cycle of one compute unit, by its maker's figures."""

    @property
    def lanes(self) -> int:
        return 1 << len(self.totals.lane_steps)

    @property
    def title(self) -> str:
        return f"{self.name} for {' and '.join(self.operand_types)}"


def doubling(start: int, stop: int) -> list[int]:
    """The powers of two from `start` to below `stop`."""
    return [1 << bit for bit in range(start.bit_length() - 1, stop.bit_length() - 1)]


def _down(start: int, stop: int) -> Steps:
    return tuple((step, 0) for step in doubling(start, stop))


def _across(start: int, stop: int) -> Steps:
    return tuple((0, step) for step in doubling(start, stop))


def _described(
    name: str, types: tuple[str, ...], *fragments: Fragment, file: str | None, rate: int = 0
) -> MatrixInstruction:
    """From the totals, a and b. The rate is that of 16 bits, which 8 bits double."""
    totals, a, b = fragments
    m, n = (1 + sum(step[axis] for steps in totals for step in steps) for axis in (0, 1))
    k = 1 + sum(across for steps in a for _, across in steps)
    total, times = ("int32", 2) if types[0] in _BYTES else ("float32", 1)
    return MatrixInstruction(name, (m, n, k), types, total, totals, a, b, file, rate * times)


def tensor_cores(sm: int) -> Iterator[MatrixInstruction]:
    """NVIDIA's from sm_80 take 32 bytes of k. Four neighbouring lanes share a line, a word each."""
    totals = Fragment(_across(2, 8) + _down(1, 8), ((0, 1), (8, 0)))
    for types, word in (*_IN_A_WORD.items(), ((TF32,), 1)):
        lanes, within, far = _across(word, 4 * word) + _down(1, 8), _across(1, word), (0, 4 * word)
        a, b = Fragment(lanes, (*within, (8, 0), far)), Fragment(lanes, (*within, far))
        yield (mma := _described("mma", types, totals, a, b.transposed(), file=None))
        if sm == 90:  # Four warps, and any multiple of this n up to 256.
            of_four = totals._replace(lane_steps=totals.lane_steps + _down(16, 64))
            yield MatrixInstruction("wgmma", (64, 8, 8 * word), types, mma.total_type, of_four)


def turing_cores() -> Iterator[MatrixInstruction]:
    """sm_75's take 16 bytes of k, and for integers half the rows. Later cards have them too."""
    for name, types, rows in (("mma.m16n8k8", _HALF, 16), ("mma.m8n8k16", _BYTES, 8)):
        word = _IN_A_WORD[types]
        totals = Fragment(_across(2, 8) + _down(1, 8), _across(1, 2) + _down(8, rows))
        lanes, within = _across(word, 4 * word) + _down(1, 8), _across(1, word)
        a, b = Fragment(lanes, within + _down(8, rows)), Fragment(lanes, within).transposed()
        yield _described(name, types, totals, a, b, file="nvidia/turing.cl", rate=512)


def dpas(lanes: int) -> Iterator[MatrixInstruction]:
    """Intel's. A lane has a column of b and of the totals, and its share of each row of a."""
    totals = Fragment(_across(1, lanes), _down(1, 8))
    for types, word in _IN_A_WORD.items():
        k, share = 8 * word, 8 * word // lanes
        a = Fragment(_across(share, k), _across(1, share) + _down(1, 8))
        b = Fragment(_across(1, lanes), _down(1, k))
        yield _described("dpas", types, totals, a, b, file="intel/dpas.cl", rate=2048)


def wmma(generation: int) -> Iterator[MatrixInstruction]:
    """AMD's, in waves of 32. In RDNA 3 both halves of a wave hold the same operands."""
    for types, word in _IN_A_WORD.items():
        if generation == 3:
            totals = Fragment(_across(1, 16) + _down(1, 2), _down(2, 16))
            a = Fragment(_down(1, 16) + _SAME, _across(1, 16))
        else:
            totals = Fragment(_across(1, 16) + _down(8, 16), _down(1, 8))
            elements = _across(1, 2 * word) + _across(4 * word, 16)
            a = Fragment(_down(1, 16) + _across(2 * word, 4 * word), elements)
        rate = 1024 if generation > 3 else 512 // (word // 2)
        yield _described("wmma", types, totals, a, a.transposed(), file="amd/wmma.cl", rate=rate)


def mfma(*type_names: str) -> Iterator[MatrixInstruction]:
    """AMD's, in waves of 64. Its integers are signed."""
    totals = Fragment(_across(1, 16) + _down(4, 16), _down(1, 4))
    a = Fragment(_down(1, 16) + _across(4, 16), _across(1, 4))
    for name in type_names:
        rate = 256 if name in _BYTES else 512
        yield _described("mfma", (name,), totals, a, a.transposed(), file="amd/mfma.cl", rate=rate)


def dot_products(file: str, *type_names: str) -> Iterator[MatrixInstruction]:
    """One thread multiplies two words. A patch of 4 x 8 threads counts as one instruction, though
    they trade nothing, and so need be no subgroup."""
    totals = Fragment(_across(1, 8) + _down(1, 4), ())
    for types, word in _IN_A_WORD.items():
        a = Fragment(_SAME * 3 + _down(1, 4), _across(1, word))
        b = Fragment(_across(1, 8) + _SAME * 2, _down(1, word))
        if types[0] in type_names:
            yield _described("dot", types, totals, a, b, file=file, rate=256)


def vnni(file: str) -> MatrixInstruction:
    """AVX-512's, on one thread's vectors: four bytes of a, by four of each of 16 columns."""
    totals, a = Fragment((), _across(1, 16)), Fragment((), _across(1, 4))
    b = Fragment((), _down(1, 4) + _across(1, 16))
    return _described("vpdpbusd", _BYTES, totals, a, b, file=file, rate=64)
