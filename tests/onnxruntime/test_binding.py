"""Values and bindings on a device, which onnxruntime's package for CPUs cannot show."""

import numpy as np
import pytest

import anydnn as ort
from anydnn.runtime import DeviceArray
from tests.support.onnx_helpers import normal, parse

CACHE = parse(
    """grow (float[2, length, 4] past, float[2, added, 4] new)
    => (float[2, total, 4] present, float[2, 4] sum) {
    present = Concat <axis = 1> (past, new)
    sum = ReduceSum <keepdims = 0> (present, axis)
}""",
    axis=np.array([1]),
)
PICK = parse("pick (float[3] x, int64[1] at) => (float[1] y) { y = Gather(x, at) }")
DOUBLE = parse("double (float[3] x) => (float[3] y) { y = Add(x, x) }")


def test_a_cache_never_visits_the_host(device, monkeypatch):
    session, steps = ort.InferenceSession(CACHE, device=device), normal(2, 5, 4)
    binding, past = session.io_binding(), ort.OrtValue.ortvalue_from_numpy(steps[:, :0], "gpu")
    reads, read = [], DeviceArray.numpy
    monkeypatch.setattr(DeviceArray, "numpy", lambda x: reads.append(x.shape) or read(x))
    for step in range(5):
        binding.bind_ortvalue_input("past", past)
        binding.bind_cpu_input("new", steps[:, step : step + 1])
        binding.bind_output("present", "gpu")
        binding.bind_output("sum")
        session.run_with_iobinding(binding)
        past, total = binding.get_outputs()
        np.testing.assert_allclose(total.numpy(), steps[:, : step + 1].sum(1), 1e-5, 1e-6)
    assert reads == [(2, 4)] * 5
    assert (past.device_name(), total.device_name()) == ("gpu", "cpu")
    np.testing.assert_array_equal(past.numpy(), steps)


@pytest.mark.parametrize("threads", [0, 1])
def test_values_are_bound_by_their_pointers_and_updated(device, threads):
    options = ort.SessionOptions()
    options.intra_op_num_threads = threads  # A part of a CPU has arrays of its own.
    session = ort.InferenceSession(DOUBLE, options)
    x = ort.OrtValue.ortvalue_from_numpy(np.float32([1, 2, 3]), "cuda", 0)
    y = ort.OrtValue.ortvalue_from_shape_and_type([3], np.float32, "cuda", 0)
    binding = session.io_binding()
    binding.bind_input("x", x.device_name(), 0, np.float32, x.shape(), x.data_ptr())
    binding.bind_output("y", y.device_name(), 0, np.float32, y.shape(), y.data_ptr())
    session.run_with_iobinding(binding)
    ort.copy_tensors([y], [x])
    session.run_with_iobinding(binding)
    assert (x.numpy().tolist(), y.numpy().tolist()) == ([2, 4, 6], [4, 8, 12])
    x.update_inplace(np.float32([0, 1, 0]))
    binding.bind_ortvalue_output("y", x)
    session.run_with_iobinding(binding)
    assert type(result := session.run(None, {"x": x})[0]) is np.ndarray
    assert result.tolist() == [0, 4, 0]


def test_memory_that_cannot_be_reached_is_refused(device):
    binding = ort.InferenceSession(DOUBLE, device=device).io_binding()
    x = ort.OrtValue.ortvalue_from_numpy(normal(3), "gpu")
    with pytest.raises(ort.UnsupportedError, match="another library's memory on 'cuda'"):
        binding.bind_input("x", "cuda", 0, np.float32, [3], 0x7000_0000)
    with pytest.raises(RuntimeError, match=r"cannot be bound as float32 \(4,\)"):
        binding.bind_input("x", "gpu", 0, np.float32, [4], x.data_ptr())
    with pytest.raises(RuntimeError, match="cannot be 0"):
        binding.bind_input("x", "cpu", 0, np.float32, [3], 0)
    with pytest.raises(BufferError, match="OpenCL"):
        x.__dlpack__()


def test_a_bad_index_is_reported_by_the_wait(device):
    session = ort.InferenceSession(PICK, device=device)
    binding = session.io_binding()
    binding.bind_cpu_input("x", normal(3))
    binding.bind_cpu_input("at", np.array([3]))
    binding.bind_output("y", "gpu")
    session.run_with_iobinding(binding)
    with pytest.raises(ort.InputError, match="out of range"):
        binding.synchronize_outputs()
