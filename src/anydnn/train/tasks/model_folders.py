"""A tuned language model's folder: its source's files, around the new model."""

from __future__ import annotations

from pathlib import Path

from anydnn.errors import InputError
from anydnn.files import check_writable, replacing
from anydnn.onnx.serving.model import Model
from anydnn.text.configs import FOR_GENERATING, GENERAL

_COMPANIONS = (
    *(*FOR_GENERATING, GENERAL, "chat_template.jinja", "chat_template.json"),
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("tokenizer.model", "vocab.json", "merges.txt", "LICENSE"),
)


class ModelFolder:
    """Only the model ever replaces a file, and it comes last. So a folder that holds a model is
    whole, wherever the writing stops."""

    def __init__(self, model: Model, folder: Path) -> None:
        self._model, self._folder, origin = model, folder, model.origin
        found = {name: origin.beside(name) for name in _COMPANIONS}
        self._companions = {name: path.read_bytes() for name, path in found.items() if path}
        assert origin.path
        own = origin.address.path if origin.address else origin.path.absolute()
        is_below = (
            own.parent.name == "onnx" and not origin.path.with_name("tokenizer.json").exists()
        )
        self._source, self._file = origin.path, Path(folder, "onnx" * is_below, own.name)

    def check(self) -> None:
        folder = self._folder
        if folder.suffix == ".onnx" or (folder.exists() and not folder.is_dir()):
            raise InputError(f"{folder} cannot be written: a language model is saved as a folder")
        if self._file.exists() and self._file.samefile(self._source):
            raise InputError(f"{folder} holds the source, which would be lost; name another folder")
        models = *folder.glob("*.onnx"), *folder.glob("onnx/*.onnx")
        foreign = [x for x in models if x != self._file] + [
            path
            for name in _COMPANIONS
            if (path := folder / name).exists()
            and not (path.is_file() and path.read_bytes() == self._companions.get(name))
        ]
        if foreign:
            raise InputError(f"{foreign[0]} belongs to another model; name a folder of its own")
        check_writable(next(x for x in (self._file, *self._file.parents) if x.parent.exists()))

    def write(self) -> None:
        try:
            self._file.parent.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(f"{self._folder} cannot be written: {error.strerror}") from None
        for name, contents in self._companions.items():
            if not (self._folder / name).exists():
                with replacing(self._folder / name) as file:
                    file.write(contents)
        self._model.save(self._file)
