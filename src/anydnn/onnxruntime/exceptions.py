"""onnxruntime's exceptions. One that is raised is also of the kind that anydnn has for it."""

from __future__ import annotations

from functools import cache
from typing import Any

from anydnn.errors import Error, InputError, UnsupportedError


class Fail(Error):
    """An operator cannot take its operands, the device failed, or the run was terminated."""


class InvalidArgument(Error):
    """An input, or the name of an output, is wrong."""


class InvalidGraph(Error):
    """The model contradicts itself."""


class InvalidProtobuf(Error):
    """The file is no model."""


class ModelLoadCanceled(Error):
    """The options' cancellation flag is set."""


class NoSuchFile(Error):
    """The model's file is missing."""


class NotImplemented(Error):
    """anydnn or the device cannot do it."""


RAISED = (
    Fail,
    InvalidArgument,
    InvalidGraph,
    InvalidProtobuf,
    ModelLoadCanceled,
    NoSuchFile,
    NotImplemented,
)
NEVER_RAISED = [
    type(name, (Error,), {"__doc__": "Programs catch it, but anydnn has no such failure."})
    for name in (
        *("DeviceReset", "EPFail", "EngineError", "ModelLoaded", "ModelRequiresCompilation"),
        *("NoModel", "NotFound", "RuntimeException"),
    )
]


@cache
def _both(theirs: type[Exception], ours: type[Exception]) -> type[Exception]:
    def reduce(self: Exception) -> Any:  # Pools of processes pickle their workers' errors.
        return _made, (theirs, ours, *self.args)

    return type(theirs.__name__, (theirs, ours), {"__reduce__": reduce, "__module__": __name__})


def _made(theirs: type, ours: type, *args: object) -> Exception:
    return _both(theirs, ours)(*args)


def also(kind: type[Exception], error: Error) -> Exception:
    """The error, made an instance of `kind` too."""
    return error if isinstance(error, kind) else _made(kind, type(error), *error.args)


def of_a_run(error: Error) -> Exception:
    if isinstance(error, InputError):
        return also(InvalidArgument, error)
    return also(NotImplemented if isinstance(error, UnsupportedError) else Fail, error)


def misuse(message: str) -> Exception:
    """What onnxruntime reports as a plain RuntimeError."""
    return also(RuntimeError, InputError(message))


def refusal(what: str, reason: str) -> Exception:
    return also(NotImplemented, UnsupportedError(f"anydnn does not support {what}: {reason}"))
