"""Which ONNX file a folder or a repository of the hub stands for."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

from anydnn.errors import InputError, ModelError
from anydnn.onnx.reading import hub
from anydnn.text.configs import FOR_GENERATING

# The whole decoder comes before the halves that older exports keep beside it.
_STEMS = "model", "decoder_model_merged", "decoder_model", "decoder_with_past_model"
_NAME = re.compile(rf"({'|'.join(sorted(_STEMS, key=len, reverse=True))})(?:[_.-](.+))?")
PLAIN = "plain"
_BY_ACCURACY = PLAIN, "fp32", "fp16", "bf16", "q4", "q4f16", "int8", "quantized"
_FOR_A_DOWNLOAD = "q4", *_BY_ACCURACY
_DEEPEST = 3
_MOST_SHOWN = 12


def located(source: str | os.PathLike[str], variant: str | None = None) -> str | Path:
    """A file stands for itself. `variant` picks among several, by a name's ending or by a path."""
    is_address = isinstance(source, str) and source.startswith(hub.SCHEME)
    if str(source).endswith(".onnx") if is_address else not os.path.isdir(source):  # noqa: PTH112
        if variant is not None:
            raise InputError(f"a variant picks among the files of a folder, but {source} is none")
        return source if isinstance(source, str) else Path(source)
    if is_address:
        files = hub.files_in(folder := str(source).rstrip("/"))
        if files == [PurePosixPath()]:  # It is a file after all.
            return folder
        is_decoder = any(file.name in FOR_GENERATING for file in files)
        order = _FOR_A_DOWNLOAD if is_decoder else _BY_ACCURACY
        return f"{folder}/{_chosen(folder, files, variant, order)}"
    found = (x for depth in range(_DEEPEST) for x in Path(source).glob("*/" * depth + "*.*"))
    files = [PurePosixPath(x.relative_to(source).as_posix()) for x in found if x.is_file()]
    return Path(source, _chosen(str(source), files, variant, _BY_ACCURACY))


def _chosen(
    folder: str, files: Sequence[PurePosixPath], variant: str | None, order: Sequence[str]
) -> PurePosixPath:
    visible = (x for x in files if not any(part.startswith(".") for part in x.parts))
    models = sorted(x for x in visible if x.suffix == ".onnx")
    if not models:
        has_weights = any(x.suffix == ".safetensors" for x in files)
        advice = "; `python -m onnxruntime_genai.models.builder` makes one of a decoder's weights"
        raise ModelError(f"{folder} holds no ONNX file{advice * has_weights}")
    if any(x.stem.startswith(("encoder_model", "embed_tokens")) for x in models):
        raise ModelError(f"{folder} holds a model in several parts, which run only one by one")

    def rank(file: PurePosixPath) -> tuple[bool, int, int]:
        stem, ending = _parts(file)
        is_nested = str(file.parent) not in (".", "onnx")
        return is_nested, (*order, ending).index(ending), (*_STEMS, stem).index(stem)

    fitting = [x for x in models if variant is None or variant in _names(x)]
    best = [x for x in fitting if rank(x) == min(map(rank, fitting))]
    if len(best) != 1:
        problem = "holds several models" if best else f"has no variant {variant!r}"
        shown = ", ".join(map(str, (best or models)[:_MOST_SHOWN]))
        raise InputError(f"{folder} {problem}; give one of these as the variant: {shown}")
    return best[0]


def _parts(file: PurePosixPath) -> tuple[str, str]:
    """Of model_q4.onnx, "model" and "q4"."""
    match = _NAME.fullmatch(file.stem)
    return (match[1], match[2] or PLAIN) if match else (file.stem, PLAIN)


def _names(file: PurePosixPath) -> set[str]:
    return {str(file), str(file.parent), file.stem, *file.parts, _parts(file)[1]}
