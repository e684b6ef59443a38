"""Sampled frequencies against the distribution."""

import itertools

import numpy as np
import pytest

import anydnn
from anydnn.network.options import Options
from anydnn.text.sampling import NOT_FINITE, Sampler, sampling_runner
from anydnn.text.settings import TextSettings
from tests.support.distributions import check_frequencies, distribution
from tests.support.toy_decoders import toy_decoder

LOGITS = np.random.default_rng(1).normal(0, 2, 203).astype(np.float32)
LOGITS[::7] = -np.inf
CASES = [
    {"temperature": 0.7, "top_k": 9, "top_p": 0.8},
    {"temperature": 1.3, "top_p": 0.6},
    {"temperature": 1},
    {"temperature": 2, "top_k": 200},
    {"temperature": 1, "top_k": 5, "repetition_penalty": 1.5},
    {"temperature": 1, "top_p": 0},
    {"temperature": 1, "top_p": 0, "top_k": 4},
    {"temperature": 1e-20, "top_k": 4},
]


def check(device, case):
    rows, seen = 4000, np.argsort(LOGITS)[-2:].tolist()
    runner = sampling_runner(Options(device))
    noise = np.random.default_rng(0)
    sampler = Sampler(runner, TextSettings(**case), noise, LOGITS.size, [seen] * rows)
    picked = sampler.pick(anydnn.to_device(np.tile(LOGITS, (rows, 1)), runner.device))
    check_frequencies(picked.numpy().ravel(), distribution(LOGITS, seen, **case))


@pytest.mark.parametrize("case", CASES, ids=str)
def test_frequencies_match_the_distribution(case):
    check("reference", case)


@pytest.mark.parametrize(
    "case", [CASES[0], *(pytest.param(x, marks=pytest.mark.large) for x in CASES[1:])], ids=str
)
def test_and_so_they_do_on_a_device(case, device):
    check(device, case)


def test_greedy_is_the_first_greatest_unless_that_is_not_finite(device):
    special = [0.0, -0.0, 1e-3, -1e-3, 3e38, -3e38, np.inf, -np.inf, np.nan, -np.nan]
    logits = np.array([*itertools.product(special, repeat=3)], np.float32)
    runner, greedy = sampling_runner(Options(device)), TextSettings(temperature=0)
    sampler = Sampler(runner, greedy, np.random.default_rng(0), 3, [[]] * len(logits))
    expected = np.where(np.isfinite(logits.max(1)), logits.argmax(1), NOT_FINITE)
    picked = sampler.pick(anydnn.to_device(logits, device))
    np.testing.assert_array_equal(picked.numpy().ravel(), expected)


@pytest.mark.parametrize("case", CASES[:3], ids=str)
def test_no_token_is_drawn_unless_the_greatest_logit_is_finite(case):
    logits = np.tile(LOGITS, (4, 1))
    logits[0, 50], logits[1, 50], logits[2] = np.nan, np.inf, -np.inf
    runner, noise = sampling_runner(Options("reference")), np.random.default_rng(0)
    sampler = Sampler(runner, TextSettings(**case), noise, LOGITS.size, [[]] * 4)
    picked = sampler.pick(anydnn.to_device(logits, "reference")).numpy().ravel()
    assert (picked == NOT_FINITE).tolist() == [True, True, True, False]


def test_the_check_can_fail():
    drawn = np.random.default_rng(0).choice(203, 4000, p=distribution(LOGITS, temperature=1.15))
    with pytest.raises(AssertionError):
        check_frequencies(drawn, distribution(LOGITS, temperature=1))


def test_each_step_has_noise_of_its_own():
    runner = sampling_runner(Options("reference"))
    sampler = Sampler(runner, TextSettings(), np.random.default_rng(0), LOGITS.size, [[]])
    logits = anydnn.to_device(LOGITS[None], "reference")
    drawn = [sampler.pick(logits).numpy().item() for _ in range(200)]
    check_frequencies(drawn, distribution(LOGITS, temperature=1))


def test_a_seed_decides_the_tokens():
    generator = anydnn.Generator(toy_decoder("masked"), device="reference")
    drawn = [
        tuple(generator.tokens([3], max_tokens=8, temperature=5, seed=seed))
        for seed in (0, 0, 1, None, None)
    ]
    assert drawn[0] == drawn[1]
    assert len(set(drawn)) == 4
