"""Data parallelism: the processes of one `mpiexec` job, each with its share of every batch."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from importlib import import_module
from typing import Any, TypeVar

import numpy as np

from anydnn.errors import InputError
from anydnn.network.store import WeightStore
from anydnn.runtime import Device, devices, select_device
from anydnn.tensor.dtype import Array
from anydnn.train.launchers import joined_job

S = TypeVar("S", Array, range)
T = TypeVar("T")

_BUCKET_BYTES = 1 << 24


class Ranks:
    """Outside `mpiexec` there is one rank, and MPI is not needed."""

    def __init__(self, communicator: Any = None) -> None:
        self._communicator = communicator
        self.rank: int = 0 if communicator is None else communicator.Get_rank()
        self.size: int = 1 if communicator is None else communicator.Get_size()

    def __repr__(self) -> str:
        return f"Ranks(rank={self.rank}, size={self.size})"

    @staticmethod
    @cache
    def world() -> Ranks:
        """The job that this process is part of. From now on, an uncaught error ends all of it."""
        if (communicator := joined_job()) is None:
            return Ranks()
        world, report = Ranks(communicator), sys.excepthook

        def report_and_fail(*error: Any) -> None:
            report(*error)
            world.fail()

        sys.excepthook = report_and_fail
        return world

    def fail(self) -> None:
        """Makes this process end the job when it exits: the others would wait for it for ever."""
        if self.size > 1:
            import_module("mpi4py.run").set_abort_status(1)

    def device(self, spec: str | None = None) -> Device:
        """The ranks on one machine take its GPUs in turn, unless `spec` names one device."""
        best = select_device(spec)
        wanted = (spec or os.environ.get("ANYDNN_DEVICE", "")).strip()
        if self.size == 1 or best.kind != "gpu" or wanted.isdecimal():
            return best
        alike = [
            device for device in devices() if (device.kind, device.driver) == ("gpu", best.driver)
        ]
        machine = self._communicator.Split_type(import_module("mpi4py.MPI").COMM_TYPE_SHARED)
        place: int = machine.Get_rank()
        machine.Free()
        return alike[place % len(alike)]

    def share(self, batch: S) -> S:
        """This rank's samples. Where there are fewer samples than ranks, it may have none."""
        return batch[self.rank :: self.size]

    def sum(self, numbers: Sequence[float]) -> list[float]:
        """Each number added up over all ranks."""
        totals = np.array(numbers, np.float64)
        if self.size > 1:
            self._communicator.Allreduce(totals.copy(), totals)
        return [float(total) for total in totals]

    def gathered(self, own: T) -> list[T]:
        """What each rank gives, in their order."""
        return list(self._communicator.allgather(own)) if self.size > 1 else [own]

    @contextmanager
    def together(self) -> Iterator[None]:
        """An InputError that any rank meets inside is raised by all, so that they stay in step."""
        own = None
        try:
            yield
        except InputError as error:
            own = error
        if self.size > 1 and self.sum([own is not None])[0]:
            messages = self._communicator.allgather(own and f"rank {self.rank}: {own}")
            raise own or InputError(next(filter(None, messages)))
        if own:
            raise own

    def sum_variables(self, store: WeightStore, names: Sequence[str], factor: float = 1.0) -> None:
        """Every rank's variables become the sum over ranks of `factor` times theirs."""
        pending = []  # Each bucket travels while the next is read from the device.
        for group in _buckets(store, names) if self.size > 1 else ():
            arrays = [store.contents(name) for name in group]
            is_double = any(array.dtype == np.float64 for array in arrays)
            bucket = np.concatenate(arrays, None, dtype=np.float64 if is_double else np.float32)
            np.multiply(bucket, factor, out=bucket)
            request = self._communicator.Iallreduce(import_module("mpi4py.MPI").IN_PLACE, bucket)
            pending.append((request, bucket, dict(zip(group, arrays, strict=True))))
        for request, bucket, old in pending:
            request.Wait()
            parts = np.split(bucket, np.cumsum([array.size for array in old.values()])[:-1])
            for (name, array), part in zip(old.items(), parts, strict=True):
                store.write(name, part.reshape(array.shape))

    def copy_first(self, store: WeightStore, names: Sequence[str]) -> None:
        """Every rank's variables become those of rank 0."""
        for name in names:
            array = store.read(name)
            self._communicator.Bcast(array.reshape(-1).view(np.uint8))
            store.write(name, array)


def _buckets(store: WeightStore, names: Sequence[str]) -> Iterator[list[str]]:
    group: list[str] = []
    nbytes = 0
    for name in names:
        group.append(name)
        nbytes += int(store.layout(name).nbytes)
        if nbytes >= _BUCKET_BYTES:
            yield group
            group, nbytes = [], 0
    if group:
        yield group
