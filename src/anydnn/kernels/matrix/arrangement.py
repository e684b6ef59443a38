"""Where a slice of an operand lies in local memory, worked out from an instruction's lane tables.

It lies in the order in which the lanes want it, so a subgroup reads one unbroken run, 16 bytes for
each lane. Every such order is a permutation of the bits of a line's number and of k.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from anydnn.kernels.chunks import CHUNK_BYTES
from anydnn.target import Fragment, MatrixInstruction
from anydnn.target.instructions import Steps, doubling

LINE_BYTES, _WORD_BYTES = 64, 4
_NOWHERE = 0, 0


def weighted_bits(x: str, weights: Sequence[int]) -> str:
    """C for the sum of the weights of the bits that are set in x."""
    terms, bit = [], 0
    while bit < len(weights):
        run = 1
        while bit + run < len(weights) and weights[bit + run] == weights[bit] << run:
            run += 1
        terms += [f"(({x}) >> {bit} & {2**run - 1}) * {weights[bit]}"] if weights[bit] else []
        bit += run
    return f"({' + '.join(terms) or 0})"


@dataclass(frozen=True)
class Turn:
    """An instruction, repeated until each lane takes at least a chunk of each operand.

    Any order of k gives the same sum, so k is renumbered to make a lane's share one run.
    """

    instruction: MatrixInstruction
    itemsize: int

    @property
    def _own(self) -> tuple[Fragment, Fragment]:
        """Both over (line, k)."""
        assert self.instruction.a and self.instruction.b
        return self.instruction.a, self.instruction.b.transposed()

    @property
    def run(self) -> int:
        """The numbers along k that a lane holds of b, in one instruction."""
        return 1 << sum(k > 0 for _, k in self._own[1].element_steps)

    @property
    def repeats(self) -> int:
        return max(CHUNK_BYTES // (self.run * self.itemsize), 1)

    @property
    def depth(self) -> int:
        return self.instruction.shape[2] * self.repeats

    def fragment(self, operand: int) -> Fragment:
        """Of a or b, over (line, k). The repeats come straight after a lane's own run."""
        b, end = self._own[1], self.run * self.repeats
        old = [k for _, k in (*b.element_steps, *b.lane_steps) if k]
        new = dict(zip(old, doubling(1, self.run) + doubling(end, self.depth), strict=True))
        lanes, elements = ([(line, new.get(k, 0)) for line, k in x] for x in self._own[operand])
        after_run = len(doubling(1, self.run))
        elements[after_run:after_run] = [(0, k) for k in doubling(self.run, end)]
        return Fragment(tuple(lanes), tuple(elements))

    def words(self, operand: int) -> int:
        """That a lane holds of a or b."""
        return (self.itemsize << len(self.fragment(operand).element_steps)) // _WORD_BYTES


@dataclass(frozen=True)
class Arrangement:
    """Of so many lines of a or b. They come from memory in chunks, along k or else across it."""

    turn: Turn
    operand: int
    lines: int
    k_major: bool

    @property
    def _chunk(self) -> int:
        return CHUNK_BYTES // self.turn.itemsize

    @property
    def _holders(self) -> Steps:
        """Lanes that hold the same numbers count once."""
        return tuple(x for x in self.turn.fragment(self.operand).lane_steps if x != _NOWHERE)

    @property
    def _order(self) -> list[tuple[int, int]]:
        """The steps, from the fastest in local memory."""
        turn, within = self.turn, len(doubling(1, self._chunk))
        elements = turn.fragment(self.operand).element_steps
        turns = [(0, k) for k in doubling(turn.depth, LINE_BYTES // turn.itemsize)]
        others = [(n, 0) for n in doubling(turn.instruction.shape[self.operand], self.lines)]
        return [*elements[:within], *self._holders, *elements[within:], *turns, *others]

    def _along_source(self, start: int, stop: int) -> list[tuple[int, int]]:
        return [(0, n) if self.k_major else (n, 0) for n in doubling(start, stop)]

    @property
    def piece_bytes(self) -> int:
        """Of a chunk, which stay together: all, a word, or one number."""
        runs = (n // self.turn.itemsize for n in (CHUNK_BYTES, _WORD_BYTES, self.turn.itemsize))
        kept = next(
            n for n in runs if self._order[: n.bit_length() - 1] == self._along_source(1, n)
        )
        return kept * self.turn.itemsize

    def macros(self) -> dict[str, str]:
        order, lanes = self._order, self.turn.fragment(self.operand).lane_steps
        place = [
            weighted_bits(x, [1 << at for _, at in sorted(steps)])
            for axis, x in enumerate(("line", "k"))
            if (steps := [(step[axis], at) for at, step in enumerate(order) if step[axis]])
        ]
        # Threads take chunks in the order in which they will lie, but two neighbours take 32
        # bytes together, which is the least that a GPU fetches.
        taken = self._along_source(1, 2 * self._chunk)
        chunks = [x for x in taken[-1:] if x in order] + [x for x in order if x not in taken]
        holder = [0 if x == _NOWHERE else 1 << self._holders.index(x) for x in lanes]
        return {
            "PLACE(line, k)": f"({' + '.join(place)})",
            "LINE_OF(chunk)": weighted_bits("chunk", [line for line, _ in chunks]),
            "K_OF(chunk)": weighted_bits("chunk", [k for _, k in chunks]),
            "HOLDER(lane)": weighted_bits("lane", holder),
            "HOLDERS": str(1 << len(self._holders)),
            "WORDS": str(self.turn.words(self.operand)),
            "PIECE_BYTES": str(self.piece_bytes),
        }
