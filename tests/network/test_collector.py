import gc

from anydnn.network.collector import lasting, uncollected
from tests.support.interrupting import at_every_point


def test_the_collector_runs_again_wherever_an_exception_strikes():
    paused = uncollected(lambda: gc.isenabled())
    assert not paused()
    assert {gc.isenabled() for _ in at_every_point(paused)} == {True}


def test_lasting_objects_grow_old_at_once_and_frozen_ones_stay_so():
    frozen, made = gc.get_freeze_count(), lasting(list)()
    assert gc.get_freeze_count() == frozen
    assert frozen or any(x is made for x in gc.get_objects(generation=2))
    gc.freeze()
    try:
        lasting(list)()
        assert gc.get_freeze_count()
    finally:
        gc.unfreeze()


def test_a_collector_that_the_user_stopped_stays_so():
    gc.disable()
    try:
        uncollected(int)()
        assert not gc.isenabled()
    finally:
        gc.enable()
