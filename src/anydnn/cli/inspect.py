"""`anydnn inspect`"""

from __future__ import annotations

import json
import textwrap
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from anydnn import report
from anydnn.cli import options
from anydnn.cli.feeds import example_feed, image_paths
from anydnn.cli.files import check_spares_inputs
from anydnn.cli.planning import planned, print_plan
from anydnn.cli.printing import format_bytes, print_facts, print_json, print_table, printable
from anydnn.errors import Error, InputError, UnsupportedError
from anydnn.files import replacing
from anydnn.onnx import Model, load
from anydnn.onnx.reading.outline import outline
from anydnn.onnx.reading.survey import survey
from anydnn.report.page import page_of_file
from anydnn.report.timing import Records
from anydnn.runtime import select_device
from anydnn.runtime.absent import AbsentDevice
from anydnn.target.families import EXAMPLES, target_named

_PROFILED_RUNS = 7


def inspect(
    source: options.ModelArgument,
    inputs: options.InputsArgument = None,
    html: Annotated[
        Path | None, typer.Option(help="Write a page about its graph and, if it runs, its kernels.")
    ] = None,
    trace: Annotated[
        Path | None, typer.Option(help="Run the model, and write a Chrome trace for Perfetto.")
    ] = None,
    target: Annotated[
        str | None, typer.Option(help=f"Plan for a GPU that is not there: {', '.join(EXAMPLES)}.")
    ] = None,
    kernels_to: Annotated[
        Path | None,
        typer.Option(metavar="FOLDER", help="Write each kernel as a .cl file that compiles alone."),
    ] = None,
    dimensions: options.DimensionsOption = None,
    device: options.DeviceOption = None,
    precision: options.PrecisionOption = None,
    keep_float32: options.KeepOption = None,
    portable: options.PortableOption = False,
    as_json: options.JsonOption = False,
) -> None:
    """Describe a model, and list all that is unsupported.

    Only --html and --trace run it. Inputs not given are made up.
    """
    if html and trace and html.resolve() == trace.resolve():
        raise InputError(f"--html and --trace both name {html}")
    if target and (html or trace or device):
        raise InputError(
            "--target only plans, so it goes with none of --html, --trace and --device"
        )
    absent = AbsentDevice(target_named(target)) if target else None
    inputs, sizes = inputs or [], options.dimensions(dimensions)
    facts: dict[str, Any] = survey(source) | {"unchecked": None}
    if not facts["unsupported"]:
        facts |= _trace_graph(source, inputs, sizes)
    if not as_json:
        _print(facts)
    if absent or kernels_to:
        absent = absent or AbsentDevice(select_device(device).target)
        plan = load(source, **options.for_load(absent, precision, portable, keep_float32))
        facts["target"] = planned(plan, example_feed(plan, inputs, sizes), kernels_to)
        if not as_json:
            print_plan(facts["target"])
    if html or trace:
        given: list[str | Path] = [*inputs, *image_paths(inputs)]
        model, profiles = None, []
        chosen = options.for_load(device, precision, portable, keep_float32)
        if trace or not facts["unsupported"]:
            model = load(source, **chosen, profile=True)
            for output in (html, trace):
                check_spares_inputs(output, model, given)
            profiles = _profiles(model, example_feed(model, inputs, sizes))
        if html:
            graph = outline(source, facts["unsupported"])
            check_spares_inputs(html, None, [*graph.files, *given])
            title = source if source.startswith("hf://") else Path(source).name
            _write(html, page_of_file(title, facts, graph, model, profiles), as_json)
        if trace and model:
            _write(trace, json.dumps(report.chrome_trace(model)), as_json)
    if as_json:
        print_json(facts)


def _profiles(model: Model, feed: Mapping[str, Any]) -> list[Records]:
    model.run(feed)
    profiles: list[Records] = []
    for _ in range(_PROFILED_RUNS if model.device.kind != "reference" else 0):
        model.run(feed)
        profiles.append(model.profile())
    return profiles


def _trace_graph(source: str, inputs: Sequence[str], sizes: Mapping[str, int]) -> dict[str, Any]:
    """Some refusals depend on types and shapes, and so show only once those are worked out."""
    model = load(source, device="reference")
    if not model.has_plain_inputs:
        return {"unchecked": "With sequences, strings, maps or images, only a run can tell."}
    try:
        model.prepare({name: x.shape for name, x in example_feed(model, inputs, sizes).items()})
    except UnsupportedError as error:
        return {"unsupported": [str(error)]}
    except Error as error:
        return {"unchecked": f"{error}\nGive real inputs, or their sizes with --dim."}
    return {}


def _write(path: Path, text: str, is_quiet: bool) -> None:
    with replacing(path) as file:
        file.write(text.encode(errors="replace"))
    if not is_quiet:
        print(f"Wrote {printable(str(path))}")


def _print(facts: Mapping[str, Any]) -> None:
    opsets = ", ".join(f"{domain} {version}" for domain, version in facts["opsets"].items())
    notes = [(f"metadata {k}", textwrap.shorten(v, 70)) for k, v in facts["metadata"].items()]
    print_facts([("producer", facts["producer"] or "unknown"), ("opsets", opsets), *notes])
    for title in ("input", "output"):
        print()
        print_table(
            (title, "type", "shape"),
            ((x["name"], x["type"], _shape(x["shape"])) for x in facts[f"{title}s"]),
        )
    print()
    weights = facts["weights"]
    if len(weights) > 1:
        weights = weights | {"all": sum(weights.values(), Counter())}
    print_table(
        ("weights", "tensors", "elements", "size"),
        (
            (name, f"{x['tensors']:,}", f"{x['elements']:,}", format_bytes(x["bytes"]))
            for name, x in weights.items()
        ),
    )
    counts = ", ".join(f"{count:,} {printable(name)}" for name, count in facts["operators"].items())
    print(f"\n{sum(facts['operators'].values()):,} nodes: {counts}\n")
    for problem in facts["unsupported"]:
        print(f"Unsupported: {printable(problem)}")
    if facts["unchecked"]:
        print("Every operator is supported, but the graph was not checked to its end:")
        print(*map(printable, facts["unchecked"].split("\n")), sep="\n")
    elif not facts["unsupported"]:
        print("Everything in it is supported.")


def _shape(shape: Sequence[int | str | None]) -> str:
    return f"[{', '.join('?' if size is None else str(size) for size in shape)}]"
