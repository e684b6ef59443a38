"""Tokens from every form of decoder, against the formula."""

import itertools
import threading

import numpy as np
import onnx
import pytest

import anydnn
from anydnn.network.growing import Growing
from anydnn.text import caching, decoding
from tests.support.interrupting import at_every_point
from tests.support.toy_decoders import CONTEXT, FORMS, WEIGHTS, by_row, greedy, toy_decoder

PROMPTS = [list(range(10, 29)), [7], [200, 3, 3, 90, 41, 8]]


@pytest.fixture(autouse=True)
def _short_chunks(monkeypatch):
    monkeypatch.setattr(caching, "CHUNKS", {"cpu": 8})
    monkeypatch.setattr(caching, "_NARROWEST_CHUNK", 5)


@pytest.fixture
def _ahead(monkeypatch):
    monkeypatch.setattr(decoding, "RUNNING_AHEAD", {"cpu", "gpu", "reference"})


@pytest.fixture
def steps(monkeypatch):
    """The shape of each step's new tokens."""
    shapes, step = [], caching.TokenStepper.step

    def noted(self, past, tokens, gaps):
        shapes.append(tokens.shape)
        return step(self, past, tokens, gaps)

    monkeypatch.setattr(caching.TokenStepper, "step", noted)
    return shapes


def check_alone_and_together(generator, count):
    expected = [greedy(prompt, count) for prompt in PROMPTS]
    assert [list(generator.tokens(x, max_tokens=count)) for x in PROMPTS] == expected
    assert by_row(generator.tokens(PROMPTS, max_tokens=count), 3) == expected


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.usefixtures("_ahead")
def test_every_form_gives_the_formulas_tokens(form):
    check_alone_and_together(anydnn.Generator(toy_decoder(form), device="reference"), 4)


@pytest.mark.parametrize(
    "form", [pytest.param(x, marks=[pytest.mark.large] * (x != "grouped")) for x in FORMS]
)
def test_and_so_it_does_on_a_device(form, device):
    check_alone_and_together(anydnn.Generator(toy_decoder(form), device=device), 20)


def test_two_programs_serve_any_prompt_and_a_token_uploads_nothing(device, monkeypatch):
    generator = anydnn.Generator(toy_decoder("grouped"), device=device)
    for prompt in PROMPTS:
        tokens = generator.tokens(prompt, max_tokens=30)
        first = next(tokens)
        assert generator.model.stats.compilations == 2
        assert [first, next(tokens)] == greedy(prompt, 2)
    monkeypatch.setattr(device, "write", None)
    assert list(tokens) == greedy(PROMPTS[-1], 30)[2:]
    assert generator.model.stats.compilations == 2
    assert generator._latest._sampling.programs.bound == 0


@pytest.mark.usefixtures("_ahead")
def test_a_fixed_batch_takes_no_more_launches_than_one_sequence(device, monkeypatch):
    monkeypatch.setattr(caching, "FIXED_BATCHES", {device.kind: 3})
    # A profile keeps the kernels out of chains, whose ends depend on their sizes.
    generator = anydnn.Generator(toy_decoder("grouped"), device=device, profile=True)
    list(generator.tokens(PROMPTS[0], max_tokens=2))
    alone = generator.model.stats.kernels
    assert by_row(generator.tokens(PROMPTS, max_tokens=9), 3) == [greedy(x, 9) for x in PROMPTS]
    assert generator.model.stats.kernels <= alone + 1  # for the bias that hides the padding


@pytest.mark.parametrize("kinds", [set(), {"cpu", "gpu"}], ids=["in turn", "ahead"])
def test_tokens_make_no_arrays_of_the_cache_until_it_needs_more_room(kinds, device, monkeypatch):
    monkeypatch.setattr(decoding, "RUNNING_AHEAD", kinds)
    monkeypatch.setattr(caching, "_LEAST_SPARE", 8)
    monkeypatch.setattr(caching, "_SHARE_OF_THE_WEIGHTS", 10**6)
    generator, lengths = anydnn.Generator(toy_decoder("grouped"), device=device), []
    extend = Growing.extend

    def noted(self, inputs, values, is_awaited):
        lengths.append(values["past"])
        return extend(self, inputs, values, is_awaited)

    monkeypatch.setattr(Growing, "extend", noted)
    assert list(generator.tokens(PROMPTS[2], max_tokens=40)) == greedy(PROMPTS[2], 40)
    assert lengths == [0, 6, 16, 32]


@pytest.mark.usefixtures("_ahead")
def test_a_paused_stream_and_a_prompt_that_continues_it_each_keep_their_own(device):
    generator, prompt = anydnn.Generator(toy_decoder("grouped"), device=device), PROMPTS[0]
    expected, paused = greedy(prompt, 16), generator.tokens(prompt, max_tokens=16)
    for taken in (4, 8, 12):
        assert list(itertools.islice(paused, 4)) == expected[taken - 4 : taken]
        branch = [*prompt, *expected[: taken - taken // 4], 9]
        assert list(generator.tokens(branch, max_tokens=5)) == greedy(branch, 5)
    assert list(paused) == expected[12:]


def test_the_program_for_tokens_is_planned_while_the_prompts_is_built(device, monkeypatch):
    generator, build = anydnn.Generator(toy_decoder("grouped"), device=device), device.build
    builds, has_second_begun, waits = itertools.count(), threading.Event(), []

    def slow(sources):
        if next(builds):
            has_second_begun.set()
        waits.append(has_second_begun.wait(60))
        return build(sources)

    assert list(
        anydnn.Generator(toy_decoder("grouped"), device=device).tokens([1, 2], max_tokens=2)
    )
    monkeypatch.setattr(device, "build", slow)  # Any self-checks have now been passed.
    assert list(generator.tokens(PROMPTS[2], max_tokens=3)) == greedy(PROMPTS[2], 3)
    assert all(waits)


def test_a_ragged_batchs_cache_grows_in_place(device, monkeypatch):
    places, step = set(), caching.TokenStepper.step

    def noted(*arguments):
        places.add((past := step(*arguments)).arrays["past_key"].place.room)
        return past

    monkeypatch.setattr(caching.TokenStepper, "step", noted)
    list(anydnn.Generator(toy_decoder("grouped"), device=device).tokens(PROMPTS, max_tokens=30))
    assert len(places) == 1


@pytest.mark.parametrize("form", ["grouped", "merged", "uncached"])
def test_logits_are_computed_for_the_last_token_alone(form):
    generator = anydnn.Generator(toy_decoder(form), device="reference", debug=True)
    next(generator.tokens([5, 6, 7]))
    widths = {x.shape[1] for x in generator.model.values().values() if x.shape[2:] == (260,)}
    assert widths == {1}


@pytest.mark.parametrize(
    ("form", "expected"),
    [
        ("masked", [(3, 5), (3, 5), (3, 5), (3, 4)]),
        ("grouped", [(3, 5), (3, 5), (3, 5), (3, 4)]),
        ("merged", [(3, 19)]),
        ("square", [(3, 19)]),
        ("unplaced", [(3, 1)] * 19),
        ("grouped, counting", [(3, 1)] * 19),
    ],
)
def test_a_batch_is_read_in_the_chunks_that_its_graph_allows(form, expected, steps):
    list(anydnn.Generator(toy_decoder(form), device="reference").tokens(PROMPTS, max_tokens=1))
    assert steps == expected


@pytest.mark.parametrize("form", ["grouped", "merged", "square"])
def test_a_prompt_that_starts_as_the_last_did_reuses_its_cache(form, steps):
    generator, first = anydnn.Generator(toy_decoder(form), device="reference"), PROMPTS[0]
    answered = [*first, *generator.tokens(first, max_tokens=3)]
    for prompt, new in ([*answered, 5, 6], 3), ([*answered[:17], 9, 9], 2), ([4, *answered], 23):
        steps.clear()
        assert list(generator.tokens(prompt, max_tokens=2)) == greedy(prompt, 2)
        assert sum(width for _, width in steps) == new + 1


def test_new_weights_void_the_cache():
    generator = anydnn.Generator(toy_decoder("grouped"), device="reference")
    generator.model.write("wv", -WEIGHTS["wv"])
    assert list(generator.tokens(PROMPTS[0], max_tokens=3)) != greedy(PROMPTS[0], 3)
    generator.model.write("wv", WEIGHTS["wv"])
    assert list(generator.tokens(PROMPTS[0], max_tokens=3)) == greedy(PROMPTS[0], 3)


@pytest.mark.usefixtures("_ahead")
def test_a_step_is_queued_before_the_last_token_is_read_and_none_blocks(device, steps, monkeypatch):
    generator = anydnn.Generator(toy_decoder("grouped"), device=device)
    monkeypatch.setattr(device, "read", None)
    seen = [(x, steps.count((1, 1))) for x in generator.tokens(PROMPTS[2], max_tokens=4)]
    assert seen == list(zip(greedy(PROMPTS[2], 4), [1, 2, 3, 3], strict=True))


@pytest.mark.usefixtures("_ahead")
def test_the_step_beyond_a_stop_leaves_no_trace(device):
    generator, prompt = anydnn.Generator(toy_decoder("grouped"), device=device), PROMPTS[0]
    answer = list(generator.tokens(prompt, stop=greedy(prompt, 3)[-1]))
    room = generator._latest.kept.past.arrays["past_key"].place.room
    longer = [*prompt, *answer[:-1], 5, 6]
    assert list(generator.tokens(longer, max_tokens=4)) == greedy(longer, 4)
    assert generator._latest.kept.past.arrays["past_key"].place.room is room


def test_running_ahead_changes_no_seeded_token(monkeypatch):
    def sampled(kinds):
        monkeypatch.setattr(decoding, "RUNNING_AHEAD", kinds)
        generator = anydnn.Generator(toy_decoder("unplaced"), device="reference")
        keywords = {"temperature": 2, "repetition_penalty": 2, "seed": 3, "stop": [*range(50)]}
        return list(generator.tokens(PROMPTS, max_tokens=6, **keywords))

    assert sampled({"reference"}) == sampled(set())


@pytest.mark.usefixtures("_ahead")
def test_streams_that_share_a_start_do_not_disturb_each_other(device):
    generator = anydnn.Generator(toy_decoder("grouped"), device=device)
    prompts = [PROMPTS[0], [*PROMPTS[0], 1], [*PROMPTS[0][:17], 2]]
    streams = [generator.tokens(prompt, max_tokens=12) for prompt in prompts]
    taken = list(map(list, zip(*zip(*streams, strict=True), strict=True)))
    assert taken == [greedy(prompt, 12) for prompt in prompts]


@pytest.mark.parametrize("method", ["replay", "peek", "flush"])
@pytest.mark.usefixtures("_ahead")
def test_after_an_interruption_the_next_call_is_right(method, device, monkeypatch):
    generator, prompt = anydnn.Generator(toy_decoder("grouped"), device=device), PROMPTS[0]
    longer = [*prompt, *greedy(prompt, 2), 8]
    for moment in range(7):
        calls, usual = itertools.count(), getattr(device, method)

        def interrupted(*arguments, calls=calls, usual=usual, moment=moment):
            result = usual(*arguments)
            if next(calls) == moment:
                raise KeyboardInterrupt
            return result

        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(device, method, interrupted)
            list(generator.tokens(prompt, max_tokens=10))
        assert list(generator.tokens(longer, max_tokens=4)) == greedy(longer, 4)


@pytest.mark.parametrize("stride", [499, pytest.param(13, marks=pytest.mark.large)])
@pytest.mark.usefixtures("_ahead")
def test_and_so_it_is_wherever_a_token_was_interrupted(stride, device):
    generator, prompt = anydnn.Generator(toy_decoder("grouped"), device=device), PROMPTS[2]
    longer = [*prompt, *greedy(prompt, 4), 8]
    expected, streams = greedy(longer, 3), []

    def begin():
        streams[:] = [generator.tokens(prompt, max_tokens=9)]
        assert list(itertools.islice(streams[0], 3)) == greedy(prompt, 3)

    begin()
    for _ in at_every_point(lambda: next(streams[0]), stride):
        assert list(generator.tokens(longer, max_tokens=3)) == expected
        begin()


@pytest.mark.parametrize("form", ["grouped", "masked"])
def test_a_row_that_fills_the_context_does_not_end_the_others(form):
    generator = anydnn.Generator(toy_decoder(form), device="reference")
    long = list(range(CONTEXT - 2))
    with pytest.warns(UserWarning, match="cut short at the model's context of 96"):
        rows = by_row(generator.tokens([long, [4, 5]], max_tokens=5), 2)
    assert rows == [greedy(long, 2), greedy([4, 5], 5)]


@pytest.mark.parametrize("form", ["grouped", "unplaced"])
def test_the_penalty_is_for_each_rows_own_tokens(form):
    generator = anydnn.Generator(toy_decoder(form), device="reference")
    prompts = [[*x, *greedy(x, 3)] for x in PROMPTS[1:]]
    expected = [greedy(prompt, 10, penalty=3) for prompt in prompts]
    assert expected != [greedy(prompt, 10) for prompt in prompts]
    assert by_row(generator.tokens(prompts, max_tokens=10, repetition_penalty=3), 2) == expected


@pytest.mark.usefixtures("_ahead")
def test_logits_that_are_not_finite_are_an_error(device):
    generator, head = (
        anydnn.Generator(toy_decoder("grouped"), device=device),
        WEIGHTS["head"].copy(),
    )
    head[3, 77] = np.nan
    generator.model.write("head", head)
    with pytest.raises(anydnn.ModelError, match="logits after 2 tokens are not finite"):
        next(generator.tokens([1, 2]))
    generator.model.write("head", WEIGHTS["head"])
    assert list(generator.tokens([1, 2], max_tokens=2)) == greedy([1, 2], 2)


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        ([], "the prompt is empty"),
        ([[1], []], "prompt 1 is empty"),
        ([1] * CONTEXT, "has 96 tokens, but the model's context holds 96"),
        ([1, -1], "the token -1, but the model's are 0 to 259"),
        ([260], "the token 260"),
        ([1.5], "whole numbers"),
        ("hello", "whole numbers"),
        ([1, [2]], "whole numbers"),
    ],
)
def test_a_bad_prompt_is_refused_at_the_call(prompt, message):
    with pytest.raises(anydnn.InputError, match=message):
        anydnn.Generator(toy_decoder("masked"), device="reference").tokens(prompt)


def test_a_cache_that_drops_tokens_is_refused():
    model = toy_decoder("masked")
    model.graph.output[1].name = "present_key_values_key"
    cut = onnx.helper.make_node(
        "Slice", ["present_key", "from", "to", "axis"], [model.graph.output[1].name]
    )
    model.graph.node.append(cut)
    for name, number in {"from": -4, "to": CONTEXT, "axis": 2}.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.array([number]), name))
    with pytest.raises(anydnn.UnsupportedError, match="drops tokens"):
        list(anydnn.Generator(model, device="reference").tokens([1, 2], max_tokens=9))


def test_what_is_no_decoder_is_named():
    extra, encoder, static = (toy_decoder("masked") for _ in range(3))
    extra.graph.input.add().CopyFrom(extra.graph.input[0])
    extra.graph.input[-1].name = "pixel_mask"
    encoder.graph.output[0].name = encoder.graph.node[-1].output[0] = "last_hidden_state"
    static.graph.input[1].type.tensor_type.shape.dim[1].dim_value = 64
    for model, message in (extra, "pixel_mask"), (encoder, "no logits"), (static, "fixed sizes"):
        with pytest.raises(anydnn.UnsupportedError, match=message):
            anydnn.Generator(model, device="reference")
