"""Writes docs/ops.md from the ops' signatures and docstrings: `python docs/write_ops.py`."""

import inspect
import re
import textwrap
from pathlib import Path

from anydnn import ops

PAGE = Path(__file__).with_name("ops.md")

HEADER = """\
<!-- Written by docs/write_ops.py from the docstrings. Edit those, and run it again. -->
# Ops

`from anydnn import ops`. Operands are graph values, arrays or numbers. Every op takes `name=`, and
all but the branches and `loop` take `output_dtype=`, `output_format=` and `output_padding=` for
their first result. [networks.md](networks.md) has the rules that they share, and
[cldnn.md](cldnn.md) maps clDNN's primitives to them.
"""

# Each heading, with the modules whose ops stand under it.
SECTIONS = {
    "Convolution and products": "convolution deconvolution linear contraction attention",
    "Pooling and resampling": "pooling unpooling resampling",
    "Normalisation and scaling": "normalization sample_norms scaling",
    "Activations": "activations named_activations",
    "Element by element": "operators elementwise eltwise",
    "Reductions and sorting": "reductions sorting",
    "Shapes and layouts": "shapes borders reordering",
    "Indexing": "indexing filtering",
    "Recurrence and branches": "lstm control branching",
    "Detection": "ssd proposals regions yolo detection",
    "Training": "losses backward optimizers random",
    "Quantisation": "quantized",
    "Your own kernels": "custom",
}
# Those that stand behind Python's operators, but belong elsewhere.
MOVED = {"matmul": "linear", "reshape": "shapes", "transpose": "shapes"}


def section_of(name):
    module = MOVED.get(name, getattr(ops, name).__module__.rpartition(".")[2])
    return next((title for title, held in SECTIONS.items() if module in held.split()), "Other")


def call_of(name):
    """The signature without its types, and the fields of a named result."""
    op = getattr(ops, name)
    function = getattr(op, "body", op)
    signature = inspect.signature(function)
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in signature.parameters.values()
        if parameter.name != "name"
    ]
    result = function.__globals__.get(signature.return_annotation)
    fields = f" -> {', '.join(result._fields)}" if hasattr(result, "_fields") else ""
    return f"{name}{inspect.Signature(parameters)}{fields}".replace("'", '"')


def prose(text):
    """Outside code spans, the signs of a formula must not be read as emphasis or as tags."""
    parts = re.split("(`.*?`)", text, flags=re.DOTALL)
    parts[::2] = (re.sub(r"([*<|])", r"\\\1", part) for part in parts[::2])
    return "".join(parts)


def entry(name):
    call = textwrap.fill(call_of(name), 100, subsequent_indent="    ", break_on_hyphens=False)
    return f"### {name}\n\n```text\n{call}\n```\n\n{prose(inspect.getdoc(getattr(ops, name)))}\n"


def page():
    sections = {title: [] for title in [*SECTIONS, "Other"]}
    for name in ops.__all__:
        sections[section_of(name)].append(name)
    sections = {title: names for title, names in sections.items() if names}
    index = ["| family | ops |", "|---|---|"]
    for title, names in sections.items():
        index.append(f"| {title} | {', '.join(f'[{name}](#{name})' for name in names)} |")
    parts = [HEADER, "\n".join(index) + "\n"]
    for title, names in sections.items():
        parts += [f"## {title}\n", *map(entry, names)]
    return "\n".join(parts)


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8", newline="\n")
