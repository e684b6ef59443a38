"""Lets a product's result take the buffer of the one that its epilogue reads, as a gated layer's
second product reads the gate. With an unpacked matrix, those are a prompt's peak of memory."""

from __future__ import annotations

from collections import Counter
from collections.abc import Container
from dataclasses import replace

from anydnn.compiler.anchors import GemmGroup
from anydnn.compiler.fusion import Fusion
from anydnn.compiler.groups import Group
from anydnn.expr import index
from anydnn.expr.scalar import Buffer


def _widens_many_rows(group: GemmGroup) -> bool:
    (_, m, n), settings = group.axes, group.region.settings
    may_unpack = group.b.is_decoded and settings.product_needs(group.b.dtype).stored_operands
    is_wider = index.least(n.extent - group.k.extent) > 0
    return may_unpack and is_wider and not isinstance(m.extent, int)


def overwrite_gates(fusion: Fusion, outputs: Container[Buffer]) -> None:
    """In a plain run of kernels, which has no state and computes nothing twice."""
    groups = [item for item in fusion.items if isinstance(item, Group)]
    if len(groups) < len(fusion.items) or fusion.updates or fusion.settings.memory_limits:
        return
    homes, buffers = fusion.region.homes, fusion.region.buffers
    readers = Counter(homes[x].buffer for group in groups for x in group.reads)
    writers = Counter(homes[x].buffer for group in groups for x in group.members)
    for group in (x for x in groups if isinstance(x, GemmGroup) and _widens_many_rows(x)):
        stored = [x for x in group.members if (b := homes[x].buffer) in readers or b in outputs]
        if len(stored) != 1 or (own := homes[stored[0]]).buffer in outputs:
            continue
        for gate in map(homes.__getitem__, group.reads):
            is_spent = readers[gate.buffer] == 1 and gate.buffer not in outputs
            is_whole = writers[gate.buffer] == writers[own.buffer] == 1
            is_alike = gate.buffer.dtype == own.buffer.dtype and (
                buffers.nbytes[gate.buffer] == buffers.nbytes[own.buffer]
            )
            taken = replace(own, buffer=gate.buffer)
            if is_spent and is_whole and is_alike and group.may_overwrite(taken, stored[0]):
                buffers.aliases[own.buffer] = buffers.aliases.get(gate.buffer, gate.buffer)
                break
