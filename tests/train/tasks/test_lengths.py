"""Batches by length."""

import numpy as np

from anydnn.train.tasks.lengths import by_length

LENGTHS = np.random.default_rng(0).integers(5, 200, 5000)


def epoch(seed):
    random = np.random.default_rng(seed)
    return by_length(random.permutation(4003), LENGTHS, 16, random)


def test_an_epoch_has_each_sample_once_with_little_padding():
    batches = epoch(1)
    assert sorted(np.concatenate(batches)) == list(range(4003))
    assert sorted(map(len, batches)) == [3] + [16] * 250
    widths = np.array([LENGTHS[batch].max() for batch in batches])
    assert widths @ list(map(len, batches)) < 1.03 * LENGTHS[:4003].sum()
    assert widths[0] == widths.max()
    assert abs(np.corrcoef(widths, np.arange(251) % 50)[0, 1]) < 0.2


def test_a_seed_fixes_the_batches_and_another_mixes_them():
    first, same, other = ([frozenset(x.tolist()) for x in epoch(seed)] for seed in (1, 1, 2))
    assert first == same
    assert not set(first) & set(other)


def test_without_chance_all_are_sorted():
    batches = by_length(np.arange(5000), LENGTHS, 16)
    assert LENGTHS[np.concatenate(batches)].tolist() == sorted(LENGTHS, reverse=True)
    assert by_length(np.arange(0), LENGTHS, 16) == []
