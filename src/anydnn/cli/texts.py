"""`anydnn run --text`: continues, classifies or embeds, as the model suits."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np

from anydnn.cli.classes import Ranking, class_rows
from anydnn.cli.files import write_outputs
from anydnn.cli.printing import device_record, print_json, print_table, printable
from anydnn.errors import InputError, ModelError
from anydnn.onnx import Model
from anydnn.text.configs import GENERAL, Configs
from anydnn.text.decoder import is_decoder
from anydnn.text.encoding import Encoder
from anydnn.text.generator import Generator
from anydnn.text.settings import Keywords
from anydnn.text.tokenizer import FILE, Tokenizer

USUAL_TOKENS = 128
_NUMBERS_SHOWN = 4

_Table = tuple[Sequence[str], list[Sequence[str]]]


def run_on_texts(
    model: Model,
    texts: Sequence[str],
    keywords: Keywords,
    labels: Path | None,
    top: int,
    output: Path | None,
    as_json: bool,
) -> None:
    records: list[dict[str, Any]] = [{"text": text} for text in texts]
    if FILE not in model.metadata and is_decoder(model, Configs(model, [GENERAL])):
        if output:
            raise InputError("a decoder gives text, which the shell's > saves; leave out --output")
        _continue(Generator(model), records, keywords, is_shown=not as_json)
    else:
        encoder = Encoder(model, Tokenizer.of(model))
        runs = [encoder.run(text) for text in texts]
        if not all(np.isfinite(x).all() for _, outputs in runs for x in outputs.values()):
            raise ModelError("the model's outputs are not finite; `anydnn verify` finds where")
        name = next((name for name in runs[0][1] if "logits" in name), None)
        if not name and not labels:
            name, arrays = "embeddings", [encoder.embedding(outputs) for _, outputs in runs]
            table = _embeddings(records, arrays)
        else:
            name = name or model.outputs[0].name
            arrays, classes = [outputs[name] for _, outputs in runs], Ranking(model, labels)
            if arrays[0].ndim == 1 and classes.are_numbers:
                table = classes.numbers(records, "text", arrays)
            elif arrays[0].ndim == 1:
                table = _classes(records, classes.rank(np.stack(arrays), top))
            else:
                table = _token_classes(records, encoder, classes, [x for x, _ in runs], arrays)
        if output:
            write_outputs(output, {name: np.vstack(arrays)})
        if not as_json:
            print_table(*table)
    if as_json:
        print_json({"device": device_record(model.device), "texts": records})


def shown(pieces: Iterator[str], start: str = "") -> Iterator[str]:
    """Prints them as they come, and then yields them.

    The second token is compiled for too, and a progress bar would wipe out a line that has begun.
    """
    first = list(islice(pieces, 2))
    _write(start)
    for piece in chain(first, pieces):
        _write(piece)
        yield piece


def _write(text: str) -> None:
    lines = (map(printable, line.split("\t")) for line in text.split("\n"))
    print("\n".join(map("\t".join, lines)), end="", flush=True)


def _continue(
    generator: Generator, records: list[dict[str, Any]], keywords: Keywords, is_shown: bool
) -> None:
    texts = [record["text"] for record in records]
    if keywords.get("max_tokens") is None:
        keywords = keywords | {"max_tokens": USUAL_TOKENS}
    if is_shown and len(texts) == 1:
        list(shown(generator.stream(texts[0], **keywords), texts[0]))
        print()
        return
    for record, continuation in zip(records, generator.generate(texts, **keywords), strict=True):
        record["continuation"] = continuation
    if is_shown:
        _write("\n\n".join(x["text"] + x["continuation"] for x in records) + "\n")


def _embeddings(records: list[dict[str, Any]], vectors: Sequence[Any]) -> _Table:
    rows: list[Sequence[str]] = []
    for record, vector in zip(records, vectors, strict=True):
        record["embedding"] = vector.tolist()
        start = " ".join(f"{x:+.4f}" for x in vector[:_NUMBERS_SHOWN])
        rows.append((record["text"], f"{vector @ vectors[0]:.3f}", f"{start} ..."))
    return ("text", "cosine with the first", f"embedding of {len(vectors[0])}"), rows


def _classes(records: list[dict[str, Any]], ranked: Iterable[list[dict[str, Any]]]) -> _Table:
    for record, best in zip(records, ranked, strict=True):
        record["classes"] = best
    return ("text", "probability", "class"), list(class_rows(records, "text"))


def _token_classes(
    records: list[dict[str, Any]],
    encoder: Encoder,
    classes: Ranking,
    tokens: Sequence[list[int]],
    scores: Sequence[Any],
) -> _Table:
    if scores[0].shape[-1] >= encoder.tokenizer.size:
        raise InputError("the model fills in masked words; it neither continues nor classifies")
    for record, own, rows in zip(records, tokens, scores, strict=True):
        words = (encoder.tokenizer.decode([token]) for token in own)
        pairs = zip(words, classes.rank(rows, 1), strict=True)
        record["tokens"] = [{"token": word, "classes": best} for word, best in pairs if word]
    every = [token for record in records for token in record["tokens"]]
    return ("token", "probability", "class"), list(class_rows(every, "token"))
