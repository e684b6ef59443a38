"""The kernel selector: which template serves a problem, with which parameters, and why."""

from __future__ import annotations

import inspect
from collections.abc import Container, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from anydnn.errors import InputError, UnsupportedError
from anydnn.kernels.chain import WIDE_THREADS, is_small
from anydnn.kernels.cpu.attention import CpuAttention, CpuSplitAttention
from anydnn.kernels.cpu.gemm import CpuGemm
from anydnn.kernels.cpu.gemv import CpuGemv
from anydnn.kernels.few_rows import FewRows
from anydnn.kernels.gemm import GemmMember, Needs
from anydnn.kernels.matrix.gemm import MatrixGemm
from anydnn.kernels.nvidia.attention import MmaAttention, WgmmaAttention
from anydnn.kernels.nvidia.few_rows import MmaGemv
from anydnn.kernels.nvidia.float32 import MmaTf32, WgmmaSplit, WgmmaTf32
from anydnn.kernels.nvidia.split_attention import MmaSplitAttention
from anydnn.kernels.nvidia.unpacking import MmaMember, WgmmaMember
from anydnn.kernels.portable.attention import PortableAttention, PortableSplitAttention
from anydnn.kernels.portable.few_rows import PortableGemv
from anydnn.kernels.portable.forest import Forest
from anydnn.kernels.portable.gemm import PortableGemm
from anydnn.kernels.portable.gemv import Gemv
from anydnn.kernels.portable.map import Map
from anydnn.kernels.portable.ordering import Scan, Scatter, Sort
from anydnn.kernels.portable.reduce import Reduce, Row
from anydnn.kernels.portable.window import Depthwise, Pooling
from anydnn.kernels.problems import GemmProblem, Problem
from anydnn.kernels.scales import for_every_scale, for_few_rows
from anydnn.kernels.source import digest_of_code
from anydnn.kernels.template import Parameters, Site, Template
from anydnn.program import Kernel
from anydnn.target import Target
from anydnn.tensor.dtype import DType

Override: TypeAlias = "str | tuple[str, Parameters]"
"""A template's name, alone or with values for some of its parameters."""
Choice: TypeAlias = "tuple[str, Parameters]"


def _tiled_member(problem: GemmProblem, site: Site) -> GemmMember:
    members = (t for t in reversed(TEMPLATES) if isinstance(t, GemmMember) and t is not _GEMV)
    tiled = (x for x in members if not isinstance(x, FewRows))
    return next(x for x in tiled if not (x.refusal(problem, site) or x.reluctance(problem, site)))


def member_for_few_rows(problem: GemmProblem, site: Site) -> FewRows | None:
    """The one that takes these operands, whatever the number of rows."""
    members = (t for t in reversed(TEMPLATES) if isinstance(t, FewRows))
    return next((x for x in members if not x.refusal_of_operands(problem, site)), None)


_GEMV = Gemv(_tiled_member)
TEMPLATES: list[Template[Any]] = [
    *(Map(), Reduce(), Row(), Pooling(), Depthwise(), Scan(), Sort(), Scatter(), Forest()),
    *(PortableGemm(), _GEMV, PortableGemv(), PortableAttention(), PortableSplitAttention()),
    *(CpuGemm(), CpuGemv(), CpuAttention(), CpuSplitAttention()),
    *(MatrixGemm(), MmaMember(), WgmmaMember(), MmaTf32(), WgmmaTf32(), WgmmaSplit(), MmaGemv()),
    *(MmaAttention(), WgmmaAttention(), MmaSplitAttention()),
]
"""The more special comes later. A template that is listed here needs no edit elsewhere."""

FAMILIES = frozenset(template.family for template in TEMPLATES)


class Candidate(NamedTuple):
    cost: float
    template: Template[Any]
    parameters: Parameters

    @property
    def spellings(self) -> tuple[Choice, Choice]:
        """A tuning file may leave out the form, which the other parameters imply."""
        others = {key: value for key, value in self.parameters.items() if key != "form"}
        return (self.template.name, self.parameters), (self.template.name, others)


@dataclass(frozen=True)
class Selection:
    template: str
    ways: list[list[Kernel]]
    """Several, if a product has kernels for several ranges of m."""
    limits: list[int]
    verdicts: Mapping[str, str]
    """For each template of the family: why it refused, or how it ranked."""


def template_named(name: str | None) -> Template[Any] | None:
    return next((template for template in TEMPLATES if template.name == name), None)


def generator_version() -> str:
    """A digest of all the code that has a say in a kernel's text."""
    return digest_of_code(*(Path(inspect.getfile(type(t))).parent for t in TEMPLATES))


def trial_of(kernel: Kernel, target: Target, forced: Container[str]) -> str | None:
    template = template_named(kernel.source.template)
    is_asked_for = template and template.needs_a_trial and template.name in forced
    return template.trial(kernel, target) if template and not is_asked_for else None


def is_chainable(link: Kernel, target: Target) -> bool:
    template = template_named(link.source.template)
    return template is not None and template.joins_chains and is_small(link, target)


def suits_a_wide_chain(link: Kernel, target: Target) -> bool:
    if (template := template_named(link.source.template)) and not template.has_barriers:
        return is_chainable(link, target)
    return bool(template and template.joins_chains) and is_small(link, target, WIDE_THREADS)


def product_needs(target: Target, dtype: DType, override: Override | None) -> Needs:
    """Those of the member that is forced, or else of the most special one for this type."""
    forced, _ = _name_and_parameters(override)
    members = [t for t in TEMPLATES if isinstance(t, GemmMember) and forced in (None, t.name)]
    return next(filter(None, (member.needs(target, dtype) for member in members[::-1])), Needs())


def check_overrides(overrides: Mapping[str, Override]) -> None:
    names = [template.name for template in TEMPLATES]
    for override in overrides.values():
        name, parameters = _name_and_parameters(override)
        if name not in names:
            raise InputError(f"kernels: {override!r} is not one of {', '.join(names)}")
        if not isinstance(splits := parameters.get("splits", 1), int) or splits < 1:
            raise InputError(f"kernels: splits must be a whole number from 1, not {splits!r}")


def _candidates(
    template: Template[Any], problem: Problem, site: Site, fixed: Parameters
) -> list[Candidate]:
    declared = list(template.candidates(problem, site))
    if unknown := [key for key in fixed if key not in declared[0]]:
        raise InputError(f"{template.name} has the parameters {list(declared[0])}, not {unknown}")
    # Any split may be asked for, while a tile's parameters must have been declared together.
    matching = [
        {**p, **fixed}
        for p in declared
        if all(p.get(k) == fixed[k] for k in fixed if k != "splits")
    ]
    if not matching:
        raise UnsupportedError(
            f"{template.name} has no candidate with {dict(fixed)} on this device"
        )
    found = [Candidate(template.estimate(problem, p, site), template, p) for p in matching]
    if not (paces := dict(site.target.paces)):
        return found
    return [x._replace(cost=x.cost * paces.get(template.tile_name(x.parameters), 1)) for x in found]


def _name_and_parameters(override: Override | None) -> tuple[str | None, Parameters]:
    return (override, {}) if isinstance(override, str) else override or (None, {})


def family_of(override: Override) -> str:
    return next(t.family for t in TEMPLATES if t.name == _name_and_parameters(override)[0])


def _refusal(template: Template[Any], problem: Problem, site: Site) -> str | None:
    takes_in_more = isinstance(problem, GemmProblem) and (problem.twins or problem.row_sums)
    if takes_in_more and not isinstance(template, FewRows):
        return "it computes one product, and no norm"
    return template.refusal(problem, site)


def rank(
    problem: Problem, site: Site, override: Override | None = None
) -> tuple[list[Candidate], dict[str, str]]:
    """Every candidate, the cheapest by estimate first, and each template's verdict."""
    forced, fixed = _name_and_parameters(override)
    ranked: list[Candidate] = []
    verdicts: dict[str, str] = {}
    for template in (t for t in TEMPLATES if t.family == problem.family):
        refusal = _refusal(template, problem, site)
        if refusal is None and forced not in (None, template.name):
            refusal = f"{forced} was asked for"
        elif refusal is None and not forced:
            refusal = template.reluctance(problem, site)
        found = [] if refusal else _candidates(template, problem, site, fixed)
        verdicts[template.name] = (
            f"refused: {refusal}" if refusal else f"estimated cost {min(c.cost for c in found):.3g}"
        )
        ranked += found
    if not ranked:
        reason = verdicts.get(forced or "", f"is not of the {problem.family} family")
        raise UnsupportedError(f"the kernel {forced} {reason}")
    return sorted(ranked, key=lambda candidate: candidate.cost), verdicts


def select(
    problem: Problem, site: Site, override: Override | None, measured: Choice | None
) -> Selection:
    """Among what the user's override allows: what was tuned, or else the lowest estimated cost."""
    ranked, verdicts = rank(problem, site, override)
    tuned = next((c for c in ranked if measured in c.spellings), None)
    _, template, parameters = tuned or ranked[0]
    how = "tuned" if tuned else verdicts[template.name]
    details = f", with {dict(parameters)}" if parameters else ""
    verdicts[template.name] = f"chosen: {how}{details}"

    def cheapest(scaled: Problem) -> tuple[float, Parameters]:
        found = _candidates(template, scaled, site, _name_and_parameters(override)[1])
        return min(((c.cost, c.parameters) for c in found), key=lambda pair: pair[0])

    if not isinstance(problem, GemmProblem) or template is _GEMV:
        return Selection(template.name, [template.kernels(problem, parameters, site)], [], verdicts)
    few = member_for_few_rows(problem, site) if problem.b.is_decoded and not override else None
    if site.on_cpu:
        ways, limits = [template.kernels(problem, parameters, site)], list[int]()
    else:
        assert isinstance(template, GemmMember)
        gemv = None if override or few else Gemv(lambda *_: template)
        ways, limits = for_every_scale(template, problem, parameters, cheapest, site, gemv)
    first_ways, first_limits = for_few_rows(few, problem, site) if few else ([], [])
    return Selection(template.name, first_ways + ways, first_limits + limits, verdicts)
