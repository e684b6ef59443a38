"""Memory, transfers, launches and device arrays, on every driver."""

import itertools
import weakref

import ml_dtypes
import numpy as np
import pytest

from anydnn.errors import DeviceError, OutOfMemoryError, UnsupportedError
from anydnn.program import Source
from anydnn.runtime import select_device, to_device
from anydnn.runtime.memory import Pool, size_class

ADD = Source(
    "add",
    """
KERNEL(4) ENTRY(__global long *x, int narrow, long wide) { x[get_global_id(0)] += narrow + wide; }
""",
)


def adding(device, memory, narrow, wide=0, groups=2):
    launch = device.kernel(ADD)
    launch.set_memory(0, memory)
    launch.set_integer(1, narrow, 4)
    launch.set_integer(2, wide, 8)
    launch.set_work(groups, 4)
    return launch


def zeros(device):
    return to_device(np.zeros(8, np.int64), device)


def check_transfers(device):
    source, destination = device.allocate(40), device.allocate(41)
    values = np.arange(10, dtype=np.int32)
    device.write(source, values)
    values[:] = -1
    device.write(source, np.array(77, np.int32), offset=12)
    device.write(destination, np.ones(41, np.uint8))
    device.zero(destination)
    device.copy(source, destination, 12, source_offset=8, destination_offset=8)
    out = np.empty(5, np.int32)
    device.read(destination, out, offset=4)
    assert out.tolist() == [0, 2, 77, 4, 0]
    with pytest.raises(ValueError, match="36 to 56"):
        device.read(source, out, offset=36)


def test_transfers(each_device):
    check_transfers(each_device)


def test_the_reference_device_holds_arrays_but_runs_no_kernels():
    reference = select_device("reference")
    check_transfers(reference)
    assert to_device([[1.5, 2.5]], reference).numpy().tolist() == [[1.5, 2.5]]
    with pytest.raises(UnsupportedError, match="runs no kernels"):
        reference.build([ADD])


@pytest.mark.parametrize("dtype", [bool, np.uint8, np.int64, ml_dtypes.bfloat16, ">f4"])
@pytest.mark.parametrize("shape", [(), (0, 3), (5, 3)])
def test_arrays_come_back_unchanged(each_device, dtype, shape):
    array = np.random.default_rng(0).integers(0, 100, shape).astype(dtype).T
    held = to_device(array, each_device)
    assert (held.shape, held.dtype) == (array.shape, np.dtype(dtype).newbyteorder("="))
    np.testing.assert_array_equal(np.asarray(held), array)


def test_format_and_padding_describe_the_buffer(device):
    array = np.arange(120, dtype=np.float32).reshape(2, 3, 4, 5)
    held = to_device(array, device, format="byxf", padding=1)
    raw = np.empty((2, 6, 7, 3), np.float32)
    device.read(held.memory, raw)
    np.testing.assert_array_equal(raw[:, 1:-1, 1:-1], array.transpose(0, 2, 3, 1))
    np.testing.assert_array_equal(held.numpy(), array)


def test_the_staging_ring_survives_wrapping_round(each_device):
    from anydnn.runtime.staging import StagingRing

    ring = StagingRing(each_device._session.queue, segment_bytes=1024, segments=2)
    expected = np.random.default_rng(0).integers(0, 256, 20_000, np.uint8)
    memory, start = each_device.allocate(expected.nbytes), 0
    for size in (1, 700, 700, 1024, 5000, 3, 12_572):
        piece = expected[start : start + size].copy()
        ring.upload(memory.handle, start, piece)
        piece[:] = 0
        start += size
    out = np.empty_like(expected)
    each_device.read(memory, out)
    np.testing.assert_array_equal(out, expected)


def test_large_transfers_go_round_the_ring_in_pieces(each_device):
    from anydnn.runtime.staging import StagingRing

    ring = StagingRing(each_device._session.queue, segment_bytes=3 * 2**20, segments=2)
    expected = np.random.default_rng(0).standard_normal((7, 700_001), np.float32)
    memory, given, back = each_device.allocate(expected.nbytes + 8), expected.copy(), 0 * expected
    ring.upload(memory.handle, 8, given)
    given[:] = 0
    assert ring.download(memory.handle, 8, back) == 0
    np.testing.assert_array_equal(back, expected)
    each_device.read(memory, given, 8)
    np.testing.assert_array_equal(given, expected)


def test_an_upload_needs_no_helper(device, monkeypatch):
    from anydnn.runtime import copying
    from anydnn.runtime.staging import StagingRing

    class LosingTheFirst:
        def put(self, job):
            piece, copied = job
            if piece.start:
                piece.finish(), copied.put(piece)

    monkeypatch.setattr(copying, "_helpers", LosingTheFirst)
    ring = StagingRing(device._session.queue, segment_bytes=2**23, segments=2)
    expected = np.arange(1_500_001, dtype=np.int32)
    memory, back = device.allocate(expected.nbytes), 0 * expected
    ring.upload(memory.handle, 0, expected)
    device.read(memory, back)
    np.testing.assert_array_equal(back, expected)


def test_replay_uses_the_arguments_of_the_moment(each_device):
    first, second = zeros(each_device), zeros(each_device)
    launch = adding(each_device, first.memory, -3, 2**40)
    skipped = adding(each_device, first.memory, 1, groups=0)
    each_device.replay([launch, skipped, launch])
    launch.set_memory(0, second.memory)
    launch.set_integer(1, 2**32 - 1, 4)
    launch.set_integer(2, np.int64(-5), 8)
    launch.set_work(1, 4)
    each_device.replay([launch])
    assert first.numpy().tolist() == [2 * (2**40 - 3)] * 8
    assert second.numpy().tolist() == [-6] * 4 + [0] * 4
    assert launch.max_group_size >= 4


def test_a_launch_follows_memory_whose_handle_is_reused(each_device, monkeypatch):
    monkeypatch.setattr(each_device._pool, "_max_spare_bytes", 0)
    launch = adding(each_device, zeros(each_device).memory, 1)
    for _ in range(20):
        array = zeros(each_device)
        launch.set_memory(0, array.memory)
        each_device.replay([launch])
        assert array.numpy().tolist() == [1] * 8
        del array


def test_timed_launches_stay_in_order(each_device):
    array = zeros(each_device)
    launch, skipped = (adding(each_device, array.memory, 1, groups=groups) for groups in (2, 0))
    each_device.replay([launch] * 50)
    seconds = each_device.time([launch, skipped, launch])
    each_device.replay([launch])
    assert array.numpy().tolist() == [53] * 8
    assert [value > 0 for value in seconds] == [True, False, True]


def test_bad_launches_name_the_kernel(each_device):
    array = zeros(each_device)
    launch = adding(each_device, array.memory, 1)
    with pytest.raises(DeviceError, match=f"{ADD.entry} has 4 bytes"):
        launch.set_integer(1, 2**32, 4)
    with pytest.raises(DeviceError, match=f"INVALID_ARG_INDEX.*{ADD.entry}"):
        launch.set_integer(9, 0, 4)
    launch.set_work(1, 8)
    with pytest.raises(DeviceError, match=f"launching {ADD.entry} on .* threads"):
        each_device.replay([launch])


def test_freed_memory_is_reused_even_while_bound(device):
    memory = device.allocate(12_345)
    launch, serial, held = adding(device, memory, 1), memory.serial, device.allocated_bytes
    del memory
    assert device.allocated_bytes <= held - 12_345
    assert device.allocate(12_340).serial == serial
    del launch


def test_too_large_a_buffer_gives_the_bytes_needed(each_device):
    with pytest.raises(OutOfMemoryError, match=f"{2**50:,} bytes"):
        each_device.allocate(2**50)
    assert zeros(each_device).numpy().sum() == 0


def test_the_pool_is_bounded_and_gives_up_spares_before_failing():
    def create(nbytes):
        if sum(map(len, alive.values())) + nbytes > 6144:
            raise OutOfMemoryError
        alive[next(numbers)] = owner = np.empty(nbytes, np.uint8)
        return owner, 0

    def spare_bytes():
        return sum(map(len, alive.values())) - sum(size_class(x.nbytes) for x in held)

    alive, numbers = weakref.WeakValueDictionary(), itertools.count()
    pool = Pool(
        lambda sizes: list(map(create, sizes)),
        total_bytes=8192,
        max_block_bytes=8192,
        max_spare_bytes=2048,
    )
    held = [pool.allocate([1024])[0] for _ in range(5)]
    held.clear()
    assert (pool.allocated_bytes, spare_bytes()) == (0, 2048)
    held += pool.allocate([6000])
    assert (pool.allocated_bytes, spare_bytes()) == (6000, 0)
    for needed in (1000, 3000):
        with pytest.raises(OutOfMemoryError, match=f"{needed:,} bytes .* at most 2,192"):
            pool.allocate([needed])


def test_size_classes_waste_little():
    for nbytes in (0, 1, 256, 257, 4097, 10**6, 2**20, 2**33 + 1):
        assert max(nbytes, 1) <= size_class(nbytes) <= nbytes + max(256, nbytes // 16)
