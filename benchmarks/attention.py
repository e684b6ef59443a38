"""A decoder's attention alone, for a token and for a prompt."""

import tempfile
from pathlib import Path

import numpy as np
import onnx.parser

import anydnn
from anydnn import ops
from benchmarks.against_cpu_runtimes import session_for
from benchmarks.report import Report
from benchmarks.setting import Setting
from benchmarks.timing import Contender, time_in_turn

# Layers, heads of queries, heads of keys and depth: SmolLM2-135M's, and Llama-3.2-1B's.
SHAPES = {"cpu": (30, 9, 3, 64), "gpu": (16, 32, 8, 64)}
CONTEXTS, PROMPT = (128, 4096), 2048


def _noise(*shape: int) -> np.ndarray:
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def _ours(
    setting: Setting, query: np.ndarray, cache: np.ndarray, layers: int, is_causal: bool
) -> Contender:
    """Each layer has a copy of the cache, and takes the result of the one before as its query."""
    t, feed = anydnn.Topology(), {"query": query}
    y = t.input("query", query.shape)
    for layer in range(layers):
        names = f"key{layer}", f"value{layer}"
        feed |= dict(zip(names, cache, strict=True))
        key, value = (t.input(name, (*cache.shape[1:3], "keys", cache.shape[4])) for name in names)
        y = ops.scaled_dot_product_attention(y, key, value, is_causal=is_causal)
    t.output("y", y)
    network = anydnn.Network(t, device=setting.device)
    network.run({name: x[:, :, : None if name == "query" else 9] for name, x in feed.items()})
    on_device = {name: anydnn.to_device(x, setting.device) for name, x in feed.items()}
    return Contender(lambda: network.run(on_device)["y"], setting.device.synchronize)


def _joined(x: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(x.swapaxes(1, 2)).reshape(1, x.shape[2], -1)


def _theirs(query: np.ndarray, cache: np.ndarray, layers: int) -> Contender:
    """GroupQueryAttention, which writes the last keys and values again where they already lie."""
    import onnxruntime

    (_, heads, count, _), (_, _, groups, keys, _) = query.shape, cache.shape
    nodes = "\n".join(
        f"y{n + 1}, ka{n}, va{n} = com.microsoft.GroupQueryAttention"
        f"<num_heads={heads}, kv_num_heads={groups}>(y{n}, k, v, k{n}, v{n}, last, total)"
        for n in range(layers)
    )
    pasts, presents = (
        ", ".join(f"float[1, g, n, d] {x}{n}" for n in range(layers) for x in names)
        for names in (("k", "v"), ("ka", "va"))
    )
    text = f"""<ir_version: 10, opset_import: ["": 21, "com.microsoft": 1]>
    g (float[1, t, w] y0, float[1, t, u] k, float[1, t, u] v, {pasts})
    => (float[1, t, w] y{layers}, {presents})
    <int32[1] last = {{{keys - 1}}}, int32 total = {{{keys}}}> {{ {nodes} }}"""
    with tempfile.TemporaryDirectory() as folder:
        onnx.save(onnx.parser.parse_model(text), path := Path(folder, "attention.onnx"))
        session = session_for(path)
    binding, held = session.io_binding(), []
    binding.bind_output(f"y{layers}")
    for name, x in zip(("y0", "k", "v"), (query, *cache[:, :, :, -count:]), strict=True):
        held.append(_joined(x))
        binding.bind_cpu_input(name, held[-1])
    for n in range(layers):
        for name, x in zip("kv", cache, strict=True):
            held.append(onnxruntime.OrtValue.ortvalue_from_numpy(x.copy()))
            binding.bind_ortvalue_input(f"{name}{n}", held[-1])
            binding.bind_ortvalue_output(f"{name}a{n}", held[-1])

    def run(held: list[object] = held) -> np.ndarray:
        session.run_with_iobinding(binding)
        return binding.get_outputs()[0].numpy()

    return Contender(run)


def decoder(setting: Setting, report: Report) -> None:
    """The attention of a token, and of one layer of a prompt. On a CPU, beside onnxruntime."""
    depth_of_model, heads, groups, depth = SHAPES[setting.device.kind]
    for queries, keys in (*((1, context) for context in CONTEXTS), (PROMPT, PROMPT)):
        is_prompt = queries > 1
        layers = 1 if is_prompt else depth_of_model
        what = f"a prompt of {keys}" if is_prompt else f"a token after {keys}"
        query, cache = _noise(1, heads, queries, depth), _noise(2, 1, groups, keys, depth)
        ours, theirs = (
            _ours(setting, query, cache, layers, is_prompt),
            _theirs(query, cache, layers),
        )
        report.agrees(what, _joined(np.asarray(ours.run())), theirs.run(), 1e-5)
        unmasked = [_ours(setting, query, cache, layers, False)] if is_prompt else []
        own, peer, *others = time_in_turn(ours, theirs, *unmasked)
        if setting.device.kind == "cpu":
            report.compare(what, own, "onnxruntime", peer)
        if is_prompt:
            report.measure(f"{what}, over that with no mask", own / others[0], "times")
        else:
            report.measure(f"{what}, keys and values", layers * cache.nbytes / own / 1e9, "GB/s")
