"""Tries each operator in every version and type, and differentiates it.

`python -m tests.support.onnx_operator_table` writes what it finds to docs/operators.md.
"""

import random
from collections import defaultdict
from contextlib import suppress
from functools import cache

import numpy as np
import onnx
from onnx import TensorProto, defs, helper

import anydnn
from anydnn.onnx.reading.parsing import OLDEST_OPSET
from anydnn.onnx.registry import CONVERTERS, ML, ON_HOST
from tests.support import ROOT, onnx_examples, onnx_ml, onnx_suite
from tests.support.onnx_helpers import by_anydnn, with_gradient

PAGE = ROOT / "docs/operators.md"
GROUPS = {
    "floats": {"float16", "bfloat16", "float", "double"},
    "integers": {f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)},
    "signed": {f"int{bits}" for bits in (8, 16, 32, 64)},
}
PLAIN = {"bool", *GROUPS["floats"], *GROUPS["integers"]}
# Their examples make sense in their own types alone.
FIXED_TYPES = {"BitCast", "ImageDecoder", "Loop", "Scan"}
FIXED_TYPES |= {"CategoryMapper", "Imputer", "LabelEncoder", "OneHotEncoder"}
# Rounding makes these staircases, on which differences say nothing.
STAIRCASES = {"DynamicQuantizeMatMul", "DynamicQuantizeLinear"}
HEADING = """# ONNX operators

`python -m tests.support.onnx_operator_table` writes this page, and a test keeps it current.
A star marks an operator that runs as the standard's function body, and *host* one that runs on the
host.

| column | meaning |
|---|---|
| versions | The opsets in which the operator changed, from the one that holds in opset 7. |
| types | Those of its first input, or else of its output. Outside the standard, those tried. |
| gradient | The inputs that have one, by name or place, each checked against finite differences. |

| group | types |
|---|---|
| floats | float16, bfloat16, float32, float64 |
| integers, signed | 8 to 64 bits, with and without the unsigned ones |
| narrow | the 2- and 4-bit integers and 4- to 8-bit floats that the standard allows there |
"""


@cache
def schemas():
    """Each supported operator's versions, oldest first."""
    found = defaultdict(list)
    for schema in sorted(defs.get_all_schemas_with_history(), key=lambda s: s.since_version):
        key = schema.domain, schema.name
        if key in CONVERTERS or schema.has_function or schema.has_context_dependent_function:
            is_first = not schema.domain and schema.since_version <= OLDEST_OPSET
            found[key] = [schema] if is_first else [*found[key], schema]
    return {
        key: [s for s in versions if not s.deprecated] or versions
        for key, versions in found.items()
    }


def operators():
    return sorted(schemas().keys() | CONVERTERS.keys())


def key_of(model):
    return model.graph.node[0].domain, model.graph.node[0].op_type


@cache
def _examples():
    passing = (x for name, x in onnx_suite.cases().items() if not onnx_suite.expected_failure(name))
    found = defaultdict(list)
    for model, feed in [
        *((case.model, onnx_suite.feed_of(case)) for case in passing),
        *onnx_examples.CASES.values(),
        *(x for x in onnx_ml.CASES.values() if key_of(x[0])[0] and key_of(x[0])[1] != "ZipMap"),
    ]:
        if (
            len(model.graph.node) == 1
            and sum(np.size(x) for x in feed.values() if not isinstance(x, list)) < 20_000
        ):
            found[key_of(model)].append((model, feed))
    return found


def is_random(model, feed):
    return model.graph.node[0].op_type == "Dropout" and len(model.graph.node[0].input) == 3


@cache
def examples(key):
    """Models of this one node with their inputs, in a seeded order."""
    found = [case for case in _examples()[key] if not is_random(*case)]
    return random.Random(0).sample(found, len(found))


def rebuilt(model, feed, schema=None):
    """The model for these inputs. In an older schema, some of them may have to be attributes."""
    copy, feed = onnx.ModelProto.FromString(model.SerializeToString()), dict(feed)
    copy.ir_version = min(copy.ir_version, 13)
    graph, (node,) = copy.graph, copy.graph.node
    if schema:
        for entry in (entry for entry in copy.opset_import if entry.domain == node.domain):
            entry.version = max(schema.since_version, 0 if node.domain else OLDEST_OPSET)
        for name, formal in formals(schemas()[node.domain, node.op_type][-1], node).items():
            attribute = formal.name.removeprefix("constant_")
            if attribute in schema.attributes and np.size(feed.get(name, [])):
                node.attribute.append(helper.make_attribute(attribute, feed.pop(name).tolist()))
                node.input.remove(name)
                graph.input.remove(next(port for port in graph.input if port.name == name))
    for port in graph.input:
        if port.type.HasField("tensor_type"):
            port.type.tensor_type.elem_type = helper.np_dtype_to_tensor_dtype(feed[port.name].dtype)
    graph.ClearField("value_info")
    for port in graph.output:
        port.ClearField("type")
    with suppress(onnx.shape_inference.InferenceError):
        copy = onnx.shape_inference.infer_shapes(copy)
    inferred = {port.name: port for port in copy.graph.value_info}
    for port in copy.graph.output:
        port.MergeFrom(inferred.get(port.name, onnx.ValueInfoProto()))
    return copy, feed


def has_only_tensors(model):
    return all(port.type.HasField("tensor_type") for port in model.graph.input)


def formals(schema, node):
    """The schema's description of each of the node's inputs, by the input's name."""
    return {x: schema.inputs[min(n, len(schema.inputs) - 1)] for n, x in enumerate(node.input) if x}


def allowed_types(schema):
    kinds = (schema.inputs or schema.outputs)[0].types
    names = {kind.rpartition("(")[2].rstrip(")") for kind in kinds}
    return names - {"complex64", "complex128"}


@np.errstate(all="ignore")
def as_type(array, type_name):
    """Floats keep their values. Other types get small whole numbers."""
    if type_name not in GROUPS["floats"]:
        array = np.nan_to_num(np.ceil(abs(1.0 * array))).clip(0, 9)
    dtype = helper.tensor_dtype_to_np_dtype(TensorProto.DataType.Value(type_name.upper()))
    return np.asarray(np.asarray(array).astype(str) if type_name == "string" else array).astype(
        dtype
    )


def retyped(key, type_name):
    """An example whose first input, and each that must be like it, has this type, or None."""
    schema = schemas()[key][-1]
    for model, feed in examples(key) if schema.inputs and key[1] not in FIXED_TYPES else ():
        if any(a.name not in schema.attributes for a in model.graph.node[0].attribute):
            continue
        described = formals(schema, model.graph.node[0])
        alike = [x for x in described if described[x].type_str == schema.inputs[0].type_str]
        arrays = [feed.get(name) for name in alike]
        if (
            alike
            and has_only_tensors(model)
            and all(
                x is not None and x.dtype.kind in "biuf" and x.dtype.isbuiltin == 1 and x.size
                for x in arrays
            )
        ):
            return rebuilt(model, feed | {x: as_type(feed[x], type_name) for x in alike}, schema)
    return None


def first_type(model):
    codes = [tensor.data_type for tensor in model.graph.initializer if tensor.name == "x0"]
    code = codes[0] if codes else model.graph.input[0].type.tensor_type.elem_type
    return helper.tensor_dtype_to_np_dtype(code).name.replace("object", "string")


def types_of(key):
    def runs(type_name):
        example = retyped(key, type_name)
        try:
            return bool(example and by_anydnn(*example, "reference"))
        except anydnn.UnsupportedError:
            return False

    if key not in schemas():
        return ", ".join(sorted({first_type(model) for model, _ in examples(key)}))
    schema = schemas()[key][-1]
    is_given = key[1] in ON_HOST or key[1] == "Constant" or key[0] == ML
    kinds = {x for x in allowed_types(schema) if x in PLAIN or is_given or runs(x)}
    names = []
    for group, members in GROUPS.items():
        if members <= kinds:
            names, kinds = [*names, group], kinds - members
    spelled = {"float": "float32", "double": "float64"}
    names += sorted(spelled.get(kind, kind) for kind in kinds & {*PLAIN, "string"})
    return ", ".join(names + ["narrow"] * bool(kinds - {*PLAIN, "string"}))


def slopes(model, feed, dtype):
    """For each input that has a gradient, a slope by that and by central differences."""
    rng = np.random.default_rng(0)
    xs = [name for name, x in feed.items() if x.dtype in (np.float32, np.float64) and x.size]
    for x in xs:  # off ties and kinks
        shift = np.where(feed[x] == 0, 1, -feed[x]) * rng.uniform(0.01, 0.03, feed[x].shape)
        feed = feed | {x: np.asarray(np.where(np.isfinite(shift), feed[x] + shift, -9), dtype)}
    model, feed = rebuilt(model, feed)
    forward = anydnn.load(model, device="reference")
    name, y = next(iter(forward.run(feed).items()))
    if (
        not xs
        or getattr(y, "dtype", None) not in (np.float32, np.float64)
        or not np.isfinite(y).all()
    ):
        return {}
    weights, found = rng.standard_normal(y.shape).astype(y.dtype), {}
    gradients = by_anydnn(with_gradient(model, xs, weights), feed, "reference")[-len(xs) :]
    for x, gradient in zip(xs, gradients, strict=True):
        if gradient.any() and np.isfinite(feed[x]).all():
            # Along the gradient's signs, so that the terms do not cancel.
            step = (
                rng.uniform(0.5, 1, gradient.shape) * abs(feed[x]) * np.where(gradient < 0, -1, 1)
            )
            step *= 1e-5 if y.dtype == dtype == np.float64 else 2e-3
            ends = [np.asarray(feed[x] + side * step, dtype) for side in (1, -1)]
            above, below = (forward.run(feed | {x: end})[name].astype(float) for end in ends)
            found[x] = (gradient * (ends[0] - ends[1])).sum(), ((above - below) * weights).sum()
    return found


@cache
@np.errstate(all="ignore")
def gradients_of(key):
    """The pairs of slopes for each input that has a gradient. None if nothing was tried."""
    if key[1] in STAIRCASES:
        return {}
    schema = schemas().get(key, [None])[-1]
    kinds = allowed_types(schema) if schema else set()
    chosen = {tuple(map(bool, m.graph.node[0].input)): (m, f) for m, f in examples(key)}
    chosen = [*chosen.values(), *examples(key)[:3], "float" in kinds and retyped(key, "float")]
    chosen += [case for case in onnx_examples.CASES.values() if key_of(case[0]) == key]
    chosen = [example for example in chosen if example and has_only_tensors(example[0])]
    found = defaultdict(list)
    for model, feed in chosen:
        node = model.graph.node[0]
        try:
            pairs = slopes(model, feed, np.float64 if "double" in kinds else np.float32)
        except anydnn.Error:  # one of its inputs can only be float32
            pairs = slopes(model, feed, np.float32)
        for name, pair in pairs.items():
            place = min(list(node.input).index(name), len(schema.inputs) - 1 if schema else 99)
            found[place, schema.inputs[place].name if schema else f"#{place + 1}"].append(pair)
    return {label: pairs for (_, label), pairs in sorted(found.items())} if chosen else None


def page():
    lines, previous = [HEADING.rstrip()], None
    for key in operators():
        domain, name = key
        if domain != previous:
            lines += ["", f"## {domain or 'The default domain'}", ""]
            lines += ["| operator | versions | types | gradient |", "|---|---|---|---|"]
        versions = ", ".join(str(s.since_version) for s in schemas().get(key, [])) or "1"
        mark = " (host)" if name in ON_HOST else "" if key in CONVERTERS else "\\*"
        gradient = "not tried" if gradients_of(key) is None else ", ".join(gradients_of(key))
        lines.append(f"| {name}{mark} | {versions} | {types_of(key)} | {gradient} |")
        previous = domain
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
