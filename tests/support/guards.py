"""Runs in which memory starts as poison, a launch may change only the buffers that it declares,
and a kernel must keep within the limits of the device's description."""

import re
import weakref
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

import numpy as np
import pyopencl as cl

from anydnn.expr.size import Scope
from anydnn.network.arenas import side_by_side
from anydnn.network.executable import Executable
from anydnn.program import arena_offsets
from anydnn.runtime.opencl import OpenCLDevice

GUARD = 4096
POISON = 0xFF
"""A NaN in every float type."""
COMMENT = re.compile(r"//.*")
EXTENSION = re.compile(r"asm|sub_group|EXTENSION (?!cl_khr_fp64)|atom_")
VNNI = re.compile(r'__asm(__)?\("[\w.]*vpdpbusd')
DOUBLE = re.compile(r"\bdouble|(?<![\w.])(\d+\.\d*|\.\d+|\d+(?=e))(e[-+]?\d+)?(?![\w.])")


class OverrunError(AssertionError):
    pass


class GuardedDevice(OpenCLDevice):
    """The same device, perhaps under another description. Each allocation lies between guards."""

    def __init__(self, device, target=None):
        super().__init__(device._listing, target or device.target)
        self._opened = device._session
        self._wholes = weakref.WeakKeyDictionary()
        self.watching = None

    def allocate_many(self, sizes):
        return list(map(self._guarded, sizes))

    def _guarded(self, nbytes):
        assert nbytes <= self.target.max_buffer_bytes
        poison = np.full(GUARD + int(nbytes) + GUARD, POISON, np.uint8)
        whole = cl.Buffer(self.queue.context, cl.mem_flags.COPY_HOST_PTR, hostbuf=poison)
        inside = whole.get_sub_region(GUARD, max(int(nbytes), 1))
        memory = self._pool.borrow(inside, inside.int_ptr, int(nbytes))
        self._wholes[memory] = whole
        return memory

    def check_limits(self, kernel, launch):
        target, text = self.target, COMMENT.sub("", kernel.source.text)
        argument_bytes = 16 * len(kernel.buffers) + kernel.size_bytes * len(kernel.sizes)
        local_bytes = cl.Kernel.from_int_ptr(launch._kernel.value).get_work_group_info(
            cl.kernel_work_group_info.LOCAL_MEM_SIZE, self.queue.device
        )
        assert kernel.group_size <= target.max_group_size
        assert argument_bytes <= target.max_argument_bytes
        assert target.nvidia_sm or local_bytes <= target.local_bytes
        assert target.nvidia_sm or not EXTENSION.search(VNNI.sub("", text))
        assert target.float64 or not DOUBLE.search(text), DOUBLE.search(text)

    def with_guards(self, memory):
        contents = np.empty(GUARD + memory.nbytes + GUARD, np.uint8)
        cl.enqueue_copy(self.queue, contents, self._wholes[memory])
        return contents

    def replay(self, launches, effects=()):
        for launch in launches:
            with self.watching(launch):
                super().replay([launch])
        super().replay([], effects)


class GuardedExecutable(Executable):
    def __init__(self, *arguments, **options):
        self._run, self._born = None, set()
        super().__init__(*arguments, **options)
        self._kernel_of = {x: k for batch in self._batches for x, k in batch.kernels.items()}
        for launch, kernel in self._kernel_of.items():
            self.device.check_limits(kernel, launch)

    def run(self, run):
        self._run, self._born, self.device.watching = run, set(), self._watching
        return super().run(run)

    def _span(self, buffer):
        memory, offset = self.location(buffer.id, self._run)
        nbytes = Scope(self._run.values).present(self.program.nbytes[buffer])
        return memory.whole or memory, memory.offset + offset, nbytes

    @contextmanager
    def _watching(self, launch):
        kernel, device = self._kernel_of[launch], self.device
        # Later in a chain, a new buffer may take the place of one that is still needed now.
        tenants = {buffer for buffer in kernel.unchained[0].buffers if buffer.id in self._homes}
        for buffer in tenants - self._born:
            memory, offset, nbytes = self._span(buffer)
            device.write(memory, np.full(nbytes + GUARD, POISON, np.uint8), offset)
        self._born.update(kernel.buffers)
        memories = {self._span(buffer)[0] for buffer in kernel.buffers}
        before = {memory: device.with_guards(memory) for memory in memories}
        yield
        changed = {memory: device.with_guards(memory) != before[memory] for memory in memories}
        for memory, offset, nbytes in map(self._span, kernel.written):
            changed[memory][GUARD + offset : GUARD + offset + nbytes] = False
        if any(bytes_.any() for bytes_ in changed.values()):
            raise OverrunError(f"{launch.name} for {kernel.nodes} wrote outside its buffers")


def _variables_with_guards(sizes, device):
    roomy = side_by_side([min(n + GUARD, device.target.max_buffer_bytes) for n in sizes], device)
    return (memory.part(0, nbytes) for memory, nbytes in zip(roomy, sizes, strict=True))


def _offsets_with_guards(arena, nbytes):
    return arena_offsets(arena, [size + GUARD for size in nbytes])


@contextmanager
def guarded():
    """Within it, networks on OpenCL must be on a GuardedDevice."""
    with ExitStack() as stack:
        stack.enter_context(patch("anydnn.network.building.Executable", GuardedExecutable))
        stack.enter_context(patch("anydnn.network.executable.arena_offsets", _offsets_with_guards))
        stack.enter_context(patch("anydnn.network.store.side_by_side", _variables_with_guards))
        yield
