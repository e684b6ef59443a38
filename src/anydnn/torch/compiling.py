"""From the graph that Dynamo captured to its forward and backward graphs in core ATen."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

import torch
from torch._decomp import core_aten_decompositions, get_decompositions
from torch._dynamo.backends.common import aot_autograd
from torch._functorch import config
from torch._functorch.partitioners import min_cut_rematerialization_partition

from anydnn.network.options import Options
from anydnn.torch.converters import CONVERTERS
from anydnn.torch.interpreter import Interpreter
from anydnn.torch.tensors import Transfers

_RETURNED = "anydnn returned"
# Operators that core ATen keeps whole or lacks, and whose own decompositions serve well.
_ALSO_DECOMPOSED = (
    "_native_batch_norm_legit",
    "_unsafe_masked_index",
    "_upsample_nearest_exact1d",
    "_upsample_nearest_exact2d",
    "_upsample_nearest_exact3d",
    "addmv",
    "col2im",
    "index_add",
    "linalg_vector_norm",
    "native_batch_norm",
    "native_group_norm",
    "native_group_norm_backward",
    "upsample_bicubic2d",
    "upsample_bilinear2d",
    "upsample_linear1d",
    "upsample_nearest1d",
    "upsample_nearest2d",
    "upsample_nearest3d",
    "upsample_trilinear3d",
)


@cache
def _decompositions() -> dict[Any, Callable[..., Any]]:
    more = get_decompositions([getattr(torch.ops.aten, name) for name in _ALSO_DECOMPOSED])
    table = {**more, **dict(core_aten_decompositions().items())}
    return {op: rule for op, rule in table.items() if str(op) not in CONVERTERS}


def backend(
    module: torch.fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Callable[..., Any]:
    """Compiles one captured graph. `options` are those of `anydnn.load`, and `trust_versions`."""
    given = {"tune": "max-autotune" in (mode or ""), **(options or {})}
    trust_versions = bool(given.pop("trust_versions", False))
    parsed = Options.parse(**given)
    transfers = Transfers(parsed.chosen_device(), trust_versions)

    def forward(graph: torch.fx.GraphModule, _: object) -> Interpreter:
        lasting = torch._guards.TracingContext.get().fw_metadata.static_input_indices
        return Interpreter(graph, parsed, transfers, lasting, graph.meta.get(_RETURNED))

    def backward(graph: torch.fx.GraphModule, _: object) -> Interpreter:
        return Interpreter(graph, parsed, transfers, (), None)

    compile_both = aot_autograd(
        fw_compiler=forward,
        bw_compiler=backward,
        decompositions=_decompositions(),
        partition_fn=_partition,
    )
    # A view costs a kernel nothing to take again, but would cost a copy to save.
    with config.patch(recompute_views=True, donated_buffer=False):
        return compile_both(module, example_inputs)  # type: ignore[no-any-return]


def _partition(joint: torch.fx.GraphModule, inputs: Any, **keywords: Any) -> tuple[Any, Any]:
    """Notes how many of the forward outputs are the caller's. The rest are saved for backward."""
    forward, backward = min_cut_rematerialization_partition(joint, inputs, **keywords)
    forward.meta[_RETURNED] = keywords["num_fwd_outputs"]
    return forward, backward
