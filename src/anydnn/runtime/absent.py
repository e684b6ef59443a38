"""A GPU that is not there. Programs can be planned for it, and it keeps their kernels' sources."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NoReturn

from anydnn.errors import UnsupportedError
from anydnn.program import Source
from anydnn.runtime.reference import ReferenceDevice
from anydnn.target import Target


class _Unbuilt:
    max_group_size = 2**20

    def __getattr__(self, name: str) -> NoReturn:
        raise UnsupportedError("this GPU is only planned for, and runs no kernels")


class AbsentDevice(ReferenceDevice):
    def __init__(self, target: Target) -> None:
        super().__init__(target)
        self.sources: dict[Source, None] = {}

    def build(self, sources: Iterable[Source]) -> int:
        self.sources |= dict.fromkeys(sources)
        return 0

    def kernel(self, source: Source) -> Any:
        return _Unbuilt()
