"""What an exporter has written down about where each of a file's tensors came from."""

from __future__ import annotations

import re
from collections.abc import Iterable
from enum import Enum, auto

from onnx import ModelProto

_SIGNATURE = "pkg.torch.export.ExportedProgram.graph_signature"
_FOLDED_FROM = "pkg.onnxscript.optimizer.folded_from"
_SIGNATURE_LINE = re.compile(r"(PARAMETER|BUFFER|CONSTANT_TENSOR) target='([^']*)'")
_TRACED_LITERAL = re.compile(r"(/.*)?/Constant(_\d+)?_output_0")
_ATTRIBUTE_PATH = re.compile(r"[A-Za-z_]\w*(\.\w+)*|onnx::Add_\d+")
_PADDLE_PARAMETER = re.compile(r".*\.[wb]_\d+")
_USUAL_BUFFER = re.compile(
    r"(.*\.)?(running_(mean|var)|inv_freq|(cos|sin)_cached|relative_coords_table|anchor_grid)"
)


class Record(Enum):
    PARAMETER = auto()
    FROM_PARAMETERS = auto()
    """Folded from a parameter, perhaps only from its shape."""
    ATTRIBUTE = auto()
    """A module holds it, or what it was folded from, as a parameter or as a buffer."""
    BUFFER = auto()
    LITERAL = auto()
    """The code of the forward pass made it."""


def records_of(proto: ModelProto, names: Iterable[str]) -> dict[str, Record]:
    """For those of `names` that the file says anything about."""
    graph = proto.graph
    signature = next((e.value for e in graph.metadata_props if e.key == _SIGNATURE), "")
    declared = {
        name: Record.PARAMETER if kind == "PARAMETER" else Record.BUFFER
        for kind, name in _SIGNATURE_LINE.findall(signature)
    }
    folded = {
        info.name: {declared.get(name) for name in re.findall(r"'([^']*)'", entry.value)}
        for info in (graph.value_info if declared else ())
        for entry in info.metadata_props
        if entry.key == _FOLDED_FROM
    }
    is_traced = proto.producer_name == "pytorch" and any(n.name[:1] == "/" for n in graph.node)

    def record(name: str) -> Record | None:
        if name in declared:
            return declared[name]
        if name in folded:
            if Record.PARAMETER in folded[name]:
                return Record.FROM_PARAMETERS
            return Record.BUFFER if Record.BUFFER in folded[name] else Record.LITERAL
        if _TRACED_LITERAL.fullmatch(name) or (folded and re.fullmatch(r"val_\d+", name)):
            return Record.LITERAL
        if _USUAL_BUFFER.fullmatch(name):
            return Record.BUFFER
        if _PADDLE_PARAMETER.fullmatch(name) or (is_traced and _ATTRIBUTE_PATH.fullmatch(name)):
            return Record.ATTRIBUTE
        return None

    return {name: found for name in names if (found := record(name))}
