"""The kernel selector: which template serves a problem, with which parameters, and why."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias

from anydnn.errors import InputError, UnsupportedError
from anydnn.kernels.accessors import Kernel
from anydnn.kernels.gemm.cpu import CpuGemm
from anydnn.kernels.gemm.portable import PortableGemm
from anydnn.kernels.gemm.scales import for_every_scale
from anydnn.kernels.gemm.tensor_cores import MmaGemm, WgmmaGemm
from anydnn.kernels.map import Map
from anydnn.kernels.ordering import Scan, Scatter, Sort
from anydnn.kernels.problems import GemmProblem, Problem
from anydnn.kernels.reduce import Reduce, Row
from anydnn.kernels.template import Context, Parameters, Template
from anydnn.kernels.window import Depthwise, Pooling

Override: TypeAlias = "str | tuple[str, Parameters]"
"""A template's name, alone or with values for some of its parameters."""

TEMPLATES: tuple[Template[Any], ...] = (
    *(Map(), Reduce(), Row(), Pooling(), Depthwise(), Scan(), Sort(), Scatter()),
    *(PortableGemm(), CpuGemm(), MmaGemm(), WgmmaGemm()),
)


@dataclass(frozen=True)
class Selection:
    template: str
    parameters: Parameters
    kernels: list[Kernel]
    verdicts: Mapping[str, str]
    """For each template of the family: why it refused, or how it ranked."""


def check_overrides(overrides: Mapping[str, Override]) -> None:
    names = [template.name for template in TEMPLATES]
    for override in overrides.values():
        if (override if isinstance(override, str) else override[0]) not in names:
            raise InputError(f"kernels: {override!r} is not one of {', '.join(names)}")


def _cheapest(
    template: Template[Any], problem: Problem, context: Context, fixed: Parameters
) -> tuple[float, Parameters]:
    candidates = list(template.candidates(problem, context))
    unknown = [key for key in fixed if key not in candidates[0]]
    if unknown:
        raise InputError(f"{template.name} has the parameters {list(candidates[0])}, not {unknown}")
    # Any split is valid, while a tile's parameters must be among those that were declared together.
    matching = [
        p for p in candidates if all(p[key] == fixed[key] for key in fixed if key != "splits")
    ]
    if not matching:
        raise UnsupportedError(
            f"{template.name} has no candidate with {dict(fixed)} on this device"
        )
    costs = (
        (template.estimate(problem, {**p, **fixed}, context), {**p, **fixed}) for p in matching
    )
    return min(costs, key=lambda pair: pair[0])


def select(problem: Problem, context: Context, override: Override | None = None) -> Selection:
    """The user's override if there is one, and else the candidate of lowest estimated cost."""
    forced, fixed = (override, {}) if isinstance(override, str) else override or (None, {})
    verdicts: dict[str, str] = {}
    ranked: list[tuple[float, Parameters, Template[Any]]] = []
    for template in (t for t in TEMPLATES if t.family == problem.family):
        refusal = template.refusal(problem, context)
        if refusal is None and forced not in (None, template.name):
            refusal = f"{forced} was asked for"
        if refusal is None:
            ranked.append((*_cheapest(template, problem, context, fixed), template))
        verdicts[template.name] = (
            f"refused: {refusal}" if refusal else f"estimated cost {ranked[-1][0]:.3g}"
        )
    if not ranked:
        reason = verdicts.get(forced or "", f"is not of the {problem.family} family")
        raise UnsupportedError(f"the kernel {forced} {reason}")
    _, parameters, template = min(ranked, key=lambda entry: entry[0])
    if isinstance(problem, GemmProblem) and not context.on_cpu:
        choose = partial(_cheapest, template, context=context, fixed=fixed)
        kernels = for_every_scale(template, problem, parameters, choose, context)
    else:
        kernels = template.kernels(problem, parameters, context)
    return Selection(template.name, parameters, kernels, verdicts)
