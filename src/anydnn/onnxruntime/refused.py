"""What only onnxruntime's own engine can do. Each name can be imported, and says so when used."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn

from anydnn.onnxruntime.exceptions import refusal

_NATIVE = "it calls into onnxruntime's native library"
_ADAPTERS = "adapters in onnxruntime's format are not read"
_COMPILED = "it keeps compiled programs in its own cache, which `anydnn prepare` fills"
_UNDIVIDED = "a model is never divided among providers"
_SPARSE = "inputs and outputs are dense"

_REASONS = {
    "AdapterFormat": _ADAPTERS,
    "LoraAdapter": _ADAPTERS,
    "ModelCompiler": _COMPILED,
    "ModelPackage": _COMPILED,
    "ModelPackageComponentContext": _COMPILED,
    "ModelPackageContext": _COMPILED,
    "ModelPackageOptions": _COMPILED,
    "OrtEpAssignedNode": _UNDIVIDED,
    "OrtEpAssignedSubgraph": _UNDIVIDED,
    "OrtEpContextData": _COMPILED,
    "OrtEpContextDataBuffer": _COMPILED,
    "OrtExternalInitializerInfo": _COMPILED,
    "OrtSyncStream": _NATIVE,
    "SessionIOBinding": _NATIVE,
    "SparseTensor": _SPARSE,
}


def refusing(name: str, like: str | None = None) -> Callable[..., NoReturn]:
    """A function that refuses, for the reason that the class `like` has."""

    def refuse(*arguments: Any, **keywords: Any) -> NoReturn:
        raise refusal(name, _REASONS[like] if like else _NATIVE)

    refuse.__doc__ = "It raises `UnsupportedError`."
    return refuse


class _Refused(type):
    def __call__(cls, *arguments: Any, **keywords: Any) -> NoReturn:
        raise refusal(cls.__name__, _REASONS[cls.__name__])

    def __getattr__(cls, name: str) -> Callable[..., NoReturn]:
        if name.startswith("_"):
            raise AttributeError(name)
        return refusing(f"{cls.__name__}.{name}", cls.__name__)


REFUSED: dict[str, Any] = {name: _Refused(name, (), {}) for name in _REASONS} | {
    name: refusing(name)
    for name in ("register_execution_provider_library", "unregister_execution_provider_library")
}
