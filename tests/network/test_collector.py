import gc

from anydnn.network.collector import uncollected
from tests.support.interrupting import at_every_point


def test_the_collector_runs_again_wherever_an_exception_strikes():
    paused = uncollected(lambda: gc.isenabled())
    assert not paused()
    assert {gc.isenabled() for _ in at_every_point(paused)} == {True}


def test_a_collector_that_the_user_stopped_stays_so():
    gc.disable()
    try:
        uncollected(int)()
        assert not gc.isenabled()
    finally:
        gc.enable()
