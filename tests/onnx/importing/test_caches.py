"""Decoders' caches under plain `run` and under a Generator: right, and not copied."""

import numpy as np
import pytest

import anydnn
from anydnn.program import Read
from tests.support import error
from tests.support.onnx_helpers import onnxruntime_session
from tests.support.toy_decoders import by_row, greedy, toy_decoder


def steps_beside_onnxruntime(model, oracle, gaps, counts):
    """Each row is padded on its right by its gap. It yields after each step."""
    empty = np.zeros((len(gaps), 1, 0, 8), np.float32)
    ours = theirs = {"past_key": empty, "past_value": empty}
    length, gaps = 0, np.array(gaps)[:, None]
    for count in counts:
        places, length = np.arange(length, length + count) + 0 * gaps, length + count
        feed = {
            "input_ids": (7 * places + gaps) % 260,
            "position_ids": places,
            "attention_mask": (np.arange(length) < length - gaps).astype(np.int64),
        }
        if "use_cache_branch" in {port.name for port in model.inputs}:
            feed["use_cache_branch"] = np.array([length > count])
        got, wanted = model.run(feed | ours, on_device=True), oracle.run(None, feed | theirs)
        before = {name: (x, np.array(x)) for name, x in ours.items()}
        ours = {"past_key": got["present_key"], "past_value": got["present_value"]}
        theirs = dict(zip(theirs, wanted[1:], strict=True))
        assert error(got["logits"].numpy()[:, 0], wanted[0][:, 0]) < 1e-5
        assert all(np.array_equal(x, held) for x, held in before.values())
        yield ours


def reads_of(model):
    stages = model.runner.inspection.executable.program.stages
    return sum(isinstance(step, Read) for stage in stages for step in stage.steps)


@pytest.mark.parametrize(("form", "reads"), [("grouped", 1), ("masked", 0), ("merged", 1)])
def test_a_token_extends_the_cache_in_place(device, form, reads):
    model, oracle = anydnn.load(toy_decoder(form), device=device), toy_decoder(form)
    steps = steps_beside_onnxruntime(model, onnxruntime_session(oracle), [0, 0], [3, *[1] * 9])
    rooms = [{x.place.room for x in cache.values()} for n, cache in enumerate(steps) if n]
    assert len(set().union(*rooms)) == 2
    assert (model.stats.compilations, reads_of(model)) == (2, reads)


def test_a_ragged_batch_changes_no_array_that_was_returned(device):
    model, oracle = anydnn.load(toy_decoder("grouped"), device=device), toy_decoder("grouped")
    caches = list(steps_beside_onnxruntime(model, onnxruntime_session(oracle), [0, 2], [4, 1, 1]))
    assert not np.array_equal(caches[0]["past_key"], caches[1]["past_key"].prefix(4, 2))


def test_a_generators_ragged_batch_grows_in_place_and_never_waits(device, monkeypatch):
    generator = anydnn.Generator(toy_decoder("grouped"), device=device)
    prompts = [list(range(10, 19)), [7], [200, 3, 3, 90]]
    pairs = generator.tokens(prompts, max_tokens=12)
    first = [next(pairs) for _ in range(2 * len(prompts))]
    monkeypatch.setattr(device, "copy_lines", None)
    assert by_row([*first, *pairs], 3) == [greedy(prompt, 12) for prompt in prompts]
    assert reads_of(generator.model) == 0
    writers = [x for x in generator.model.plan()["kernels"] if x["kernel"] == "map"]
    assert max(x["bytes"] for x in writers) < 3 * 20 * 8 * 4  # one of the two caches
