"""Keeping the best epoch of a fit, and stopping early."""

import numpy as np
import pytest

import anydnn
from tests.support.train_helpers import assert_weights, batch_of, convnet, load

TRAINING, VALIDATION = [batch_of(8, (3, 6, 5))], [batch_of(16, (3, 6, 5), seed=1)]
EPOCHS = 12


def trainer_on(device, **options):
    return anydnn.Trainer(load(convnet(), device), optimizer=anydnn.Adam(0.2), **options)


def weights_of(trainer):
    return {name: x.copy() for name, x in trainer.model.weights.items()}


@pytest.mark.parametrize("options", [{}, {"lora": 2}], ids=str)
def test_the_best_epoch_stays_also_after_resuming(device, tmp_path, options):
    """The labels are noise, so validation soon gets worse."""
    plain, states = trainer_on(device, **options), {}

    def note(progress):
        states.setdefault(len(progress.history), weights_of(plain))

    history = plain.fit(TRAINING, EPOCHS, validation=VALIDATION, on_batch=note)
    ranks = [(-row["validation_accuracy"], row["validation_loss"]) for row in history]
    leaders = [1 + ranks.index(min(ranks[:count])) for count in range(1, EPOCHS + 1)]
    end = next(epoch for epoch, leader in enumerate(leaders, 1) if epoch - leader == 3)
    best, path = leaders[end - 1], tmp_path / "run.safetensors"
    assert end < EPOCHS

    def stop(progress):
        if progress.epoch == best + 1:
            first.save(path)
            raise KeyboardInterrupt

    chosen = {"validation": VALIDATION, "keep_best": True, "patience": 3}
    first, second = plain, trainer_on(device, **options)
    second.save(path)
    first.restore(path)
    with pytest.raises(KeyboardInterrupt):
        first.fit(TRAINING, EPOCHS, on_batch=stop, **chosen)
    second.restore(path)
    for trainer in (first, second):
        assert trainer.fit(TRAINING, EPOCHS, **chosen) == history[:end]
        assert trainer.best_epoch == best
        assert_weights(weights_of(trainer), states[best], 0)
    assert not all(np.array_equal(x, states[end][name]) for name, x in states[best].items())


@pytest.mark.parametrize("option", [{"keep_best": True}, {"patience": 1}], ids=str)
def test_it_takes_validation(option):
    with pytest.raises(anydnn.InputError, match="only validation can tell"):
        trainer_on("reference").fit(TRAINING, 2, **option)
