"""python uses.py NAME RESULTS.npz ARGUMENT..."""

import sys
from pathlib import Path

import numpy as np

SENTENCES = [
    "A cat sat on the mat.",
    "Compilers turn graphs into kernels, one after another.",
    "Hi",
]


def magika(*paths):
    from magika import Magika

    results = Magika().identify_paths([Path(path) for path in paths])
    return {"labels": [str(x.dl.label) for x in results], "scores": [x.score for x in results]}


def fastembed(folder):
    from fastembed import TextEmbedding
    from fastembed.common.model_description import ModelSource, PoolingType

    name = "Xenova/all-MiniLM-L6-v2"
    TextEmbedding.add_custom_model(
        name, PoolingType.MEAN, True, ModelSource(hf=name), 384, model_file="onnx/model.onnx"
    )
    model = TextEmbedding(name, specific_model_path=folder, cache_dir="fastembed")
    return {"embeddings": list(model.embed(SENTENCES, batch_size=2))}


def rapidocr(*paths):
    from rapidocr import RapidOCR

    pages = list(map(RapidOCR(), paths))
    return {
        key: np.concatenate([getattr(page, key) for page in pages])
        for key in ("txts", "scores", "boxes")
    }


def piper(path):
    from piper import PiperVoice, SynthesisConfig

    without_noise = SynthesisConfig(noise_scale=0.0, noise_w_scale=0.0)
    chunks = PiperVoice.load(path).synthesize(" ".join(SENTENCES[:2]), without_noise)
    return {f"sentence {n}": chunk.audio_float_array for n, chunk in enumerate(chunks)}


def _bound_or_not(model_class, folder, use, **options):
    results = {}
    for is_bound in (False, True):
        model = model_class.from_pretrained(folder, use_io_binding=is_bound, **options)
        assert model.use_io_binding is is_bound
        results |= {f"{key}, bound: {is_bound}": x.numpy() for key, x in use(model).items()}
    return results


def _generated(model, *arguments, **options):
    made = model.generate(
        *arguments, do_sample=False, output_logits=True, return_dict_in_generate=True, **options
    )
    return {"tokens": made["sequences"]} | {f"logits {n}": x for n, x in enumerate(made["logits"])}


def optimum_features(folder):
    from optimum.onnxruntime import ORTModelForFeatureExtraction
    from transformers import AutoTokenizer

    batch = AutoTokenizer.from_pretrained(folder)(SENTENCES, padding=True, return_tensors="pt")
    return _bound_or_not(
        ORTModelForFeatureExtraction, folder, lambda model: model(**batch), file_name="model.onnx"
    )


def optimum_causal(folder):
    from optimum.onnxruntime import ORTModelForCausalLM
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(folder, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    batch = tokenizer(SENTENCES[:2], padding=True, return_tensors="pt")
    return _bound_or_not(
        ORTModelForCausalLM, folder, lambda model: _generated(model, **batch, max_new_tokens=8)
    )


def optimum_whisper(folder, speech):
    from optimum.onnxruntime import ORTModelForSpeechSeq2Seq
    from transformers import AutoProcessor

    processor = AutoProcessor.from_pretrained(folder)
    features = processor(np.load(speech), sampling_rate=16000, return_tensors="pt").input_features

    def transcribed(model):
        results = _generated(model, features, language="en", max_new_tokens=12)
        print(processor.batch_decode(results["tokens"], skip_special_tokens=True)[0])
        return results

    return _bound_or_not(ORTModelForSpeechSeq2Seq, folder, transcribed)


if __name__ == "__main__":
    name, path, *arguments = sys.argv[1:]
    results = globals()[name](*arguments)
    np.savez(path, library=sys.modules["onnxruntime"].InferenceSession.__module__, **results)
