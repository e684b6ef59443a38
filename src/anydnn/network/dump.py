"""`dump_dir`: one compilation's files, in a folder of their own. No node's name becomes a path."""

from __future__ import annotations

import json
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any

from anydnn.compiler.markers import Weight
from anydnn.errors import InputError
from anydnn.expr.size import present
from anydnn.graph.leaves import Constant
from anydnn.graph.node import Op
from anydnn.graph.primitive import Call
from anydnn.graph.trace import Graph


def _name(op: Op) -> str:
    if isinstance(op, Call):
        return op.primitive.name
    if isinstance(op, Constant):
        return f"Constant({op.array.item()})" if op.array.size == 1 else "Constant"
    return f"Weight({', '.join(op.recipe.variables)})" if isinstance(op, Weight) else repr(op)


def _as_json(graph: Graph) -> dict[str, Any]:
    nodes = graph.nodes()
    numbers = {node: number for number, node in enumerate(nodes)}
    listed = [
        {
            "number": numbers[node],
            "op": _name(node.op),
            "node": node.label.id if node.label else None,
            "operands": [[numbers[x.node], x.position] for x in node.operands],
            "results": [
                {"dtype": str(x.dtype), "shape": list(map(present, x.shape))} for x in node.results
            ],
        }
        for node in nodes
    ]
    roots = {"outputs": graph.outputs, "updates": graph.updates}
    return {"nodes": listed} | {
        kind: {name: [numbers[x.node], x.position] for name, x in values.items()}
        for kind, values in roots.items()
    }


def _as_graphviz(nodes: list[dict[str, Any]]) -> str:
    lines = ["digraph {", "  node [shape=box];"]
    for node in nodes:
        types = (f"{x['dtype']}{x['shape']}" for x in node["results"])
        label = "\n".join([node["node"] or "", node["op"].partition("(")[0], *types])
        quoted = [json.dumps(text, ensure_ascii=False) for text in (label, node["op"])]
        lines.append(f"  {node['number']} [label={quoted[0]}, tooltip={quoted[1]}];")
        lines += [f"  {operand} -> {node['number']};" for operand, _ in node["operands"]]
    return "\n".join([*lines, "}", ""])


class Dump:
    def __init__(self, root: Path) -> None:
        self._passes = count()
        try:
            root.mkdir(parents=True, exist_ok=True)
            for self._folder in (root / f"program_{n}" for n in count()):
                with suppress(FileExistsError):
                    self._folder.mkdir()
                    break
        except OSError as error:
            raise InputError(f"dump_dir: {error}") from None

    def graph(self, pass_name: str, graph: Graph) -> None:
        stem, contents = f"{next(self._passes):02}_{pass_name}", _as_json(graph)
        self._write(f"{stem}.json", json.dumps(contents, indent=1))
        self._write(f"{stem}.dot", _as_graphviz(contents["nodes"]))

    def plan(self, plan: dict[str, Any]) -> None:
        for number, kernel in enumerate(plan["kernels"]):
            name = f"kernel_{number:03}_{kernel['kernel']}.cl"
            self._write(name, kernel["source"])
            kernel["source"] = name
        self._write("kernels.json", json.dumps(plan.pop("kernels"), indent=1))
        self._write("memory.json", json.dumps(plan, indent=1))

    def _write(self, name: str, text: str) -> None:
        try:
            (self._folder / name).write_text(text, "utf-8")
        except OSError as error:
            raise InputError(f"dump_dir: {error}") from None
