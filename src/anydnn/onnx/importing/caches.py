"""Writing a decoder's new keys or values after its past ones."""

from __future__ import annotations

from anydnn import ops
from anydnn.expr.size import Size, same
from anydnn.graph.node import Value
from anydnn.graph.trace import Trace
from anydnn.onnx.importing import folding
from anydnn.ops.shapes import along


def _all_start_at(starts: Value, length: Size) -> bool:
    """Where only the data can tell, the host waits for the answer, once in a run."""
    if (start := folding.uniform(starts)) is not None:
        return start == length
    return Trace.current().holds(ops.all(starts == length))


def written_into(past: Value | None, new: Value, starts: Value, capacity: Size) -> Value:
    """A cache (batch, heads, capacity, depth) with each sample's new entries from its own start.

    Usually that is the past and then the new ones, which grows in place.
    """
    if past is None or same(past.shape[2], 0):
        past = ops.zeros((*new.shape[:2], 0, new.shape[3]), new.dtype)
    held, added = past.shape[2], new.shape[2]
    if capacity == held + added:
        capacity = held + added
        if same(held, 0) and (start := folding.uniform(starts)) is not None and same(start, 0):
            return new
        if not isinstance(held, int) and _all_start_at(starts, held):
            return ops.concatenate([past, new], 2)
    room = ops.pad(past, [0, 0, (0, capacity - held), 0])
    source = along(ops.arange(capacity), 2, 4) - along(starts, 0, 4)
    is_new = (source >= 0) & (source < added)
    return ops.where(is_new, ops.take_along_axis(new, source * is_new, 2), room)
