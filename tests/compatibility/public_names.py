"""The names that the manual shows, with their parameters, and the command's flags.

    python -m tests.compatibility.public_names [anydnn.NAME ...]

records those that today's manual shows, and any that are given. It removes none.
"""

import ast
import inspect
import pkgutil
import re
import sys
from functools import cache

import typer

import anydnn
from anydnn.cli import app
from tests.support import FIXTURES, ROOT
from tests.support.toy_decoders import toy_decoder
from tests.support.train_helpers import batch_of, perceptron

RECORD = FIXTURES / "public-names.txt"
CALLED_IN_THE_MANUAL = {
    "anydnn": "anydnn",
    "generator": "anydnn.Generator",
    "ops": "anydnn.ops",
    "model": "anydnn.Model",
    "network": "anydnn.Network",
    "session": "anydnn.InferenceSession",
    "t": "anydnn.Topology",
    "trainer": "anydnn.Trainer",
}
# Classes that a program gives no arguments.
BY_NAME_ALONE = {"Device", "DeviceArray", "Model", "Ranks", "Value"}
BY_NAME_ALONE |= {"ExecutionMode", "GraphOptimizationLevel", "RunOptions", "SessionOptions"}


@cache
def _objects():
    """Members are looked up on objects, as a program does, so it is free which class has them."""
    model, t, feed = anydnn.load(perceptron()), anydnn.Topology(), {"x": batch_of(2)[0]}
    t.output("y", value := t.input("x", (2, 5)) + 1)
    network, trainer = anydnn.Network(t), anydnn.Trainer(model)
    return {
        "anydnn.Device": model.device,
        "anydnn.DeviceArray": anydnn.to_device(feed["x"]),
        "anydnn.Generator": anydnn.Generator(toy_decoder("grouped")),
        "anydnn.InferenceSession": anydnn.InferenceSession(perceptron().SerializeToString()),
        "anydnn.Model": model,
        "anydnn.Model.inputs[0]": model.inputs[0],
        "anydnn.Model.stats": model.stats,
        "anydnn.Network": network,
        "anydnn.Network.submit[result]": network.submit(feed),
        "anydnn.Topology": t,
        "anydnn.Trainer": trainer,
        "anydnn.Trainer.progress": trainer.progress,
        "anydnn.Value": value,
        "anydnn.ops": anydnn.ops,  # Some ops have the name of their module.
    }


def find(name):
    owner, _, member = name.rpartition(".")
    return getattr(_objects()[owner], member) if owner in _objects() else pkgutil.resolve_name(name)


def describe(name):
    """Its line in the record."""
    item = find(name)
    if inspect.isclass(item) and issubclass(item, Exception):
        return f"{name} is a {', '.join(base.__name__ for base in item.__mro__[1:-2])}"
    if callable(item) and hasattr(item, "__name__") and item.__name__ not in BY_NAME_ALONE:
        parameters = inspect.signature(item).parameters.values()
        plain = [p.replace(annotation=p.empty) for p in parameters if p.name != "self"]
        return f"{name}{inspect.Signature(plain)}"
    return name


def name_in(line):
    return re.match(r"[^ (]+", line)[0]


def _promises(line):
    """What a caller relies on; and what a caller must give."""
    if "(" not in line:
        return set(re.findall(r"\w+", line)), set()
    given = ast.parse(f"def f{line[line.index('(') :]}: ...").body[0].args
    places = given.posonlyargs + given.args
    defaults = [None] * (len(places) - len(given.defaults)) + given.defaults + given.kw_defaults
    pairs = list(zip(places + given.kwonlyargs, defaults, strict=True))
    promises = {f"{p.arg} in place {place}" for place, p in enumerate(places)}
    promises |= {p.arg for p, _ in pairs} | {f"{p.arg}={ast.unparse(x)}" for p, x in pairs if x}
    promises |= {stars for stars, rest in (("*", given.vararg), ("**", given.kwarg)) if rest}
    return promises, {p.arg for p, default in pairs if not default}


def broken(recorded, present):
    """A new optional parameter breaks nothing."""
    (promised, was_needed), (kept, needed) = _promises(recorded), _promises(present)
    return sorted(promised - kept) + sorted(f"needs {name}" for name in needed - was_needed)


def flags():
    commands = typer.main.get_command(app).commands
    return [f"$ anydnn {key} {x}" for key in commands for p in commands[key].params for x in p.opts]


def shown_in(root):
    """The names in a manual's code and backquotes. How to extend anydnn is no part of it."""
    for page in [root / "README.md", *sorted(root.glob("docs/*.md"))]:
        text = "" if page.stem == "architecture" else page.read_text("utf-8")
        code = re.findall(r"^```python\n(.*?)^```", text, re.MULTILINE | re.DOTALL)
        code += re.findall(r"`([^`\n]+)`", text)
        for owner, rest in re.findall(r"(?<![\w./\"-])(\w+)\.(\w+)", "\n".join(code)):
            if owner in CALLED_IN_THE_MANUAL and f"{owner}.{rest}" != "model.onnx":
                yield f"{CALLED_IN_THE_MANUAL[owner]}.{rest}"
        if page.stem == "ops":
            yield from (f"anydnn.ops.{op}" for op in re.findall(r"^### (\w+)", text, re.MULTILINE))


def recorded():
    return RECORD.read_text("utf-8").splitlines()


if __name__ == "__main__":
    new = {*shown_in(ROOT), *sys.argv[1:]} - set(map(name_in, recorded()))
    lines = {*recorded(), *map(describe, new), *flags()}
    RECORD.write_text("".join(f"{line}\n" for line in sorted(lines)), "utf-8")
