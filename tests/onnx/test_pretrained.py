"""Pretrained models on real inputs, against onnxruntime. `pytest -s` prints the errors."""

import json
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import pytest
from huggingface_hub import hf_hub_download

import anydnn
from tests.support.onnx_helpers import by_onnxruntime, normal, onnxruntime_session, relative_error
from tests.support.onnx_pretrained import (
    PHONEMES,
    PIPER,
    detr,
    exported,
    kept,
    photo,
    piper_feed,
    speech,
    tokenizer,
    vit_base,
)

pytestmark = pytest.mark.large

SENTENCE = "The cat sat on the mat"
MINILM = "Xenova/all-MiniLM-L6-v2"
KOKORO = "onnx-community/Kokoro-82M-v1.0-ONNX"


def matching(model, oracle, feed):
    """The model's outputs, each checked against onnxruntime's."""
    outputs = list(model.run(feed).values())
    errors = [relative_error(*pair) for pair in zip(outputs, oracle.run(None, feed), strict=True)]
    print("errors:", *(f"{error:.1e}" for error in errors))
    assert all(error < 1e-3 for error in errors)
    assert model.stats.host_nodes == 0
    return outputs


def checked(path, feed, device):
    return matching(anydnn.load(path, device=device), onnxruntime_session(path), feed)


def test_vit_base(device):
    path, feed = vit_base()
    (logits,) = checked(path, feed, device)
    assert 281 <= logits.argmax() <= 285  # ImageNet's cats


def test_smollm2_after_onnxruntimes_float16_converter(device):
    from onnxruntime.transformers.float16 import convert_float_to_float16

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    question = "<|im_start|>user\nWhich river runs through the capital of France?<|im_end|>\n"
    ids = np.array([tokenizer(name).encode(f"{question}<|im_start|>assistant\nThe river").ids])
    feed = {"input_ids": ids, "position_ids": np.arange(ids.size)[None]}
    path = exported(
        "smollm2",
        lambda t: t.AutoModelForCausalLM.from_pretrained(name, dtype="float32"),
        lambda model, **inputs: model(**inputs, use_cache=False).logits,
        feed | {"attention_mask": (mask := np.ones_like(ids))},
    )
    model = anydnn.load(convert_float_to_float16(onnx.load(path)), device=device)
    oracle = onnxruntime_session(path)
    for first in (0, 4000):
        moved = feed | {"position_ids": feed["position_ids"] + first, "attention_mask": mask}
        error = relative_error(model(**moved), oracle.run(None, moved)[0])
        print(f"from position {first}: {error:.1e}")
        assert error < 0.005


def test_distilgpt2(device):
    words = tokenizer("distilbert/distilgpt2")
    feed = {"input_ids": np.array([words.encode("He is the president of the United").ids])}
    path = exported(
        "distilgpt2-prompt",
        lambda t: t.GPT2LMHeadModel.from_pretrained("distilbert/distilgpt2"),
        lambda model, **inputs: model(**inputs, use_cache=False).logits,
        feed,
    )
    (logits,) = checked(path, feed, device)
    assert words.decode([logits[0, -1].argmax()]) == " States"


def test_whisper_tiny(device):
    from transformers import WhisperFeatureExtractor

    def whisper(transformers):
        return transformers.WhisperForConditionalGeneration.from_pretrained("openai/whisper-tiny")

    spectrum = WhisperFeatureExtractor()(speech(SENTENCE), sampling_rate=16000, return_tensors="np")
    feed = {"input_features": spectrum.input_features}
    path = exported(
        "whisper-tiny-encoder",
        whisper,
        lambda model, **inputs: model.model.encoder(**inputs).last_hidden_state,
        feed,
    )
    (heard,) = checked(path, feed, device)

    words = tokenizer("openai/whisper-tiny")
    prompt = "<|startoftranscript|><|en|><|transcribe|><|notimestamps|>"
    ids = words.encode(f"{prompt} {SENTENCE}", add_special_tokens=False).ids
    feed = {"ids": np.array([ids]), "heard": heard}
    path = exported(
        "whisper-tiny-decoder",
        whisper,
        lambda model, ids, heard: (
            model(decoder_input_ids=ids, encoder_outputs=(heard,), use_cache=False).logits
        ),
        feed,
    )
    (logits,) = checked(path, feed, device)
    assert words.decode(logits[0, 3:-1].argmax(1).tolist()).endswith("on the mat")


def test_detr(device):
    feed = {"pixel_values": photo(480, 320, (0.485, 0.456, 0.406), (0.229, 0.224, 0.225))}
    path = exported(
        "detr-resnet-50",
        detr,
        lambda model, **inputs: model(**inputs).to_tuple()[:2],
        feed,
    )
    logits, _ = checked(path, feed, device)
    assert 17 in logits.argmax(2)  # COCO's cat


def test_wav2vec2(device):
    wave = speech(SENTENCE)
    feed = {"input_values": ((wave - wave.mean()) / wave.std())[None]}
    path = exported(
        "wav2vec2-base",
        lambda t: t.Wav2Vec2ForCTC.from_pretrained("facebook/wav2vec2-base-960h"),
        lambda model, **inputs: model(**inputs).logits,
        feed,
    )
    signs = checked(path, feed, device)[0][0].argmax(1)
    letters = "____ ETAONIHSRDLUMWCFGYPBVK'XJQZ"
    heard = "".join(letters[sign] for sign in signs[np.diff(signs, prepend=0) != 0])
    assert " ON THE " in heard.replace("_", "")


def test_piper_compiles_nothing_once_warm(device):
    path = hf_hub_download(*PIPER)
    model, oracle = anydnn.load(path, device=device), onnxruntime_session(path)
    work = []
    for sentence in PHONEMES:
        matching(model, oracle, piper_feed(sentence))
        work.append((model.stats.compilations, model.stats.builds))
    assert work[1:] == [work[1]] * len(work[1:])


def in_four_bits(source, path):
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    quantizer = MatMulNBitsQuantizer(onnx.load(source), block_size=32, is_symmetric=False)
    quantizer.process()
    onnx.save(quantizer.model.model, path)


def in_quantiles(source, path):
    from onnxruntime.quantization.matmul_bnb4_quantizer import MatMulBnb4Quantizer

    quantizer = MatMulBnb4Quantizer(onnx.load(source), MatMulBnb4Quantizer.NF4, 64)
    quantizer.process()
    onnx.save(quantizer.model.model, path)


def fused(source, path):
    from onnxruntime.transformers.optimizer import optimize_model

    optimized = optimize_model(source, "bert", num_heads=12, hidden_size=384, opt_level=0)
    assert optimized.get_fused_operator_statistics()["Attention"] == 6
    optimized.save_model_to_file(str(path))


def fused_in_eight_bits(source, path):
    from onnxruntime.quantization import quantize_dynamic

    options = {"DefaultTensorType": onnx.TensorProto.FLOAT}
    source = kept("minilm-fused.onnx", partial(fused, source))
    quantize_dynamic(source, path, per_channel=True, reduce_range=True, extra_options=options)


def minilm_feed():
    words = tokenizer(MINILM)
    words.enable_padding()  # to the longest sentence
    encoded = words.encode_batch(list(PHONEMES))
    return {
        "input_ids": np.array([row.ids for row in encoded]),
        "attention_mask": np.array([row.attention_mask for row in encoded]),
        "token_type_ids": np.array([row.type_ids for row in encoded]),
    }


@pytest.mark.parametrize("make", [None, in_four_bits, in_quantiles, fused, fused_in_eight_bits])
def test_a_variant_of_minilm_is_as_near_the_original_as_in_onnxruntime(make, device):
    """The published quantised file, and those that onnxruntime's tools make."""
    original = hf_hub_download(MINILM, "onnx/model.onnx")
    path = (
        kept(f"minilm-{make.__name__}.onnx", partial(make, original))
        if make
        else hf_hub_download(MINILM, "onnx/model_quantized.onnx")
    )
    feed = minilm_feed()
    (exact,) = by_onnxruntime(original, feed)
    model = anydnn.load(path, device=device)
    results = model(**feed), *by_onnxruntime(path, feed)
    mine, theirs = (relative_error(y, exact) for y in results)
    print(f"errors: {mine:.4f}, onnxruntime's {theirs:.4f}, apart {relative_error(*results):.1e}")
    print(f"{model.stats.current_bytes:,} bytes on the device, of {Path(path).stat().st_size:,}")
    assert mine <= (1e-5 if make is fused else 1.5 * theirs)
    assert model.stats.host_nodes == 0


def test_kokoro_up_to_its_sine_source(device):
    """The source's phase is a running sum, so rounding errors decide the waveform.

    What follows the source is therefore checked on onnxruntime's spectrum of it.
    """
    proto = onnx.load(hf_hub_download(KOKORO, "onnx/model.onnx"))
    nodes = {n.name.removeprefix("/decoder/decoder/generator/"): n for n in proto.graph.node}
    durations, pitch = nodes["/encoder/Clip"].output[0], nodes["m_source/l_sin_gen/Mul"].input[0]
    features = nodes["LeakyRelu"].input[0]  # all that the generator gets besides the source
    spectrum = nodes["noise_convs.0/Conv"].input[0]
    shown = durations, pitch, features, spectrum
    proto.graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, shown))
    signs = json.loads(Path(hf_hub_download(KOKORO, "tokenizer.json")).read_text("utf-8"))
    feed = {
        "input_ids": np.array([[0, *(signs["model"]["vocab"][x] for x in PHONEMES[SENTENCE]), 0]]),
        "style": normal(1, 256) / 10,
        "speed": np.float32([1]),
    }
    expected = by_onnxruntime(proto, feed)

    for node in proto.graph.node:
        node.input[:] = ["given" if name == spectrum else name for name in node.input]
    proto.graph.input.append(onnx.helper.make_tensor_value_info("given", 1, expected[4].shape))
    model = anydnn.load(proto, device=device)
    actual = model(**feed, given=expected[4])
    errors = [relative_error(*pair) for pair in zip(actual[:4], expected, strict=False)]
    magnitudes = relative_error(actual[4][:, :11], expected[4][:, :11])
    print("errors:", *(f"{error:.1e}" for error in (*errors, magnitudes)))
    assert actual[1].tolist() == expected[1].tolist()
    assert all(error < 1e-3 for error in errors)
    assert model.stats.host_nodes == 0


def test_dynamic_quantisation_parts_from_onnxruntimes_only_at_a_tie(device):
    """A last bit decides a quotient that lies half way, and later layers then differ by steps."""
    proto = onnx.load(hf_hub_download(MINILM, "onnx/model_quantized.onnx"))
    nodes = [node for node in proto.graph.node if node.op_type == "DynamicQuantizeLinear"]
    shown = (name for node in nodes for name in (node.input[0], *node.output[:2]))
    proto.graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, shown))
    feed = minilm_feed()
    mine, theirs = anydnn.load(proto, device=device)(**feed), by_onnxruntime(proto, feed)
    for n in range(1, len(theirs), 3):
        x, codes, scale = theirs[n : n + 3]
        assert relative_error(mine[n], x) < 2e-6
        if (differs := mine[n + 1] != codes).any():
            assert (abs(x[differs] / scale % 1 - 0.5) < 1e-3).all()
            return
    assert relative_error(mine[0], theirs[0]) < 2e-6
