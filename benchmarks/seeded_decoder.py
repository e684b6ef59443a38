"""A Llama with seeded weights, in the operators that onnxruntime-genai's builder writes for CUDA.

Its weights lie on the 4-bit grid, and 16 bits hold them exactly. So the 4-bit file, the float16
file and PyTorch's model all compute one function.
"""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from onnx import TensorProto, helper, numpy_helper

BLOCK, EPSILON, ROPE_BASE = 32, 1e-5, 500000.0


class Shape(NamedTuple):
    """The defaults are Llama-3.2-1B's, but for the context."""

    layers: int = 16
    width: int = 2048
    inner: int = 8192
    heads: int = 32
    key_heads: int = 8
    vocabulary: int = 128256
    context: int = 8192

    @property
    def depth(self) -> int:
        return self.width // self.heads

    @property
    def matrices(self) -> dict[str, tuple[int, int]]:
        """Outputs and inputs. The head is also the embedding."""
        own = {
            "attn.qkv_proj": (self.width + 2 * self.key_heads * self.depth, self.width),
            "attn.o_proj": (self.width, self.width),
            "mlp.gate_proj": (self.inner, self.width),
            "mlp.up_proj": (self.inner, self.width),
            "mlp.down_proj": (self.width, self.inner),
        }
        layers = {f"model.layers.{n}.{x}": own[x] for n in range(self.layers) for x in own}
        return {"lm_head": (self.vocabulary, self.width), **layers}


class Matrix(NamedTuple):
    codes: np.ndarray
    scales: np.ndarray

    def unpacked(self) -> np.ndarray:
        """float16 (outputs, inputs)"""
        fields = np.stack([self.codes & 15, self.codes >> 4], -1).reshape(*self.scales.shape, BLOCK)
        numbers = (fields - np.float32(8)) * self.scales[..., None]
        return numbers.reshape(len(numbers), -1).astype(np.float16)


def matrices(shape: Shape) -> dict[str, Matrix]:
    """Each keeps its input's magnitude, about. The embedding is as large as what layers add."""

    def made(seed: int, sizes: tuple[int, int]) -> Matrix:
        shift = 7 + sizes[1].bit_length() // 2 if seed else 7
        random, blocks = np.random.default_rng(seed), (sizes[0], sizes[1] // BLOCK)
        codes = random.integers(0, 256, (*blocks, BLOCK // 2), np.uint8)
        steps = random.integers(16, 32, blocks, np.int8) * random.choice(np.int8([-1, 1]), blocks)
        return Matrix(codes, steps.astype(np.float16) * 2.0**-shift)

    with ThreadPoolExecutor() as pool:
        found = pool.map(made, range(len(shape.matrices)), shape.matrices.values())
        return dict(zip(shape.matrices, found, strict=True))


def norms(shape: Shape) -> np.ndarray:
    """Two for each layer, and the last, whose signs keep a token from predicting itself."""
    random = np.random.default_rng(0)
    weights = random.integers(48, 80, (2 * shape.layers + 1, shape.width)) / 64
    weights[-1] *= random.choice([-1, 1], shape.width) / 2 ** (shape.width.bit_length() // 2)
    return weights.astype(np.float16)


def angles(shape: Shape) -> np.ndarray:
    rates = ROPE_BASE ** -(np.arange(0, shape.depth, 2) / shape.depth)
    return np.outer(np.arange(shape.context), rates)


class _Writer:
    def __init__(self, data: BinaryIO, shape: Shape, precision: str, floats: Any) -> None:
        self.data, self.shape, self.is_packed = data, shape, precision == "int4"
        self.floats = floats
        self.nodes: list[Any] = []
        self.initializers: dict[str, Any] = {}
        self.matrices = matrices(shape)
        with ThreadPoolExecutor() as pool:
            plain = {} if self.is_packed else self.matrices
            self.plain = dict(zip(plain, pool.map(_transposed, plain.values()), strict=True))

    def tensor(self, name: str, array: Any) -> str:
        if name not in self.initializers and getattr(array, "dtype", None) == np.float16:
            array = array.astype(self.floats, copy=False)
        if name not in self.initializers and np.size(array) < 16:
            self.initializers[name] = numpy_helper.from_array(np.array(array), name)
        elif name not in self.initializers:
            kind = helper.np_dtype_to_tensor_dtype(array.dtype)
            tensor = TensorProto(name=name, data_type=kind, dims=array.shape)
            tensor.data_location = TensorProto.EXTERNAL
            place = {"location": "model.onnx.data", "offset": self.data.tell()}
            for key, value in (place | {"length": self.data.write(array.data)}).items():
                tensor.external_data.add(key=key, value=str(value))
            self.initializers[name] = tensor
        return name

    def node(self, op: str, *inputs: str, outputs: Any = None, **attributes: Any) -> str:
        name = attributes.pop("name", f"/model/{op}_{len(self.nodes)}")
        outputs = outputs or [f"{name}/output_0"]
        self.nodes.append(helper.make_node(op, inputs, outputs, name, **attributes))
        return outputs[0]

    def product(self, name: str, x: str, **more: Any) -> str:
        more["name"], weight = f"/{name.replace('.', '/')}/MatMul", f"{name}.MatMul.weight"
        if not self.is_packed:
            return self.node("MatMul", x, self.tensor(weight, self.plain[name]), **more)
        n, k = self.shape.matrices[name]
        more |= {"K": k, "N": n, "bits": 4, "block_size": BLOCK, "domain": "com.microsoft"}
        return self.node("MatMulNBits", x, *self.packed(name), **more)

    def packed(self, name: str) -> list[str]:
        names = (f"{name}.MatMul.weight_{part}" for part in ("Q4", "scales"))
        return list(map(self.tensor, names, self.matrices[name]))

    def embedding(self) -> str:
        if not self.is_packed:
            head = self.tensor("lm_head.MatMul.weight", self.plain["lm_head"])
            return self.node("Gather", self.node("Transpose", head, perm=[1, 0]), "input_ids")
        codes, scales = self.packed("lm_head")
        rows = self.node("Reshape", codes, self.tensor("rows", [self.shape.vocabulary, -1]))
        layout = {"bits": 4, "block_size": BLOCK, "gather_axis": 0, "quantize_axis": 1}
        layout["domain"] = "com.microsoft"
        return self.node("GatherBlockQuantized", rows, "input_ids", scales, **layout)

    def normalised(self, number: int, x: str, added: str | None) -> tuple[str, str]:
        """The norm, and the sum that it is of."""
        weight = self.tensor(f"model.norms.{number}.weight", norms(self.shape)[number])
        if added is None:
            return self.node("SimplifiedLayerNormalization", x, weight, epsilon=EPSILON, axis=-1), x
        names = [f"/model/norms.{number}/output_{n}" if n in (0, 3) else "" for n in range(4)]
        more = {"outputs": names, "epsilon": EPSILON, "domain": "com.microsoft"}
        return self.node("SkipSimplifiedLayerNormalization", x, added, weight, **more), names[3]

    def decoder(self) -> None:
        shape, node = self.shape, self.node
        ones, one = self.tensor("ones", [1]), self.tensor("one", 1)
        seen = node("Sub", node("ReduceSum", "attention_mask", ones, keepdims=0), ones)
        total = node("Gather", node("Shape", "attention_mask"), one, axis=0)
        shared = [node("Cast", x, to=TensorProto.INT32) for x in (seen, total)]
        for turn in (np.cos, np.sin):
            table = turn(angles(shape)).astype(np.float16)
            shared.append(self.tensor(f"{turn.__name__}_cache", table))
        heads = {"num_heads": shape.heads, "kv_num_heads": shape.key_heads, "do_rotary": 1}
        heads |= {"scale": shape.depth**-0.5, "local_window_size": -1, "domain": "com.microsoft"}
        stream, added = self.embedding(), None
        for n in range(shape.layers):
            layer, x, stream = f"model.layers.{n}", *self.normalised(2 * n, stream, added)
            past, present = (_caches(x, [n]) for x in ("past_key_values", "present"))
            x = self.product(f"{layer}.attn.qkv_proj", x), "", "", *past, *shared
            x = node("GroupQueryAttention", *x, outputs=[f"/{layer}/attended", *present], **heads)
            x, stream = self.normalised(2 * n + 1, stream, self.product(f"{layer}.attn.o_proj", x))
            gate, up = (self.product(f"{layer}.mlp.{part}_proj", x) for part in ("gate", "up"))
            x = node("Mul", node("Mul", gate, node("Sigmoid", gate)), up)
            added = self.product(f"{layer}.mlp.down_proj", x)
        x, _ = self.normalised(2 * shape.layers, stream, added)
        self.product("lm_head", x, outputs=["logits"])


def _transposed(matrix: Matrix) -> np.ndarray:
    return np.ascontiguousarray(matrix.unpacked().T)


def _caches(prefix: str, layers: Any) -> list[str]:
    return [f"{prefix}.{n}.{part}" for n in layers for part in ("key", "value")]


def write_folder(folder: Path, shape: Shape, precision: str, floats: Any = np.float16) -> Path:
    """`precision` is "int4" or "fp16". A folder for CPUs has float32 `floats`. No tokenizer."""
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "model.onnx.data").open("wb") as data:
        writer = _Writer(data, shape, precision, floats)
        writer.decoder()
    port, kind = helper.make_tensor_value_info, helper.np_dtype_to_tensor_dtype(np.dtype(floats))

    def caches(prefix: str, length: str) -> list[Any]:
        sizes = "batch_size", shape.key_heads, f"{length}_sequence_length", shape.depth
        return [port(name, kind, sizes) for name in _caches(prefix, range(shape.layers))]

    inputs = [
        port("input_ids", TensorProto.INT64, ("batch_size", "sequence_length")),
        port("attention_mask", TensorProto.INT64, ("batch_size", "total_sequence_length")),
        *caches("past_key_values", "past"),
    ]
    logits = port("logits", kind, ("batch_size", "sequence_length", shape.vocabulary))
    outputs = [logits, *caches("present", "total")]
    graph = helper.make_graph(writer.nodes, "llama", inputs, outputs, writer.initializers.values())
    opsets = [helper.make_opsetid("", 22), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=10)
    decoder = {"filename": "model.onnx", "head_size": shape.depth}
    config = {"model": {"context_length": shape.context, "decoder": decoder, "type": "llama"}}
    (folder / "genai_config.json").write_text(json.dumps(config))
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    return folder


def transformers_model(shape: Shape, dtype: Any, device: str) -> Any:
    """The same function as a LlamaForCausalLM."""
    import torch
    import transformers

    config = transformers.LlamaConfig(
        vocab_size=shape.vocabulary,
        hidden_size=shape.width,
        intermediate_size=shape.inner,
        num_hidden_layers=shape.layers,
        num_attention_heads=shape.heads,
        num_key_value_heads=shape.key_heads,
        max_position_embeddings=shape.context,
        rms_norm_eps=EPSILON,
        rope_theta=ROPE_BASE,
        tie_word_embeddings=True,
    )
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
    weights, scales = torch_weights(shape, device), iter(torch.tensor(norms(shape)))
    state = {"model.embed_tokens": weights["lm_head"], "lm_head": weights["lm_head"]}
    for layer in (f"model.layers.{n}" for n in range(shape.layers)):
        keys = shape.key_heads * shape.depth
        parts = weights[f"{layer}.attn.qkv_proj"].split([shape.width, keys, keys])
        for letter, x in zip("qkvo", [*parts, weights[f"{layer}.attn.o_proj"]], strict=True):
            state[f"{layer}.self_attn.{letter}_proj"] = x
        state |= {name: x for name, x in weights.items() if name.startswith(f"{layer}.mlp")}
        state |= {f"{layer}.{x}_layernorm": next(scales) for x in ("input", "post_attention")}
    state["model.norm"] = next(scales)
    model.load_state_dict({f"{name}.weight": x for name, x in state.items()})
    return model


def torch_weights(shape: Shape, device: str) -> dict[str, Any]:
    """`Matrix.unpacked` of each, worked out on the device."""
    import torch

    def unpacked(matrix: Matrix) -> Any:
        codes, scales = (torch.from_numpy(x).to(device) for x in matrix)
        fields = torch.stack([codes & 15, codes >> 4], -1).flatten(-2)
        return ((fields.half() - 8) * scales[..., None]).flatten(1)

    return {name: unpacked(matrix) for name, matrix in matrices(shape).items()}
