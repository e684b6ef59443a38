"""The compiler from top to bottom."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from anydnn.compiler.bundles import bundle_maps
from anydnn.compiler.chains import with_chains
from anydnn.compiler.description import Implementation, Results, described
from anydnn.compiler.emit import Emitter, TuningTask, sequences
from anydnn.compiler.few_rows import absorb_norms
from anydnn.compiler.formats import choose_formats, lie_alike
from anydnn.compiler.fusion import Fusion
from anydnn.compiler.groups import Region
from anydnn.compiler.homes import Buffers
from anydnn.compiler.markers import Delivery
from anydnn.compiler.materialize import choose_stored
from anydnn.compiler.memory import plan_memory
from anydnn.compiler.overwriting import overwrite_gates
from anydnn.compiler.passes.adapters import join_adapters, remake_gated_inputs
from anydnn.compiler.passes.attention.fusing import fuse_attention
from anydnn.compiler.passes.attention.lowering import lower_attention
from anydnn.compiler.passes.codes import multiply_codes
from anydnn.compiler.passes.column_sums import drop_centres, split_column_sums
from anydnn.compiler.passes.destinations import mark_destinations
from anydnn.compiler.passes.empties import remove_empty_tensors
from anydnn.compiler.passes.expand import expand_primitives, expand_whole_primitives
from anydnn.compiler.passes.few_features import spread_few_features
from anydnn.compiler.passes.fold_scales import fold_scales
from anydnn.compiler.passes.group_norms import keep_groups_in_images
from anydnn.compiler.passes.growth import grow_outputs, growths_of, without_capacities
from anydnn.compiler.passes.heads import join_heads
from anydnn.compiler.passes.large_tensors import divide_large_tensors
from anydnn.compiler.passes.narrow_groups import join_narrow_groups
from anydnn.compiler.passes.narrowing import narrow_to_one_token
from anydnn.compiler.passes.quotients import correct_quotients
from anydnn.compiler.passes.replacements import lower_replacements
from anydnn.compiler.passes.scatters import unsort_scatters
from anydnn.compiler.passes.siblings import merge_sibling_products
from anydnn.compiler.passes.simplify import simplify
from anydnn.compiler.passes.strided_taps import skip_idle_taps
from anydnn.compiler.passes.tf32 import round_factors
from anydnn.compiler.passes.thin_inputs import widen_thin_inputs
from anydnn.compiler.passes.tied_tables import share_tied_tables
from anydnn.compiler.passes.unpacking import unpack_before_loops
from anydnn.compiler.passes.weights import extract_weights, weight_of
from anydnn.compiler.passes.widening import keep_delicate_values_wide
from anydnn.compiler.passes.winograd import use_winograd
from anydnn.compiler.precision import storage_types
from anydnn.compiler.recomputing import within_limit
from anydnn.compiler.rewrite import SEALED
from anydnn.compiler.settings import Settings
from anydnn.compiler.small_loops import with_small_loops_joined
from anydnn.compiler.state import update_in_place
from anydnn.expr.size import Guard
from anydnn.graph.movement import Arrange
from anydnn.graph.node import Value
from anydnn.graph.trace import Graph
from anydnn.program import Arena, Program, Read, Repeat, Stage, Step, kernels_in
from anydnn.tensor.dtype import Array

Pass = Callable[[Graph, Settings], Graph]

ALWAYS, WHEN_OPTIMIZING = True, False
PASSES: tuple[tuple[Pass, bool], ...] = (
    (unsort_scatters, WHEN_OPTIMIZING),
    (simplify, WHEN_OPTIMIZING),
    (fold_scales, WHEN_OPTIMIZING),
    (drop_centres, WHEN_OPTIMIZING),
    (join_narrow_groups, WHEN_OPTIMIZING),
    (spread_few_features, WHEN_OPTIMIZING),
    (widen_thin_inputs, WHEN_OPTIMIZING),
    (use_winograd, WHEN_OPTIMIZING),
    (lower_attention, ALWAYS),
    (expand_whole_primitives, ALWAYS),
    (remove_empty_tensors, ALWAYS),
    (keep_groups_in_images, WHEN_OPTIMIZING),
    (skip_idle_taps, WHEN_OPTIMIZING),
    (simplify, WHEN_OPTIMIZING),
    (fuse_attention, WHEN_OPTIMIZING),
    (narrow_to_one_token, WHEN_OPTIMIZING),
    (join_heads, WHEN_OPTIMIZING),
    (merge_sibling_products, WHEN_OPTIMIZING),
    (split_column_sums, WHEN_OPTIMIZING),
    (round_factors, WHEN_OPTIMIZING),
    (correct_quotients, ALWAYS),
    (share_tied_tables, WHEN_OPTIMIZING),
    (divide_large_tensors, ALWAYS),
    (extract_weights, ALWAYS),
    (unpack_before_loops, WHEN_OPTIMIZING),
    (join_adapters, WHEN_OPTIMIZING),
    (remake_gated_inputs, WHEN_OPTIMIZING),
    (grow_outputs, WHEN_OPTIMIZING),
    (lower_replacements, ALWAYS),
    (mark_destinations, ALWAYS),
)


class Compilation(NamedTuple):
    program: Program
    tasks: Mapping[str, TuningTask]
    constants: Mapping[str, Array]
    """Those that its recipes name by their digests."""


def compile_graph(
    graph: Graph,
    settings: Settings,
    results: Results,
    after_pass: Callable[[str, Graph], None] | None = None,
) -> Compilation:
    as_written = graph
    after_pass = after_pass or (lambda name, graph: None)
    after_pass("as_written", graph)
    graph = expand_primitives(graph, settings)
    after_pass("expand_primitives", graph)
    graph = multiply_codes(graph, settings)
    after_pass("multiply_codes", graph)
    graph, settings = keep_delicate_values_wide(graph, settings)
    after_pass("keep_delicate_values_wide", graph)
    for run_pass, is_required in PASSES:
        if is_required or settings.optimize:
            graph = run_pass(graph, settings)
            after_pass(run_pass.__name__, graph)

    buffers = Buffers(choose_formats(graph.nodes()), storage_types(graph, settings))
    stored = choose_stored(graph, buffers.formats, buffers.types, settings)
    graph = _skip_needless_deliveries(graph, stored, buffers)

    fusion = Fusion(Region(stored, {}, buffers, settings), settings, graph.scope)
    for name, value in graph.updates.items():
        fusion.updates[value] = buffers.variable(name, graph.variables[name])
    for reading in graph.readings:
        fusion.wait_for(reading.value, reading.meanings)
    # Recomputing takes a buffer to be whole before it is first read.
    fusion.place(graph.roots, shares_prefixes=settings.optimize and not settings.memory_limits)
    for sequence in sequences(fusion):
        if settings.optimize:
            absorb_norms(sequence.items, graph.scope)
        update_in_place(sequence, may_fault=sequence is fusion and bool(buffers.faults))
        if settings.optimize:
            bundle_maps(sequence)

    homes = {name: fusion.region.homes[value] for name, value in graph.outputs.items()}
    if settings.optimize:
        overwrite_gates(fusion, {home.buffer for home in homes.values()})
    emitter = Emitter(fusion, (home.buffer for home in homes.values()))
    stages = _split_at_reads(emitter.steps(fusion))
    emitter.check_overrides()
    if settings.chains and settings.target.kind == "cpu":
        stages = [with_small_loops_joined(steps, buffers, settings.target) for steps in stages]
    outside = {*buffers.lasting, *(home.buffer for home in homes.values())}
    loops = (step for steps in stages for step in steps if isinstance(step, Repeat))
    outside.update(buffer for loop in loops if loop.sizes for buffer in loop.sizes.buffers)
    limit = settings.target.max_buffer_bytes

    def arenas_for(steps: Sequence[Step]) -> list[tuple[Arena, ...]]:
        return plan_memory(_split_at_reads(steps), buffers.nbytes, outside, graph.scope, limit)

    steps = tuple(step for stage in stages for step in stage)
    for most, share in settings.memory_limits:
        steps = within_limit(steps, buffers, outside, graph.scope, most, share, arenas_for)
    stages, arenas = _split_at_reads(steps), arenas_for(steps)
    if settings.chains:
        stages = [with_chains(steps, buffers, settings.target) for steps in stages]
    growths = growths_of(graph)
    guards = _by_stage([without_capacities(x, growths) for x in graph.scope.guards], graph)

    used = {buffer for steps in stages for kernel in kernels_in(steps) for buffer in kernel.buffers}
    weights = {buffer: weight for buffer, weight in buffers.weights.items() if buffer in used}
    folded = (label for weight, _ in weights.values() for label in weight.labels)
    implementations = dict.fromkeys(folded, Implementation("folded into weights"))
    factors = None
    if graph.factors is not None:
        weight = weight_of(graph.factors)
        weights[factors := buffers.allocate(weight.layout).buffer] = weight, weight.layout
    program = Program(
        stages=tuple(Stage(*stage) for stage in zip(guards, arenas, stages, strict=True)),
        inputs=buffers.inputs,
        outputs={name: (home.buffer, home.layout) for name, home in homes.items()},
        variables=buffers.variables,
        weights={buffer: (weight.recipe, layout) for buffer, (weight, layout) in weights.items()},
        counters=buffers.counter_words,
        fault_word=buffers.fault_word,
        faults=tuple(buffers.faults),
        nodes=described(results, as_written, implementations | emitter.implementations),
        planned_for=dict(graph.scope.values),
        nbytes=buffers.nbytes,
        contents=emitter.contents,
        factors=factors,
        growths=growths,
    )
    constants = {name: x for weight, _ in weights.values() for name, x in weight.constants.items()}
    return Compilation(program, emitter.tasks, constants)


def _skip_needless_deliveries(graph: Graph, stored: set[Value], buffers: Buffers) -> Graph:
    """A value that is stored anyway, just as it must be delivered, is delivered by storing it."""
    claimed: set[Value] = set()

    def source(delivery: Value) -> Value:
        if not isinstance(delivery.op, Delivery):
            return delivery
        (x,), wanted = delivery.operands, buffers.layout_of(delivery)
        if x not in stored or x in claimed or not x.operands or isinstance(x.op, SEALED):
            return delivery
        given = buffers.layout_of(x)
        is_alike = given.dtype == wanted.dtype and lie_alike(given.format, wanted.format, x.shape)
        if not is_alike or given.padding or wanted.padding:
            return delivery
        claimed.add(x)
        if not isinstance(x.op, Arrange):
            buffers.formats[x] = wanted.format
        return x

    return graph.with_roots(source)


def _split_at_reads(steps: Sequence[Step]) -> list[tuple[Step, ...]]:
    stages: list[list[Step]] = [[]]
    for step in steps:
        stages[-1].append(step)
        stages += [[]] if isinstance(step, Read) else []
    return list(map(tuple, stages))


def _by_stage(guards: Sequence[Guard], graph: Graph) -> list[tuple[Guard, ...]]:
    """A guard is checked as soon as all of its symbols have values. Loops check their own."""
    guards = [guard for guard in guards if not graph.scope.loops_of(guard.symbols)]
    known_from: Mapping[str | int, int] = {
        name: stage for stage, reading in enumerate(graph.readings, 1) for name in reading.meanings
    }

    def stage_of(guard: Guard) -> int:
        return max((known_from.get(symbol, 0) for symbol in guard.symbols), default=0)

    return [
        tuple(guard for guard in guards if stage_of(guard) == stage)
        for stage in range(len(graph.readings) + 1)
    ]
