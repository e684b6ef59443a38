"""Which file a folder or a repository stands for."""

import huggingface_hub
import pytest

import anydnn
from anydnn.text.locating import located

VARIANTS = [f"onnx/model{x}.onnx" for x in ("", "_bnb4", "_fp16", "_q4", "_q4f16", "_quantized")]
HALVES = [f"decoder_{x}.onnx" for x in ("model", "model_merged", "with_past_model")]
NESTED = ["cpu/int4/phi.onnx", "cuda/fp16/phi.onnx", "cuda/int4/phi.onnx"]


def folder_of(root, names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()
    return root


@pytest.mark.parametrize(
    ("names", "variant", "expected"),
    [
        (VARIANTS, None, "onnx/model.onnx"),
        (VARIANTS[1:], None, "onnx/model_fp16.onnx"),
        (VARIANTS, "q4", "onnx/model_q4.onnx"),
        (VARIANTS, "plain", "onnx/model.onnx"),
        (HALVES, None, "decoder_model_merged.onnx"),
        (HALVES, "decoder_model", "decoder_model.onnx"),
        (["mine.onnx", "._mine.onnx", "mine.onnx.data", "old/model.onnx"], None, "mine.onnx"),
        (NESTED, "cpu", "cpu/int4/phi.onnx"),
        (NESTED, "cuda/int4", "cuda/int4/phi.onnx"),
    ],
)
def test_a_folders_file(names, variant, expected, tmp_path):
    assert located(folder_of(tmp_path, names), variant) == tmp_path / expected


@pytest.mark.parametrize(
    ("names", "variant", "message"),
    [
        (NESTED, None, "several models; .*: cpu/int4/phi.onnx, cuda/fp16"),
        (["a.onnx", "b.onnx"], None, "several models"),
        (VARIANTS, "q3", "no variant 'q3'; .*model_q4.onnx"),
        (["model.safetensors"], None, "no ONNX file; .*builder"),
        (["encoder_model.onnx", *HALVES], None, "in several parts"),
    ],
)
def test_no_guess_is_made(names, variant, message, tmp_path):
    with pytest.raises(anydnn.Error, match=message):
        located(folder_of(tmp_path, names), variant)


def test_a_repositorys_decoder_comes_in_4_bits_and_any_other_model_as_it_is(monkeypatch):
    names = [*VARIANTS, *NESTED]
    monkeypatch.setattr(huggingface_hub, "list_repo_files", lambda *_, **__: names)
    assert located("hf://owner/repo") == "hf://owner/repo/onnx/model.onnx"
    names.append("generation_config.json")
    assert located("hf://owner/repo@v2/") == "hf://owner/repo@v2/onnx/model_q4.onnx"
    assert located("hf://owner/repo/onnx") == "hf://owner/repo/onnx/model.onnx"
    assert located("hf://owner/repo", "fp16") == "hf://owner/repo/onnx/model_fp16.onnx"
    assert located("hf://owner/repo/cuda/fp16") == "hf://owner/repo/cuda/fp16/phi.onnx"


def test_offline_the_cache_is_listed(tmp_path, monkeypatch):
    def unreachable(*_, **__):
        raise ConnectionError("offline")

    monkeypatch.setattr(huggingface_hub, "list_repo_files", unreachable)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    with pytest.raises(anydnn.ModelError, match="hf://owner/repo cannot be listed: offline"):
        located("hf://owner/repo")
    repository = folder_of(tmp_path / "models--owner--repo", ["refs/main"])
    (repository / "refs/main").write_text("a" * 40)
    folder_of(repository / "snapshots" / ("a" * 40), ["onnx/model_q4.onnx"])
    assert located("hf://owner/repo") == "hf://owner/repo/onnx/model_q4.onnx"
