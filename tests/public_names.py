"""The public names and their parameters. `python -m tests.public_names` records the new ones."""

import inspect
from enum import EnumType
from pathlib import Path

import typer

import anydnn
import anydnn.onnx.backend
from anydnn.cli import app
from anydnn.network.options import Options

RECORD = Path(__file__).parent / "fixtures" / "public-names.txt"
MODULES = (anydnn, anydnn.ops, anydnn.train, anydnn.images, anydnn.report, anydnn.onnx)


def _facts_of(name, item):
    """Each is a promise of its own, so a new optional parameter breaks none."""
    yield name
    if inspect.isclass(item) and issubclass(item, Exception):
        yield from (f"{name} is a {base.__name__}" for base in item.__mro__[1:-3])
    elif isinstance(item, EnumType):
        yield from (f"{name}.{member.name} = {member.value}" for member in item)
    elif callable(item) and (not inspect.isclass(item) or inspect.isfunction(item.__init__)):
        parameters = [p for p in inspect.signature(item).parameters.values() if p.name != "self"]
        is_variable = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
        needed = [p for p in parameters if p.default is p.empty and p.kind not in is_variable]
        yield f"{name} needs {len(needed)}"
        for place, parameter in enumerate(parameters):
            where = "keyword" if parameter.kind >= parameter.KEYWORD_ONLY else place
            yield f"{name} takes {where}: {parameter.replace(annotation=parameter.empty)}"


def facts():
    for module in MODULES:
        for key in module.__all__:
            name, item = f"{module.__name__}.{key}", getattr(module, key)
            yield from _facts_of(name, item)
            for attribute, member in inspect.getmembers(item) if inspect.isclass(item) else ():
                is_ours = isinstance(member, property) or inspect.isfunction(member)
                if is_ours and not attribute.startswith("_"):
                    yield from _facts_of(f"{name}.{attribute}", member)
    for key in ("prepare", "run_model", "run_node", "supports_device"):
        yield from _facts_of(f"anydnn.onnx.backend.{key}", getattr(anydnn.onnx.backend, key))
    yield from (f"option {key}={value!r}" for key, value in vars(Options()).items())
    for key, command in typer.main.get_command(app).commands.items():
        yield from (f"anydnn {key} {flag}" for option in command.params for flag in option.opts)


if __name__ == "__main__":
    known = RECORD.read_text().splitlines() if RECORD.exists() else []
    RECORD.write_text("".join(f"{line}\n" for line in dict.fromkeys([*known, *facts()])))
