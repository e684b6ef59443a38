"""Lines of 16-bit numbers that start between two chunks, as 58 channels or heads of 36 do."""

import re

import numpy as np
import pytest

import anydnn
from anydnn import ops
from tests.support import Case, noise
from tests.support.products import TOLERANCES, by_formula, force, wide


def sources(network):
    return "".join(kernel["source"] for kernel in network.plan()["kernels"])


def alignments(network):
    return set(map(int, re.findall(r"#define fetch_.* copy_chunk.*, (\d+)\)", sources(network))))


@pytest.mark.parametrize(("length", "copied"), [(58, {4}), (116, {8}), (57, set())])
def test_a_product_copies_the_pieces_that_are_aligned(cores, length, copied):
    (device, instruction), case = cores, Case()
    a, b = noise(70, length, dtype="float16"), noise(length, length + 16, dtype="float16")
    a[1, 0] = np.inf  # It lies just beyond the first line's last piece.
    rest = noise(70, length + 16, dtype="float16")
    y = case.input(a) @ case.input(b) + case.input(rest)
    case.expect(y[::2], (wide(a) @ wide(b) + wide(rest))[::2], TOLERANCES["float16"])
    case.topology.output("whole", y)
    assert alignments(force(case, device, f"gemm_{instruction}")) == copied


def test_attention_copies_heads_in_pieces(cores):
    (device, instruction), case = cores, Case()
    tokens = [noise(1, 70, 2, 36, dtype="float16", seed=seed) for seed in range(3)]
    y = ops.scaled_dot_product_attention(
        *(ops.permute(case.input(x), (0, 2, 1, 3)) for x in tokens)
    )
    case.expect(y, by_formula(*(x.transpose(0, 2, 1, 3) for x in tokens)), 1e-3)
    network = case.check(device=device, kernels={"attention": f"attention_{instruction}"})
    assert alignments(network) == {8}


@pytest.mark.parametrize(("batch", "member"), [(2, "attention_split_mma"), (64, "attention_mma")])
def test_many_short_sentences_do_not_take_a_tokens_attention(pretended, batch, member):
    t = anydnn.Topology()
    heads = (t.input(name, (batch, 12, 14, 32), "float16") for name in "qkv")
    t.output("y", ops.scaled_dot_product_attention(*heads))
    assert [x["kernel"] for x in anydnn.Network(t, device=pretended).plan()["kernels"]] == [member]
