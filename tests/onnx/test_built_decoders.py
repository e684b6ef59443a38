"""Decoders as onnxruntime-genai's builder writes them for each provider, beside onnxruntime."""

import itertools
import json

import numpy as np
import onnx
import pytest
from onnx import TensorProto, numpy_helper

import anydnn
from tests.support.built_decoders import SHORT_CONTEXT, VOCABULARY, WINDOW, built_decoder
from tests.support.onnx_helpers import onnxruntime_session, relative_error

ARCHITECTURES = "qwen3", "gemma3", "phi3", "phi3_long", "gpt_oss", "lfm2_moe", "qwen3_5_moe"
HALVES = TensorProto.FLOAT16, TensorProto.BFLOAT16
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
        if any(len(port.type.tensor_type.shape.dim) == 3 for port in ports if "_ids" in port.name):
            feed["position_ids"] = np.stack([places, places // 2, places % 3])  # as in an image
        results = run({port.name: feed[port.name] for port in ports})
        caches = {name: results["present" + name[name.index(".") :]] for name in caches}
        logits.append(np.asarray(results["logits"])[places < ends[:, None]].astype(np.float32))
    return logits


def in_float32(graph):
    """Widens all of a graph's 16-bit floats, and keeps its products from 8-bit activations."""
    attributes = [attribute for node in graph.node for attribute in node.attribute]
    for tensor in (*graph.initializer, *(x.t for x in attributes)):
        if tensor.data_type in HALVES:
            wide = numpy_helper.to_array(tensor).astype(np.float32)
            tensor.CopyFrom(numpy_helper.from_array(wide, tensor.name))
    for port in (*graph.input, *graph.output, *graph.value_info):
        if port.type.tensor_type.elem_type in HALVES:
            port.type.tensor_type.elem_type = TensorProto.FLOAT
    for attribute in attributes:
        if attribute.name == "accuracy_level" or (attribute.name == "to" and attribute.i in HALVES):
            attribute.i = TensorProto.FLOAT
        if attribute.HasField("g"):
            in_float32(attribute.g)


def by_onnxruntime(folder, schedule):
    model = onnx.load(folder / "model.onnx")
    in_float32(model.graph)
    session, names = onnxruntime_session(model), [port.name for port in model.graph.output]

    def run(feed):
        wide = {n: x.astype(np.float32) if n.startswith("past") else x for n, x in feed.items()}
        return dict(zip(names, session.run(None, wide), strict=True))

    return logits_of(run, folder, *schedule)


def errors(folder, oracle, device, schedules=(ALONE, RAGGED), ties=0):
    """The logits' relative error in the worst step, and over all tokens but the worst `ties`."""
    model = anydnn.load(folder / "model.onnx", device=device)
    if device != "reference":
        model.runner.programs.declare({})  # one program for every size
    mine = [x for schedule in schedules for x in logits_of(model.run, folder, *schedule)]
    theirs = [x for schedule in schedules for x in by_onnxruntime(oracle, schedule)]
    worst = max(map(relative_error, mine, theirs))
    mine, theirs = np.concatenate(mine), np.concatenate(theirs)
    kept = np.argsort(-np.nan_to_num(mine - theirs).var(1))[ties:]
    overall = relative_error(mine[kept], theirs[kept])
    print(f"{folder.name}: {worst:.1e} at worst, {overall:.1e} in all")
    return worst, overall


def check_file_for_a_cpu(root, architecture, precision, device):
    """onnxruntime gets whole caches, since it refuses a ragged prompt in a window's cache."""
    folder = built_decoder(root, architecture, precision)
    oracle = built_decoder(root, architecture, precision, windowed_kv_cache=False)
    worst, _ = errors(folder, oracle, device)
    assert worst < 1e-5


def combinations(*in_ci):
    """Each architecture in each precision. All but those named are large."""
    return [
        pytest.param(*kind, marks=pytest.mark.peers if kind in in_ci else pytest.mark.large)
        for kind in itertools.product(ARCHITECTURES, ["fp32", "int4"])
    ]


@pytest.mark.parametrize(
    ("architecture", "precision"),
    combinations(
        ("gemma3", "int4"), ("phi3_long", "fp32"), ("gpt_oss", "int4"), ("qwen3_5_moe", "fp32")
    ),
)
def test_on_the_reference_device(architecture, precision, root):
    check_file_for_a_cpu(root, architecture, precision, "reference")


@pytest.mark.parametrize(("architecture", "precision"), combinations(("gpt_oss", "fp32")))
def test_on_opencl(architecture, precision, root, device):
    check_file_for_a_cpu(root, architecture, precision, device)


# For two of gpt-oss's 66 tokens, two experts score within a rounding of 16 bits of each other.
TIES = 2
FOR_GPUS = {
    "norms within attention": ("qwen3", "fp16", "cuda", {}),
    "rotation outside attention": ("gemma3", "int4", "dml", {}),
    "bfloat16": ("gemma3", "bf16", "cuda", {}),
    "a length from the data": ("phi3", "int4", "webgpu", {"enable_webgpu_graph": True}),
    "weights for sm_80": ("phi3", "int4", "cuda", {"matmulnbits_weights_prepacked": 1}),
    "weights for sm_90": (
        "phi3",
        "int8",
        "cuda",
        {"matmulnbits_weights_prepacked": 2, "block_size": 64},
    ),
    "angles that an If chooses": ("phi3_long", "fp16", "cuda", {}),
    "two kinds of angles in one table": ("phi3_long", "fp16", "dml", {}),
    "experts for WebGPU": ("gpt_oss", "int4", "webgpu", {}),
    "experts for CUTLASS": ("gpt_oss", "int4", "cuda", {}),
}


@pytest.mark.large
@pytest.mark.parametrize("name", FOR_GPUS)
def test_files_for_gpus(name, root, device):
    """onnxruntime's CPU provider gets the same weights in the forms that it has, and in float32."""
    *kind, options = FOR_GPUS[name]
    plain = {"windowed_kv_cache": False, "fuse_qk_norm_gqa": False, "qmoe_weights_prepacked": 0}
    plain |= {key: options[key] for key in options.keys() & {"block_size"}}
    folders = built_decoder(root, *kind, **options), built_decoder(root, *kind, **plain)
    _, overall = errors(*folders, device, ties=TIES * ("gpt_oss" in kind))
    assert overall < (3e-2 if "bf16" in kind else 5e-3)


@pytest.mark.large
def test_experts_of_4_bit_floats(root, device):
    """They hold the checkpoint's experts exactly, and nothing else is quantised here."""
    options = {"moe_quant_type": "mxfp4", "op_types_to_quantize": "none"}
    folder = built_decoder(root, "gpt_oss", "int4", "cuda", **options)
    assert "QMoE" in {node.op_type for node in onnx.load(folder / "model.onnx").graph.node}
    oracle = built_decoder(root, "gpt_oss", "fp16", "cuda", windowed_kv_cache=False)
    _, overall = errors(folder, oracle, device, ties=TIES)
    assert overall < 5e-3


@pytest.mark.large
def test_a_file_with_multi_head_attention(root, device):
    """Its mask is right only for one prompt and then single tokens."""
    folder = built_decoder(root, "llama", "fp16")
    _, overall = errors(folder, folder, device, [([5], [1, 1])])
    assert overall < 5e-3
