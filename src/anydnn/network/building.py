"""From a graph to an Executable, by way of plainer kernels if the driver fails the first choice.

The compiler is imported when it is first needed, which with a cached program is never.
"""

from __future__ import annotations

import logging
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import asdict, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from anydnn.errors import DeviceError
from anydnn.graph.trace import Graph
from anydnn.network.arenas import Arenas
from anydnn.network.collector import uncollected
from anydnn.network.executable import Executable, packed_for
from anydnn.network.options import Options
from anydnn.network.preparing import prepared, refresh
from anydnn.network.store import WeightStore
from anydnn.network.trials import Trials
from anydnn.program import Program, Source
from anydnn.program.plan import plan
from anydnn.runtime import Background, Device
from anydnn.runtime.cache import DiskCache
from anydnn.target import Target
from anydnn.tensor.dtype import Array

if TYPE_CHECKING:
    from anydnn.compiler.description import Results
    from anydnn.compiler.pipeline import Compilation
    from anydnn.network.self_check import Apart

SMALLEST_GROUP = 16
"""Every portable template has a form for groups of this size."""
_MANY_NODES = 200
"""Planning so many takes about as long as a build worker does to start."""

_log = logging.getLogger("anydnn")


class Building:
    """What the driver has failed once is not tried again for the same model."""

    def __init__(
        self,
        device: Device,
        store: WeightStore,
        arenas: Arenas,
        options: Options,
        apart: Apart,
    ):
        self._apart = apart
        self._device, self._store, self._arenas, self._options = device, store, arenas, options
        self._most_threads = device.target.max_group_size
        self.builds = 0
        self.has_fallen_back = False
        self.tuned: list[dict[str, Any]] = []
        self.meanwhile: list[Callable[[], object]] = []
        """Other work for this thread, while the next program's kernels are being built."""

    def executable(self, graph: Graph, results: Results) -> Executable:
        with self._device.expecting_builds() if len(graph.nodes()) > _MANY_NODES else nullcontext():
            return self._executable(graph, results)

    @cached_property
    def _trials(self) -> Trials:
        return Trials(self._device)

    def _executable(self, graph: Graph, results: Results) -> Executable:
        from anydnn.network.self_check import check_first_uses, sources_of_checks

        try:
            program, _, constants = self._compiled(graph, results)
            is_checked = self._device.identity and not self._is_forced()
            kernels = [*program.kernels, *program.launches] if is_checked else []
            checks = sources_of_checks(kernels, self._device, self._apart)
            executable = self.bound(program, constants, checks)
            check_first_uses(kernels, self._device, self._apart)
        except DeviceError as error:
            target = self._target()
            is_special = target.header or (target.kind == "gpu" and target.matrix_instructions)
            if self._is_forced() or not is_special:
                raise
            cause = str(error).partition("\n")[0]
            message = f"{cause}. anydnn is using its portable kernels instead, which are slower."
            warnings.warn(message, RuntimeWarning, stacklevel=2)
            self.has_fallen_back, self._options = True, replace(self._options, portable=True)
            return self.executable(graph, results)
        sure = self._device.target.sure_group_size
        limits = {
            k: most for k, most in executable.crowded_kernels().items() if k.group_size > sure
        }
        if not limits:
            return executable
        if (crowded := min(limits, key=lambda k: k.group_size)).group_size <= SMALLEST_GROUP:
            raise DeviceError(
                f"{self._device.name} cannot run the kernel {crowded.source.entry} "
                f"in groups of {crowded.group_size} threads"
            )
        allowed = max(min(limits.values()), sure, SMALLEST_GROUP)
        self._most_threads = 1 << allowed.bit_length() - 1
        _log.info("compiling again, for groups of at most %d threads", self._most_threads)
        return self.executable(graph, results)

    def _is_forced(self) -> bool:
        """A template that must prove itself serves unproved if asked for, as in that proof."""
        from anydnn.kernels.selector import TEMPLATES

        forced = self._options.settings(self._device).forced_templates
        return any(x.name in forced for x in TEMPLATES if x.self_checks or x.needs_a_trial)

    def _target(self) -> Target:
        target = self._options.settings(self._device).target
        target = replace(target, max_group_size=min(target.max_group_size, self._most_threads))
        tried, instructions = self._trials.applied_to(target), target.matrix_instructions
        return replace(tried, matrix_instructions=instructions) if self._is_forced() else tried

    @uncollected
    def _compiled(self, graph: Graph, results: Results) -> Compilation:
        from anydnn.compiler.pipeline import compile_graph
        from anydnn.kernels.selector import generator_version, trial_of
        from anydnn.network.dump import Dump
        from anydnn.network.tuning import Tuner

        options = self._options
        dump = None if options.dump_dir is None else Dump(Path(options.dump_dir))
        settings, tuner = options.settings(self._device), Tuner(self._device, options)
        target = self._target()
        written = DiskCache("sources", f"{target}|{generator_version()}")
        settings = replace(settings, target=target, tuned=tuner.lookup, cache=written)
        settings = replace(settings, has_outsized_factor=self._store.has_outsized_factor)
        compiled = compile_graph(graph, settings, results, dump.graph if dump else None)
        if self._trials.names:
            kernels = (part for kernel in compiled.program.launches for part in kernel.unchained)
            needed = {trial_of(x, target, settings.forced_templates) for x in kernels}
            if self._trials.hold_any_of(needed):
                return self._compiled(graph, results)
        tuner.tune(compiled.tasks, options.tuning_seconds)
        if tuner.measured:
            self.tuned += [{"problem": key, **asdict(x)} for key, x in tuner.measured.items()]
            compiled = compile_graph(graph, settings, results)
        if dump:
            dump.plan(plan(compiled.program, graph.scope))
        return compiled

    def bound(
        self, program: Program, constants: Mapping[str, Array], others: Sequence[Source] = ()
    ) -> Executable:
        """`others` are built along with its own kernels."""
        device, store = self._device, self._store
        packed = packed_for(program, device, store)
        # The driver builds while NumPy prepares the weights; neither holds the interpreter's lock.
        building = Background(device.build, [*(x.source for x in packed.values()), *others])
        weights = prepared(program, store, device, constants)
        refresh(weights.values(), store, device)
        while self.meanwhile:
            self.meanwhile.pop()()
        self.builds += building.result()
        return Executable(program, packed, device, store, self._arenas)
