"""Decoders as onnxruntime-genai's builder writes them for each provider, beside onnxruntime."""

import itertools
import json

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

import anydnn
from tests.support.built_decoders import SHORT_CONTEXT, VOCABULARY, WINDOW, built_decoder
from tests.support.onnx_helpers import onnxruntime_session, relative_error

ARCHITECTURES = "qwen3", "gemma3", "phi3", "phi3_long", "gpt_oss", "lfm2_moe", "qwen3_5_moe"
HALVES = TensorProto.FLOAT16, TensorProto.BFLOAT16
SCORES = "scores of "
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
    """The logits of each step's real tokens, and their experts' scores if those are shown.

    `run` takes a feed and gives outputs by name.
    """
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
        scores = [x.reshape(*places.shape, -1) for n, x in results.items() if n.startswith(SCORES)]
        both = np.concatenate([np.asarray(results["logits"], np.float32), *scores], -1)
        logits.append(both[places < ends[:, None]])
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


def round_as_declared(graph, types):
    """Rounds each result that had 16 bits, as a runtime does that stores every node's."""
    nodes = []
    for node in graph.node:
        nodes.append(node)
        for place, name in enumerate(node.output):
            if types.get(name) in HALVES:
                node.output[place] = wide = f"{name} wide"
                nodes.append(helper.make_node("Cast", [wide], [f"{name} half"], to=types[name]))
                nodes.append(helper.make_node("Cast", [f"{name} half"], [name], to=1))
    graph.CopyFrom(helper.make_graph(nodes, "g", graph.input, graph.output, graph.initializer))


def show_scores(graph):
    """Makes outputs of the routers' scores, and gives the nodes of experts by their names."""
    experts = (node for node in graph.node if node.op_type in ("MoE", "QMoE"))
    routed = {f"{SCORES}{layer}": node for layer, node in enumerate(experts)}
    for name, node in routed.items():
        graph.node.append(helper.make_node("Cast", [node.input[1]], [name], to=1))
        graph.output.append(helper.make_tensor_value_info(name, 1, None))
    return routed


def by_onnxruntime(folder, schedules, steps=None, rounds=False):
    """With our `steps`, each token goes to the experts that we chose, so that no tie matters."""
    graph = (model := onnx.load(folder / "model.onnx")).graph
    types = {x.name: x.type.tensor_type.elem_type for x in (*graph.value_info, *graph.output)}
    routed, steps = show_scores(graph) if steps else {}, iter(steps or ())
    for name, node in routed.items():
        graph.input.append(helper.make_tensor_value_info(f"{name} hidden", 1, None))
        graph.node.append(helper.make_node("Add", [name, f"{name} hidden"], [f"{name} chosen"]))
        node.input[1] = f"{name} chosen"
    in_float32(graph)
    if rounds:
        round_as_declared(graph, types)
    session, names = onnxruntime_session(model), [port.name for port in graph.output]

    def run(feed):
        wide = {n: x.astype(np.float32) if n.startswith("past") else x for n, x in feed.items()}
        ours = next(steps, None)
        for name, node in routed.items():
            ranks = ours[name].argsort(kind="stable").argsort()
            is_chosen = ranks >= ranks.shape[1] - helper.get_node_attr_value(node, "k")
            wide[f"{name} hidden"] = np.where(is_chosen, 0, -1e4).astype(np.float32)
        return dict(zip(names, session.run(None, wide), strict=True))

    return [x for schedule in schedules for x in logits_of(run, folder, *schedule)]


def loaded(source, device):
    model = anydnn.load(source, device=device)
    if device != "reference":
        model.runner.programs.declare({})  # one program for every size
    return model


def check_file_for_a_cpu(root, architecture, precision, device):
    """onnxruntime gets whole caches, since it refuses a ragged prompt in a window's cache."""
    folder = built_decoder(root, architecture, precision)
    oracle = built_decoder(root, architecture, precision, windowed_kv_cache=False)
    run = loaded(folder / "model.onnx", device).run
    mine = [x for schedule in (ALONE, RAGGED) for x in logits_of(run, folder, *schedule)]
    worst = max(map(relative_error, mine, by_onnxruntime(oracle, (ALONE, RAGGED))))
    print(f"{folder.name}: {worst:.1e} at worst")
    assert worst < 1e-5


def check_file_of_16_bits(folder, oracle, device, schedules=(ALONE, RAGGED), limit=5e-3):
    """How far roundings move the logits depends on the weights and the token. So the yardstick is
    the error of the file's own types: onnxruntime's, with each node's result rounded as declared.

    Ours is another draw of such noise. It may be twice the yardstick's worst step in any step, but
    over all tokens, where chance evens out, only a quarter more than the yardstick's.
    """
    show_scores((proto := onnx.load(folder / "model.onnx")).graph)
    model, steps = loaded(proto, device), []

    def run(feed):
        steps.append(model.run(feed))
        return steps[-1]

    mine = [x for schedule in schedules for x in logits_of(run, folder, *schedule)]
    exact, rounded = (by_onnxruntime(oracle, schedules, steps, rounds) for rounds in (False, True))
    worst = [max(map(relative_error, x, exact)) for x in (mine, rounded)]
    overall = [relative_error(np.concatenate(x), np.concatenate(exact)) for x in (mine, rounded)]
    print("{}: {:.1e} against {:.1e} at worst,".format(folder.name, *worst), end=" ")
    print("{:.1e} against {:.1e} in all".format(*overall))
    assert worst[0] < min(2 * worst[1], limit)
    assert overall[0] < 1.25 * overall[1]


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
    check_file_of_16_bits(*folders, device, limit=3e-2 if "bf16" in kind else 5e-3)


@pytest.mark.large
@pytest.mark.parametrize(
    ("provider", "options"), [("NvTensorRtRtx", {}), ("webgpu", {"enable_webgpu_graph": True})]
)
def test_angles_that_the_provider_would_choose(provider, options, root, device):
    """In float32, beside the file in which an If chooses. Both schedules pass the short context."""
    folder = built_decoder(root, "phi3_long", "fp16", provider, **options)
    in_float32((proto := onnx.load(folder / "model.onnx")).graph)
    run = loaded(proto, device).run
    mine = [x for schedule in (ALONE, RAGGED) for x in logits_of(run, folder, *schedule)]
    theirs = by_onnxruntime(built_decoder(root, "phi3_long", "fp16", "cuda"), (ALONE, RAGGED))
    assert max(map(relative_error, mine, theirs)) < 1e-5


@pytest.mark.large
def test_experts_of_4_bit_floats(root, device):
    """They hold the checkpoint's experts exactly, and nothing else is quantised here."""
    options = {"moe_quant_type": "mxfp4", "op_types_to_quantize": "none"}
    folder = built_decoder(root, "gpt_oss", "int4", "cuda", **options)
    assert "QMoE" in {node.op_type for node in onnx.load(folder / "model.onnx").graph.node}
    oracle = built_decoder(root, "gpt_oss", "fp16", "cuda", windowed_kv_cache=False)
    check_file_of_16_bits(folder, oracle, device)


@pytest.mark.large
def test_a_file_with_multi_head_attention(root, device):
    """Its mask is right only for one prompt and then single tokens."""
    folder = built_decoder(root, "llama", "fp16")
    check_file_of_16_bits(folder, folder, device, [([5], [1, 1])])
