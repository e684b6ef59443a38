"""The options that `load`, `compile` and `Network` share."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import field, fields
from numbers import Integral
from typing import TYPE_CHECKING, Any

from anydnn.errors import InputError
from anydnn.records import record
from anydnn.runtime import Device, select_device
from anydnn.tensor import dtype as dtypes

if TYPE_CHECKING:
    from anydnn.compiler.settings import Settings
    from anydnn.kernels.selector import Override

USUAL_TUNING_SECONDS = 600

_STORED_AS = {"float16": dtypes.float16, "bfloat16": dtypes.bfloat16}
_PRECISIONS = (None, "float32", "tf32", *_STORED_AS)


@record
class Options:
    device: str | int | Device | None = None
    """A kind, an index or part of a name. By default ANYDNN_DEVICE, or else the best device."""
    precision: str | None = None
    """"float16" or "bfloat16" stores and multiplies float32 tensors in 16 bits. "tf32" stores
    float32, and rounds the factors of products to 11 bits where tensor cores take that."""
    optimize: bool = True
    """False turns off folding and fusion, so that each op has a kernel of its own."""
    tune: bool | float = False
    """Times the candidates for each fixed-size kernel, and keeps the fastest. A number is the
    budget in seconds for one program; True allows ten minutes."""
    tuning_file: str | os.PathLike[str] | None = None
    """Where the results of tuning are read and kept, in place of the cache."""
    profile: bool = False
    """Times each kernel, for `profile()`. Runs then wait for the device."""
    dump_dir: str | os.PathLike[str] | None = None
    """Where to write the graph after each pass, each kernel's source and the memory plan."""
    portable: bool = False
    """Uses only the plain OpenCL C 1.2 GPU kernels, whatever the device."""
    kernels: Mapping[str, Override] = field(default_factory=dict)
    """Templates to force, by a node's id or by family: {"gemm": "gemm_mma"}."""
    outputs: Sequence[str] | None = None
    """The ids of the nodes to return, in place of the declared outputs."""
    debug: bool = False
    """Keeps every node's value, for `values()`."""
    keep_float32: Sequence[str] = ()
    """Ids of nodes, or patterns for them, that `precision` leaves alone."""
    exact_shapes: bool = False
    """Compiles for each shape anew, so that no size is ever symbolic."""
    threads: int | None = None
    """The most cores that a CPU device uses. Other devices ignore it."""
    memory_limit: int | None = None
    """Bytes of the device's memory. A program that would need more computes some results twice."""

    @staticmethod
    def parse(**options: Any) -> Options:
        names = [option.name for option in fields(Options)]
        if unknown := [name for name in options if name not in names]:
            raise TypeError(f"{unknown[0]!r} is not an option; the options are {', '.join(names)}")
        parsed = Options(**options)
        if parsed.precision not in _PRECISIONS:
            raise InputError(
                "precision must be 'float32', 'tf32', 'float16' or 'bfloat16', "
                f"not {parsed.precision!r}"
            )
        for name in ("outputs", "keep_float32"):
            if isinstance(getattr(parsed, name), str):
                raise InputError(f"{name} must be a list of names, not one name")
        if not isinstance(parsed.tune, int | float) or not parsed.tune >= 0:
            raise InputError(
                f"tune must be True, False or a number of seconds, not {parsed.tune!r}"
            )
        for name in ("threads", "memory_limit"):
            number = 1 if (given := getattr(parsed, name)) is None else given
            if isinstance(number, bool) or not isinstance(number, Integral) or int(number) < 1:
                raise InputError(f"{name} must be a whole number from 1, not {given!r}")
        if parsed.kernels:
            from anydnn.kernels.selector import check_overrides

            check_overrides(parsed.kernels)
        return parsed

    def chosen_device(self) -> Device:
        return select_device(self.device).with_threads(self.threads)

    @property
    def tuning_seconds(self) -> float:
        return USUAL_TUNING_SECONDS if self.tune is True else self.tune

    def settings(self, device: Device) -> Settings:
        from anydnn.compiler.settings import Settings  # A cached program needs no compiler.

        target = device.target.portable() if self.portable else device.target
        precision = _STORED_AS.get(self.precision or "")
        chains = self.optimize and not self.profile
        return Settings(
            target,
            precision,
            self.optimize,
            dict(self.kernels),
            self.keep_float32,
            chains=chains,
            tf32=self.precision == "tf32" and target.multiplies_tf32,
            memory_limits=[] if self.memory_limit is None else [(int(self.memory_limit), 1.0)],
        )
