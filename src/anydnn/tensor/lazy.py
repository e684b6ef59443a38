"""Large tensors that take up memory only while something uses their elements."""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin
from numpy.typing import DTypeLike

from anydnn.tensor.dtype import Array, DType


class LazyArray(NDArrayOperatorsMixin):
    """Stands for a read-only array. `np.asarray` gives it, and so does any use of its elements.

    `fetch` gives the same bytes each time, in an array that owns them, or raises.
    """

    def __init__(self, shape: tuple[int, ...], dtype: DType, fetch: Callable[[], Array]) -> None:
        self.shape, self.dtype, self.ndim, self.size = shape, dtype, len(shape), math.prod(shape)
        self.nbytes = self.size * dtype.itemsize
        self._fetch = fetch
        self._in_use: Callable[[], Array | None] = lambda: None

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        if (contents := self._in_use()) is None:
            contents = self._fetch()
            contents.flags.writeable = False
            self._in_use = weakref.ref(contents)
        return np.array(contents.view(self.dtype).reshape(self.shape), dtype, copy=copy)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        if any(isinstance(x, LazyArray) for x in options.get("out", ())):
            raise ValueError("output array is read-only")
        arrays = (np.asarray(x) if isinstance(x, LazyArray) else x for x in inputs)
        return getattr(ufunc, method)(*arrays, **options)

    def astype(self, dtype: DTypeLike, *, copy: bool = True) -> Any:
        return self if dtype == self.dtype and not copy else np.asarray(self).astype(dtype)

    def __getattr__(self, name: str) -> Any:
        # NumPy would take `__array_interface__` for the address of memory that stays.
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(name)
        return getattr(np.asarray(self), name)

    def __getitem__(self, index: Any) -> Any:
        return np.asarray(self)[index]

    def __iter__(self) -> Iterator[Any]:
        return iter(np.asarray(self))

    def __len__(self) -> int:
        return self.shape[0]

    def __reduce__(self) -> Any:
        return np.asarray(self).__reduce__()

    def __repr__(self) -> str:
        return f"LazyArray({self.dtype} {self.shape})"
