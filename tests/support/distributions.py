"""What a sampler should draw from, and whether it did."""

import numpy as np


def distribution(logits, seen=(), *, temperature, top_k=0, top_p=1, repetition_penalty=1):
    logits, seen = np.array(logits, np.float64), list(seen)
    logits[seen] = np.minimum(logits[seen] * repetition_penalty, logits[seen] / repetition_penalty)
    order = np.argsort(-logits, kind="stable")[: top_k or None]
    weights = np.exp((logits[order] - logits.max()) / temperature)
    count = 1 + np.searchsorted(np.cumsum(weights), top_p * weights.sum())
    chances = np.zeros(len(logits))
    chances[order[:count]] = weights[:count] / weights[:count].sum()
    return chances


def check_frequencies(tokens, chances):
    """Pearson's test, with the rare tokens as one. A right sampler fails once in some thousands."""
    counts, expected = np.bincount(tokens, minlength=len(chances)), chances * len(tokens)
    assert not counts[chances == 0].any()
    is_common = expected >= 10
    counts, expected = (np.append(x[is_common], x[~is_common].sum()) for x in (counts, expected))
    statistic = ((counts - expected) ** 2 / np.maximum(expected, 1)).sum()
    assert statistic < len(counts) + 5 * np.sqrt(2 * len(counts))
