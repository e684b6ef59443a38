"""Reads that are asked for early, and collected later."""

import numpy as np
import pyopencl as cl
import pytest

import anydnn
from anydnn.runtime import DeviceArray, to_device
from anydnn.runtime.download import Download


def test_it_does_not_wait_for_later_work(device, monkeypatch):
    download = Download(to_device(np.arange(6).reshape(2, 3), device))
    gate = cl.UserEvent(device.queue.context)
    cl.enqueue_barrier(device.queue, [gate])
    monkeypatch.setattr(device, "read", None)
    try:
        assert download.numpy().tolist() == [[0, 1, 2], [3, 4, 5]]
    finally:
        gate.set_status(cl.command_execution_status.COMPLETE)


def test_each_keeps_its_own_contents_however_many_wait_and_whatever_their_sizes(device):
    arrays = [np.full(5000 if n == 70 else n % 3, n, np.int32) for n in range(200)]
    downloads = [Download(to_device(x, device)) for x in arrays]
    assert [x.numpy().tolist() for x in downloads] == [x.tolist() for x in arrays]


def test_a_bad_index_is_raised_by_its_own_run_alone(device):
    word, array = device.fault_word(["out of range"]), to_device(np.arange(2), device)
    sound = Download(DeviceArray(device, array.layout, array.place, (word.doubt(),)))
    device.write(word.memory, np.ones(1, np.int32))
    faulty = Download(DeviceArray(device, array.layout, array.place, (word.doubt(),)))
    assert sound.numpy().tolist() == [0, 1]
    with pytest.raises(anydnn.InputError, match="out of range"):
        faulty.numpy()
