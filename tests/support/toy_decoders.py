"""One seeded layer of attention, in each of the forms that exporters give a decoder."""

import json
from pathlib import Path

import numpy as np
import onnx.parser
from onnx import numpy_helper

VOCABULARY, WIDTH, CONTEXT, END = 260, 8, 96, 1
FORMS = "grouped", "grouped, biased", "grouped, counting", "grouped, windowed"
FORMS += "square", "masked", "unplaced", "unmasked", "merged", "single", "uncached", "fixed"
TEMPLATE = (
    "{% for m in messages %}{{ bos_token }}{{ m.role }}:{{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}{{ bos_token }}assistant:{% endif %}"
)

_noise = np.random.default_rng(0)
_SHAPES = {"words": (VOCABULARY, WIDTH), "places": (CONTEXT, WIDTH), "head": (WIDTH, VOCABULARY)}
_SHAPES |= dict.fromkeys(("wq", "wk", "wv"), (WIDTH, WIDTH))
WEIGHTS = {name: _noise.normal(0, 0.7, shape).astype(np.float32) for name, shape in _SHAPES.items()}
_NUMBERS = {"zero": 0, "one": 1, "two": 2, "second": [1], "middle": [1, 2]}

_IDS, _MASK = "int64[b, t] input_ids", "int64[b, total] attention_mask"
_POSITIONS = "int64[b, t] position_ids"
_PAST = "float[b, 1, p, 8] past_key, float[b, 1, p, 8] past_value"
_LOGITS = "float[b, t, 260] logits"
_PRESENT = "float[b, 1, total, 8] present_key, float[b, 1, total, 8] present_value"
_COUNTED = """
    past_shape = Shape(past_key)  start = Gather(past_shape, two)
    new_shape = Shape(input_ids)  count = Gather(new_shape, one)  end = Add(start, count)
    position_ids = Range(start, end, one)"""
_PROJECTED = """
    word = Gather(words, input_ids)  place = Gather(places, position_ids)  x = Add(word, place)
    q = MatMul(x, wq)  k = MatMul(x, wk)  v = MatMul(x, wv)"""
_GROUPED = """
    lengths = ReduceSum<keepdims=0>(attention_mask, second)  last = Sub(lengths, one)
    last32 = Cast<to=6>(last)  size = Shape(attention_mask)  total = Gather(size, one)
    total32 = Cast<to=6>(total)
    y, present_key, present_value = com.microsoft.GroupQueryAttention
        <num_heads=1, kv_num_heads=1, scale=1.0>(q, k, v, past_key, past_value, last32, total32)
    h = Add(x, y)  logits = MatMul(h, head)"""


def _attention(is_cached=True, is_causal=True, is_masked=True, end=""):
    """`end` tells a branch's names from the other's."""
    joined = "Concat<axis=2>(past_{0}, {1}4$)" if is_cached else "Identity({1}4$)"
    lines = f"""
        q4$ = Unsqueeze(q, second)  k4$ = Unsqueeze(k, second)  v4$ = Unsqueeze(v, second)
        present_key$ = {joined.format("key", "k")}  present_value$ = {joined.format("value", "v")}
        kt$ = Transpose<perm=[0, 1, 3, 2]>(present_key$)  plain$ = MatMul(q4$, kt$)
        ks$ = Shape(present_key$)  keys$ = Gather(ks$, two)
        qs$ = Shape(q)  queries$ = Gather(qs$, one)  first$ = Sub(keys$, queries$)
        slots$ = Range(zero, keys$, one)  own$ = Range(first$, keys$, one)
        column$ = Unsqueeze(own$, second)  earlier$ = LessOrEqual(slots$, column$)
        causal$ = {"Where(earlier$, plain$, lowest)" if is_causal else "Identity(plain$)"}"""
    if is_masked:
        lines += """
            mask4$ = Unsqueeze(attention_mask, middle)  real$ = Cast<to=9>(mask4$)
            scores$ = Where(real$, causal$, lowest)"""
    lines += f"""
        weights$ = Softmax<axis=-1>({"scores$" if is_masked else "causal$"})
        y4$ = MatMul(weights$, present_value$)  y$ = Squeeze(y4$, second)
        h$ = Add(x, y$)  logits$ = MatMul(h$, head)"""
    return lines.replace("$", end)


def _branch(end, **form):
    outputs = ", ".join(f"{name}{end}" for name in ("logits", "present_key", "present_value"))
    return f"branch{end} () => ({outputs}) {{ {_attention(end=end, **form)} }}"


def toy_decoder(form):
    inputs, outputs = [_IDS, _MASK, _POSITIONS, _PAST], [_LOGITS, _PRESENT]
    lines = _PROJECTED + _attention(form not in ("uncached", "fixed"), True, form != "unmasked")
    match form:
        case "grouped":
            lines = _PROJECTED + _GROUPED
        case "grouped, biased":
            bias = """mask4 = Unsqueeze(attention_mask, middle)  hidden = Equal(mask4, zero)
                flags = Cast<to=1>(hidden)  bias = Mul(flags, lowest)"""
            lines = bias + _PROJECTED + _GROUPED.replace("total32)", 'total32, "", "", "", bias)')
        case "grouped, counting":  # It finds the positions from the mask.
            inputs.remove(_POSITIONS)
            counting = """
                sums = CumSum(attention_mask, one)  all_places = Sub(sums, one)
                new_places = Range(start, end, one)
                position_ids = Gather<axis=1>(all_places, new_places)"""
            lines = _COUNTED.rpartition("\n")[0] + counting + _PROJECTED + _GROUPED
        case "grouped, windowed":  # No cache's length tells the position.
            window = f"scale=1.0, sliding_window_cache=1, local_window_size={CONTEXT}"
            lines = _PROJECTED + _GROUPED.replace("scale=1.0", window)
        case "square":  # Its causal mask is over the new tokens alone, and broadcasts for one.
            lines = lines.replace("LessOrEqual(slots,", "LessOrEqual(own,")
        case "unplaced":
            inputs, lines = [_IDS, _MASK, _PAST], _COUNTED + lines
        case "unmasked":
            inputs, lines = [_IDS, _PAST], _COUNTED + lines
        case "merged":  # As in real ones, the branch for a cache is right for one token alone.
            inputs.append("bool[1] use_cache_branch")
            lines = f"""{_PROJECTED}
                logits, present_key, present_value = If(use_cache_branch) <
                    then_branch = {_branch("_a", is_causal=False)},
                    else_branch = {_branch("_b", is_cached=False)}>"""
        case "single":
            inputs = [x.replace("b, t]", "b, 1]") for x in inputs]
        case "uncached":
            inputs, outputs = inputs[:3], outputs[:1]
        case "fixed":
            inputs = [f"int64[1, {CONTEXT}] {x.split()[-1]}" for x in inputs[:3]]
            outputs = [f"float[1, {CONTEXT}, 260] logits"]
    model = onnx.parser.parse_model(f"""
        <ir_version: 8, opset_import: ["": 17, "com.microsoft": 1]>
        toy ({", ".join(inputs)}) => ({", ".join(outputs)}) {{ {lines} }}""")
    arrays = {**WEIGHTS, **_NUMBERS, "lowest": np.float32(-1e30)}
    model.graph.initializer.extend(
        numpy_helper.from_array(np.asarray(x), name) for name, x in arrays.items()
    )
    return model


def next_logits(tokens):
    """By the formula, in float64."""
    w = {name: x.astype(np.float64) for name, x in WEIGHTS.items()}
    x = w["words"][list(tokens)] + w["places"][: len(tokens)]
    scores = (x @ w["wk"]) @ (x[-1] @ w["wq"])
    weights = np.exp(scores - scores.max())
    return (x[-1] + weights / weights.sum() @ x @ w["wv"]) @ w["head"]


def greedy(prompt, count, penalty=1.0):
    tokens = list(prompt)
    for _ in range(count):
        logits = next_logits(tokens)
        logits[tokens] = np.minimum(logits[tokens] * penalty, logits[tokens] / penalty)
        tokens.append(int(logits.argmax()))
    return tokens[len(prompt) :]


def write_tokenizer(folder, **config):
    """As SentencePiece's: a space goes with the word after it, and bytes stand in for the rest."""
    special = ["<s>", "</s>"]
    names = [*special, "▁", "<unk>", *(f"<0x{n:02X}>" for n in range(256))]
    for letter in "abcdefghijklmnopqrstuvwxyz":
        names[4 + ord(letter)] = letter
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    contents = {
        "version": "1.0",
        "added_tokens": [
            {"id": n, "content": x, "special": True, **flags} for n, x in enumerate(special)
        ],
        "normalizer": {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
        "model": {
            "type": "BPE",
            "vocab": {name: n for n, name in enumerate(names)},
            "merges": [],
            "byte_fallback": True,
            "unk_token": "<unk>",
        },
        "decoder": {
            "type": "Sequence",
            "decoders": [
                {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
                {"type": "ByteFallback"},
                {"type": "Fuse"},
                {"type": "Strip", "content": " ", "start": 1, "stop": 0},
            ],
        },
    }
    Path(folder, "tokenizer.json").write_text(json.dumps(contents))
    config = {"bos_token": "<s>", "eos_token": {"content": "</s>"}, **config}
    Path(folder, "tokenizer_config.json").write_text(json.dumps(config))


def toy_folder(folder, form="grouped", **generation):
    Path(folder).mkdir(exist_ok=True)
    onnx.save(toy_decoder(form), Path(folder, "model.onnx"))
    write_tokenizer(folder, chat_template=TEMPLATE)
    Path(folder, "generation_config.json").write_text(json.dumps(generation))
    return folder


def write_encoder(folder, output, lines, tokens="t", **config):
    """It gives the rows that `x` holds for the text "ab"."""
    folder.mkdir(exist_ok=True)
    model = onnx.parser.parse_model(f"""
        <ir_version: 8, opset_import: ["": 17]>
        encoder (int64[b, {tokens}] input_ids, int32[b, {tokens}] attention_mask) => ({output})
        {{ x = Gather(words, input_ids)  {lines} }}""")
    model.graph.initializer.append(numpy_helper.from_array(WEIGHTS["words"], "words"))
    onnx.save(model, folder / "model.onnx")
    write_tokenizer(folder)
    Path(folder, "config.json").write_text(json.dumps(config))
    return WEIGHTS["words"][[101, 102]]


def by_row(pairs, rows):
    """What `tokens` yields for a batch, as a list for each prompt."""
    tokens = [[] for _ in range(rows)]
    for row, token in pairs:
        tokens[row].append(token)
    return tokens
