"""An exception between any two bytecodes leaves no wrong result, half step, held lock or leak."""

import gc

import numpy as np
import pytest

from anydnn.runtime import copying, select_device, staging, to_device
from anydnn.runtime.staging import StagingRing
from tests.support import interruption_cases as cases
from tests.support.interrupting import at_every_point, points_in

# The tracer can raise in a generator that is being closed, where no signal's handler runs.
pytestmark = pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")

WARM = [*cases.RUNS, *cases.CHANGING, *cases.TRAINING, cases.WritingATopology]


def sweep(kind, device, samples=None, orders=(0, 1), **options):
    """With no number of samples, at every point."""
    case = cases.warmed(kind, device)
    points = points_in(case.call, options.get("within", ""))
    case.check()
    for case.order in orders:
        stride, landed = 1 if samples is None else points // samples + case.order, 0
        for where in at_every_point(case.call, stride, **options):
            try:
                case.check()
                case.check_from_another_thread()
            except Exception as error:
                error.add_note(f"after an interruption at {where}")
                raise
            landed += 1
        case.check()
        assert landed > points / stride / 2


@pytest.mark.parametrize("kind", WARM)
def test_calls_are_right_after_an_interruption(device, kind):
    sweep(kind, device, 12 if kind is cases.Fitting else 50)


def test_at_every_point_of_setting_arguments_and_launching(device):
    sweep(cases.FixedShapes, device, within="launch.py")


@pytest.mark.parametrize("kind", [cases.StateUpdates, cases.Training])
def test_on_the_reference_device(kind):
    sweep(kind, select_device("reference"), 15, orders=[1])


def test_in_the_first_compilation(device):
    sweep(cases.FirstCompilation, device, 8, orders=[0])


@pytest.mark.parametrize("error", [MemoryError, TimeoutError])
@pytest.mark.parametrize("kind", [cases.ChangingShapes, cases.Writes, cases.Accumulating])
def test_after_other_exceptions(device, kind, error):
    sweep(kind, device, 30, orders=[1], error=error)


@pytest.mark.parametrize("again", [0, 1, 3])
@pytest.mark.parametrize("kind", [cases.ChangingShapes, cases.Accumulating])
def test_after_a_second_ctrl_c_during_the_first(device, kind, again):
    sweep(kind, device, 30, orders=[0], again=again)


def test_no_memory_is_lost_track_of(device):
    def call():
        device.allocate(1000), device.allocate(3000)

    gc.collect()
    before = device.allocated_bytes
    for where in at_every_point(call):
        assert device.allocated_bytes == before, where
        assert len({x.handle for x in [device.allocate(1000) for _ in range(3)]}) == 3, where


def test_uploads_through_the_staging_ring_stay_whole(device):
    ring = StagingRing(device._session.queue, segment_bytes=1024, segments=2)
    arrays = [to_device(np.zeros(size, np.int32), device) for size in (600, 100, 300)]

    def upload(array, first):
        contents = first + np.arange(array.shape[0], dtype=np.int32)
        ring.upload(array.memory.handle, 0, contents)
        return contents

    for number, where in enumerate(at_every_point(lambda: upload(arrays[0], -999))):
        wanted = [upload(array, number) for array in arrays]
        assert all(map(np.array_equal, arrays, wanted)), where


def test_transfers_on_several_threads_stay_whole(device, monkeypatch):
    monkeypatch.setattr(staging, "LARGE_BYTES", 512)
    monkeypatch.setattr(copying, "_LONGEST_PIECE", 600)
    ring = StagingRing(device._session.queue, segment_bytes=1024, segments=2)
    memory = device.allocate(1600)

    def there_and_back(first):
        contents, back = first + np.arange(400, dtype=np.int32), np.empty(400, np.int32)
        ring.upload(memory.handle, 0, contents)
        assert ring.download(memory.handle, 0, back) == 0
        return contents, back

    for number, where in enumerate(at_every_point(lambda: there_and_back(-999))):
        assert np.array_equal(*there_and_back(number)), where


@pytest.mark.large
@pytest.mark.parametrize("kind", WARM)
def test_at_every_point(device, kind):
    sweep(kind, device, 3000 if kind is cases.Fitting else None)


@pytest.mark.large
@pytest.mark.parametrize("kind", [cases.FirstCompilation, cases.FirstStep])
@pytest.mark.parametrize("within", ["", "/network/", "/runtime/"])
def test_throughout_the_first_compilation(device, kind, within):
    sweep(kind, device, 200, orders=[0], within=within)


@pytest.mark.large
def test_real_signals(device):
    assert cases.campaign(20_000, device) == 0


def test_an_interruption_in_a_variants_hash_stays_an_interruption(device):
    case = cases.warmed(cases.Restoring, device)
    programs = case.trainer._runner.programs
    assert len(list(at_every_point(lambda: programs.origins(str)))) > 10
