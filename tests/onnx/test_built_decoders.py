"""Decoders as onnxruntime-genai's builder writes them for each provider, beside onnxruntime."""

import json

import numpy as np
import onnx
import pytest

import anydnn
from tests.support.built_decoders import SHORT_CONTEXT, VOCABULARY, WINDOW, built_decoder
from tests.support.onnx_helpers import onnxruntime_session, relative_error

ARCHITECTURES = "qwen3", "gemma3", "phi3", "phi3_long", "gpt_oss"
TOKENS = np.random.default_rng(0).integers(3, VOCABULARY, (3, 2 * SHORT_CONTEXT))
# Each sample's prompt, then the lengths of the steps that all take. Windows fill at either stage.
ALONE = [WINDOW - 3], [1] * 5 + [WINDOW + 2] + [1] * 2
RAGGED = [WINDOW + 3, 2, WINDOW - 1], [1] * WINDOW


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("decoders")


def empty_caches(folder, batch):
    decoder = json.loads((folder / "genai_config.json").read_text("utf-8"))["model"]["decoder"]
    caches = {}
    for port in onnx.load(folder / "model.onnx", load_external_data=False).graph.input:
        if port.name.startswith("past"):
            kind = port.type.tensor_type
            held = {"past_sliding_length": WINDOW, "past_sequence_length": 0}
            free = {"batch_size": batch, "kv_cache_dim": decoder["head_size"], **held}
            shape = [dim.dim_value or free[dim.dim_param] for dim in kind.shape.dim]
            caches[port.name] = np.zeros(
                shape, onnx.helper.tensor_dtype_to_np_dtype(kind.elem_type)
            )
    return caches


def logits_of(run, folder, prompts, steps):
    """The logits of each step's real tokens. `run` takes a feed and gives outputs by name."""
    ports = onnx.load(folder / "model.onnx", load_external_data=False).graph.input
    caches, ends, logits = empty_caches(folder, len(prompts)), np.zeros(len(prompts), int), []
    for counts in [np.array(prompts), *(np.full(len(prompts), n) for n in steps)]:
        places, ends = ends[:, None] + np.arange(counts.max()), ends + counts
        feed = {
            "input_ids": np.take_along_axis(TOKENS[: len(prompts)], places, 1),
            "attention_mask": (np.arange(ends.max()) < ends[:, None]).astype(np.int64),
            "position_ids": places,
            **caches,
        }
        results = run({port.name: feed[port.name] for port in ports})
        caches = {name: results["present" + name[name.index(".") :]] for name in caches}
        logits.append(np.asarray(results["logits"])[places < ends[:, None]].astype(np.float32))
    return logits


def by_onnxruntime(folder, schedule):
    """Its products are kept in float32, as ours are: the file would allow 8-bit activations."""
    model = onnx.load(folder / "model.onnx")
    for attribute in (a for node in model.graph.node for a in node.attribute):
        if attribute.name == "accuracy_level":
            attribute.i = 1
    session, names = onnxruntime_session(model), [port.name for port in model.graph.output]
    return logits_of(
        lambda feed: dict(zip(names, session.run(None, feed), strict=True)), folder, *schedule
    )


def for_onnxruntime(root, architecture, precision):
    """With whole caches, since it refuses a ragged prompt in a cache that holds only a window."""
    return built_decoder(root, architecture, precision, windowed_kv_cache=False)


def worst_error(folder, oracle, device, schedules=(ALONE, RAGGED)):
    model = anydnn.load(folder / "model.onnx", device=device)
    if device != "reference":
        model.runner.programs.declare({})  # one program for every size
    worst = max(
        relative_error(mine, theirs)
        for schedule in schedules
        for mine, theirs in zip(
            logits_of(model.run, folder, *schedule), by_onnxruntime(oracle, schedule), strict=True
        )
    )
    print(f"{folder.name}: {worst:.1e}")
    return worst


@pytest.mark.peers
@pytest.mark.parametrize("precision", ["fp32", "int4"])
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_on_the_reference_device(architecture, precision, root):
    folder = built_decoder(root, architecture, precision)
    assert worst_error(folder, for_onnxruntime(root, architecture, precision), "reference") < 1e-5


@pytest.mark.large
@pytest.mark.parametrize("precision", ["fp32", "int4"])
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_on_opencl(architecture, precision, root, device):
    folder = built_decoder(root, architecture, precision)
    assert worst_error(folder, for_onnxruntime(root, architecture, precision), device) < 1e-5
