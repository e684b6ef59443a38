"""Loads and runs damaged copies of good models, under a cap on time and memory.

    python -m tests.support.onnx_mutations FIRST_SEED COUNT DEVICE

It prints each seed that ends in anything but a result or one of anydnn's own errors.
"""

import faulthandler
import os
import random
import resource
import signal
import sys
import tempfile
import traceback
import warnings
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper

import anydnn
from tests.support import onnx_examples, onnx_suite

SECONDS = 20
BYTES = 1 << 30

INTEGERS = [
    -(2**63),
    -(2**31),
    -7,
    -2,
    -1,
    0,
    1,
    2,
    3,
    7,
    16,
    33,
    1000,
    10**6,
    2**31,
    2**40,
    2**63 - 1,
]
FLOATS = [0.0, -1.0, 1e-40, 0.5, 1e6, 3e38, float("inf"), float("nan")]
TEXTS = ["", "../x", "/", "a\0b", '"; */ #error', "{0}%s", "é" * 300, "-1", "location"]
STRUCTURED = {"If", "Loop", "Scan", "SequenceMap"}


def originals():
    """Good models with their inputs, in groups: a rare operator is drawn as often as any."""
    groups = {}
    for name, case in onnx_suite.cases().items():
        feed = onnx_suite.feed_of(case)
        if sum(getattr(x, "size", 0) for x in feed.values()) < 5000:
            operators = [node.op_type for node in case.model.graph.node]
            is_structured = STRUCTURED.intersection(operators) and "expanded" not in name
            group = (
                name
                if is_structured
                else operators[0]
                if len(operators) == 1
                else len(operators) % 20
            )
            groups.setdefault(group, []).append((case.model, feed))
    return [*groups.values(), *([case] for case in onnx_examples.CASES.values())]


def messages_in(message):
    yield message
    for field, content in message.ListFields():
        if field.message_type:
            for child in content if field.is_repeated else [content]:
                yield from messages_in(child)


def change_a_field(model, rng):
    kinds = {}
    for message in messages_in(model):
        kinds.setdefault(type(message), []).append(message)
    favoured = [
        kinds[kind]
        for kind in (onnx.AttributeProto, onnx.NodeProto, onnx.TensorProto)
        if kind in kinds
    ]
    message = rng.choice(rng.choice([*kinds.values(), *favoured * 3]))
    fields = [field for field, _ in message.ListFields()]
    field = rng.choice(fields if fields and rng.random() < 0.9 else message.DESCRIPTOR.fields)
    content = getattr(message, field.name)
    names = [name for node in kinds.get(onnx.NodeProto, []) for name in (*node.input, *node.output)]
    texts = rng.choice([TEXTS, names or TEXTS])
    if field.name == "op_type":
        texts = sorted(schema.name for schema in onnx.defs.get_all_schemas())
    choices = {
        field.TYPE_STRING: texts,
        field.TYPE_BYTES: [text.encode() for text in texts],
        field.TYPE_FLOAT: FLOATS,
        field.TYPE_DOUBLE: FLOATS,
    }.get(field.type, rng.choice([INTEGERS, range(30)]))
    if field.is_repeated and content and (field.message_type or rng.random() < 0.3):
        place = rng.randrange(len(content))
        content.append(content[place]) if rng.random() < 0.5 else content.pop(place)
    elif field.message_type:
        message.ClearField(field.name)
    elif field.is_repeated and content:
        content[rng.randrange(len(content))] = rng.choice(choices)
    elif field.is_repeated:
        content.append(rng.choice(choices))
    else:
        setattr(message, field.name, rng.choice(choices))


def change_a_number(model, rng):
    """In a small tensor, which is likely to be a shape, an axis or a count."""
    tensors = [m for m in messages_in(model) if isinstance(m, onnx.TensorProto)]
    tensor = rng.choice([t for t in tensors if t.ByteSize() < 100] or tensors)
    array = numpy_helper.to_array(tensor).copy()
    numbers = FLOATS if array.dtype.kind == "f" else INTEGERS
    array.flat[rng.randrange(array.size)] = np.array(rng.choice(numbers)).astype(array.dtype)
    tensor.CopyFrom(numpy_helper.from_array(array, tensor.name))


def change_bytes(contents, rng):
    place = rng.randrange(min(len(contents), rng.choice([300, len(contents)])))
    kept = rng.choice([place + 1] * 5 + [place, place + 4, len(contents)])
    return contents[:place] + rng.randbytes(rng.choice([1] * 5 + [0, 4])) + contents[kept:]


def damaged(groups, seed, folder):
    """The path of a damaged model, and inputs that suited the good one."""
    rng = random.Random(seed)
    original, feed = rng.choice(rng.choice(groups))
    model, feed = onnx.ModelProto.FromString(original.SerializeToString()), dict(feed)
    for port in list(model.graph.input):
        if port.type.HasField("tensor_type") and rng.random() < 0.6:
            model.graph.initializer.append(numpy_helper.from_array(feed.pop(port.name), port.name))
            model.graph.input.remove(port)
    path = folder / "model.onnx"
    if rng.random() < 0.1:
        (folder / "data").unlink(missing_ok=True)
        onnx.save(model, path, save_as_external_data=True, location="data", size_threshold=0)
    changes = rng.choice(
        [[change_a_field] * rng.randint(1, 3), [change_a_field], [change_a_number], []]
    )
    before = model.SerializeToString()
    for change in changes:
        try:
            change(model, rng)
        except Exception:
            continue  # protobuf refuses the number, or there is nothing to change
    contents = model.SerializeToString()
    path.write_bytes(change_bytes(contents, rng) if contents == before else contents)
    return path, feed


class TookTooLong(BaseException):
    pass


def give_up(*_):
    raise TookTooLong


def main(first, count, device):
    faulthandler.enable()
    warnings.simplefilter("ignore")
    groups, outcomes = originals(), Counter()
    if device == "reference":  # Drivers reserve far more than they use.
        pages = int(Path("/proc/self/statm").read_text().split()[0])
        resource.setrlimit(resource.RLIMIT_AS, (pages * os.sysconf("SC_PAGESIZE") + BYTES, -1))
    signal.signal(signal.SIGPROF, give_up)
    with tempfile.TemporaryDirectory() as folder:
        for seed in range(int(first), int(first) + int(count)):
            path, feed = damaged(groups, seed, Path(folder))
            signal.setitimer(signal.ITIMER_PROF, SECONDS)
            try:
                anydnn.load(path, device=device).run(feed)
                outcomes["ran"] += 1
            except anydnn.Error as error:
                kind = next(k for k in type(error).__mro__ if k.__module__ == "anydnn.errors")
                outcomes[kind.__name__] += 1
            except (Exception, TookTooLong):
                outcomes["failed"] += 1
                print(f"seed {seed}:", traceback.format_exc(-4), flush=True)
            signal.setitimer(signal.ITIMER_PROF, 0)
    print(dict(outcomes))
    return bool(outcomes["failed"] or outcomes["DeviceError"])


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
