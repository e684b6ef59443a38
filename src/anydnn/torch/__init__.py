"""The backend of `torch.compile(module, backend="anydnn")`."""

from anydnn.torch.compiling import backend

__all__ = ["backend"]
