"""For each public name of onnxruntime, a use of it whose outcome must not depend on the library."""

import json
import queue
from functools import cached_property
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto

from tests.support.onnx_helpers import parse

MODEL = parse(
    """probed (float[batch, 3] x, float[3] shift) => (float[?, ?] y, int64[?] size) {
        product = Mul(x, weight)
        y = Add(product, shift)
        size = Shape(x)
    }""",
    weight=np.float32([1, 2, 3]),
    shift=np.float32([4, 5, 6]),
)
MODEL.graph.input[0].type.tensor_type.shape.dim[0].denotation = "DATA_BATCH"
MODEL.producer_name, MODEL.domain, MODEL.doc_string = "probes", "tests", "A model"
MODEL.metadata_props.add(key="note", value="kept")
LISTS = parse("lists (float[2, 3] x) => (seq(float[2, 3]) y) { y = SequenceConstruct(x, x) }")
NOISE = parse("noise () => (float[4] y) { y = RandomUniform <shape = [4]> () }")


class Bench:
    """Fresh objects of one library. It works in the present folder."""

    def __init__(self, ort):
        self.ort, self.x = ort, np.arange(6, dtype=np.float32).reshape(2, 3)
        self.options, self.run_options = ort.SessionOptions(), ort.RunOptions()
        self.V, self.feed = ort.OrtValue, {"x": self.x}
        self.value = self.V.ortvalue_from_numpy(self.x)
        self.nines = self.V.ortvalue_from_numpy(np.full(3, 9, np.float32))
        self.out = np.zeros((2, 3), np.float32)
        self.memory = ort.OrtMemoryInfo(
            "Cpu", ort.OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, ort.OrtMemType.DEFAULT
        )

    def open(self, model=MODEL, **keywords):
        source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
        return self.ort.InferenceSession(source, self.options, **keywords)

    @cached_property
    def session(self):
        return self.open()

    @cached_property
    def binding(self):
        binding = self.session.io_binding()
        binding.bind_cpu_input("x", self.x)
        binding.bind_output("size")
        binding.bind_output("y")
        return binding

    @cached_property
    def sequence(self):
        return self.open(LISTS).run_with_ort_values(None, {"x": self.value})[0]

    def run(self, *_):
        """Its arguments are whatever had to be done first."""
        return self.session.run(None, self.feed)

    def run_bound(self, *_):
        self.session.run_with_iobinding(self.binding)
        return self.binding.copy_outputs_to_cpu(), self.out

    def failure(self, action, *arguments, **keywords):
        """Which of the library's kinds it raises."""
        state = self.ort.capi.onnxruntime_pybind11_state
        names = "Fail", "InvalidArgument", "InvalidProtobuf", "ModelLoadCanceled", "NoSuchFile"
        kinds = [RuntimeError, *(getattr(state, x) for x in names), AttributeError, TypeError]
        try:
            action(*arguments, **keywords)
        except (*kinds, ValueError) as error:
            return next((x.__name__ for x in kinds if isinstance(error, x)), "ValueError")
        raise AssertionError("it did not fail")

    def apart(self):
        """The model's bytes, with its weight in the file data/weights.bin."""
        Path("data").mkdir(exist_ok=True)
        Path("data/weights.bin").write_bytes(bytes(8) + np.float32([7, 8, 9]).tobytes())
        model = onnx.ModelProto.FromString(MODEL.SerializeToString())
        onnx.external_data_helper.set_external_data(
            model.graph.initializer[0], "weights.bin", 8, 12
        )
        model.graph.initializer[0].ClearField("raw_data")
        return model


def attributes(item):
    return {name: getattr(item, name) for name in dir(item) if name[0] != "_"}


def described(arguments):
    return [(x.name, x.type, x.shape, str(x)) for x in arguments]


def facts(value):
    return value.data_type(), value.element_type(), value.shape(), value.device_name()


def memory_facts(x):
    kinds = x.allocator_type, x.mem_type, x.device_mem_type
    return x.name, x.device_id, x.device_vendor_id, [int(kind) for kind in kinds]


def profile(b):
    b.options.enable_profiling, b.options.profile_file_prefix = True, "timed"
    b.run(b.run())
    is_started, path = b.session.get_profiling_start_time_ns() > 0, b.session.end_profiling()
    events = json.loads(Path(path).read_text("utf-8"))
    kernels = [x for x in events if x["name"].endswith("_kernel_time") and x["cat"] == "Node"]
    return (
        (is_started, path.startswith("timed_"), b.session.end_profiling()),
        {tuple(sorted(x)) for x in events},
        sum(x["name"] == "model_run" for x in events),
        sum("Add" in x["args"]["op_name"] for x in kernels),
    )


def saved_copy(b):
    b.options.optimized_model_filepath = "optimised.onnx"
    first, b.options = b.run(), b.ort.SessionOptions()
    return first, b.open("optimised.onnx").run(None, b.feed)


def asynchronous(b):
    b.options.intra_op_num_threads, answers = 2, queue.Queue()
    for feed, data in ((b.feed, "good"), ({"x": b.x.T.copy()}, "bad")):
        b.session.run_async(None, feed, lambda *x: answers.put(x), data)
        outputs, echoed, error = answers.get(timeout=120)
        yield outputs, echoed, bool(error)


def terminated(b):
    b.run_options.terminate = True
    kind = b.failure(b.session.run, None, b.feed, b.run_options)
    b.run_options.terminate = False
    return kind, b.session.run(None, b.feed, b.run_options)


def overridden(b, *_):
    shapes = [x.shape for x in b.session.get_inputs() + b.session.get_outputs()]
    return shapes, b.run(), b.failure(b.session.run, None, {"x": b.x[:1]})


def with_files(b):
    model, contents = b.apart(), Path("data/weights.bin").read_bytes()
    b.options.add_external_initializers_from_files_in_memory(["weights.bin"], [contents], [20])
    return b.open(model).run(None, b.feed)


def with_folder(b):
    key = "session.model_external_initializers_file_folder_path"
    b.options.add_session_config_entry(key, "data")
    return b.open(b.apart()).run(None, b.feed), b.failure(
        b.options.add_session_config_entry, "a", 1
    )


def register_allocator(b):
    return b.ort.create_and_register_allocator(b.memory, b.ort.OrtArenaCfg(0, -1, -1, -1))


def empty_values(b):
    register_allocator(b)  # onnxruntime allocates by a memory's description only after this.
    return [
        facts(b.V.ortvalue_from_shape_and_type([2, 0], kind, memory_info=memory))
        for kind, memory in ((np.float16, None), (TensorProto.INT8, b.memory))
    ]


def seeded(b):
    draws = [(b.ort.set_seed(x), b.open(NOISE).run(None, {})[0].tolist()) for x in (3, 3, 4)]
    return draws[0] == draws[1], draws[0] == draws[2]


def followed(b, bind):
    """Later changes of the caller's memory reach later runs, and their earlier outputs."""
    bind()
    first, held = b.run_bound(), b.binding.get_outputs()[1]
    first = [x.copy() for x in first[0]]
    b.x += 1
    return first, b.run_bound(), held.numpy()


def into_own_memory(b, bind):
    bind(b.out)
    results = b.run_bound()
    bind(small := np.zeros((1, 3), np.float32))
    return results, b.failure(b.run_bound), small


def arena(b):
    made = b.ort.OrtArenaCfg(1, 0, 2, 3), b.ort.OrtArenaCfg({"max_mem": 5})
    return list(map(attributes, made))


def shared_with(b, value):
    b.x += 1
    return value.numpy(), facts(value)


MODULE = {
    "InferenceSession": lambda b: (
        b.run(onnx.save(MODEL, "model.onnx")),
        [b.open(x)._model_path for x in ("model.onnx", Path("model.onnx"), MODEL)],
        [b.failure(b.open, x) for x in ("absent.onnx", b"no model")],
    ),
    "IOBinding": lambda b: b.failure(b.session.run_with_iobinding, b.ort.IOBinding(b.session)),
    "ModelMetadata": lambda b: isinstance(b.session.get_modelmeta(), b.ort.ModelMetadata),
    "NodeArg": lambda b: isinstance(b.session.get_inputs()[0], b.ort.NodeArg),
    "OrtArenaCfg": arena,
    "OrtDevice": lambda b: [
        (x.device_id(), x.device_type(), x.device_vendor_id(), x.device_mem_type())
        for x in (b.ort.OrtDevice.make(name, 1) for name in ("cpu", "gpu", "cuda", "dml", "npu"))
    ],
    "OrtEpDevice": lambda b: [x for x in dir(b.ort.get_ep_devices()[0]) if x[0] != "_"],
    "OrtHardwareDevice": lambda b: [
        x for x in dir(b.ort.get_ep_devices()[0].device) if x[0] != "_"
    ],
    "OrtMemoryInfo": lambda b: memory_facts(b.memory),
    "OrtValue": lambda b: (np.asarray(b.value), np.from_dlpack(b.value)),
    "RunOptions": lambda b: b.failure(setattr, b.run_options, "terminated", True),
    "SessionOptions": lambda b: [
        b.failure(setattr, b.options, *x)
        for x in (("threads", 1), ("intra_op_num_threads", "1"), ("logid", 1))
    ],
    "capi": lambda b: sorted(
        name
        for name, x in vars(b.ort.capi.onnxruntime_pybind11_state).items()
        if isinstance(x, type) and issubclass(x, Exception)
    ),
    "create_and_register_allocator": lambda b: b.run(register_allocator(b)),
    "disable_telemetry_events": lambda b: b.ort.disable_telemetry_events(),
    "get_device": lambda b: b.ort.get_device() in ("CPU", "GPU"),
    "get_version_string": lambda b: b.ort.get_version_string().partition(".")[0],
    "has_collective_ops": lambda b: b.ort.has_collective_ops(),
    "preload_dlls": lambda b: b.ort.preload_dlls(cuda=False, directory=None),
    "set_default_logger_callback": lambda b: b.ort.set_default_logger_callback(None, severity=3),
    "set_default_logger_severity": lambda b: (
        b.ort.set_default_logger_severity(2),
        b.failure(b.ort.set_default_logger_severity, 9),
    ),
    "set_default_logger_verbosity": lambda b: b.ort.set_default_logger_verbosity(0),
    "set_seed": seeded,
}

SESSION = {
    "create_ortvalue_from_shape_and_type": lambda b: facts(
        b.session.create_ortvalue_from_shape_and_type([2, 1], np.int32, "cpu")
    ),
    "disable_fallback": lambda b: b.run(b.session.disable_fallback()),
    "enable_fallback": lambda b: b.run(b.session.enable_fallback()),
    "end_profiling": profile,
    "get_input_epdevices": lambda b: [type(x).__name__ for x in b.session.get_input_epdevices()],
    "get_input_memory_infos": lambda b: [*map(memory_facts, b.session.get_input_memory_infos())],
    "get_inputs": lambda b: described(b.session.get_inputs()),
    "get_modelmeta": lambda b: attributes(b.session.get_modelmeta()),
    "get_output_memory_infos": lambda b: [*map(memory_facts, b.session.get_output_memory_infos())],
    "get_outputs": lambda b: described(b.session.get_outputs()),
    "get_overridable_initializers": lambda b: described(b.session.get_overridable_initializers()),
    "get_profiling_start_time_ns": lambda b: b.session.get_profiling_start_time_ns(),
    "get_session_options": lambda b: (
        setattr(b.options, "logid", "mine"),
        b.session.get_session_options().logid,
    ),
    "get_tuning_results": lambda b: b.session.get_tuning_results(),
    "io_binding": lambda b: isinstance(b.binding, b.ort.IOBinding),
    "release_captured_graph": lambda b: b.run(b.session.release_captured_graph()),
    "run": lambda b: (
        b.session.run(["y", "size", "y"], {"x": b.value, "shift": b.x[0]}),
        b.failure(b.session.run, ["z"], b.feed),
        [b.failure(b.session.run, None, b.feed | x) for x in ({"z": b.x}, {"x": b.x.T})],
    ),
    "run_async": lambda b: list(asynchronous(b)),
    "run_with_iobinding": lambda b: b.run_bound(),
    "run_with_ort_values": lambda b: [
        (facts(x), x.numpy()) for x in b.session.run_with_ort_values(None, {"x": b.value})
    ],
    "set_ep_dynamic_options": lambda b: b.run(
        b.session.set_ep_dynamic_options({"ep.dynamic.workload_type": "Efficient"})
    ),
    "set_providers": lambda b: b.run(b.session.set_providers(["CPUExecutionProvider"], [{}])),
    "set_tuning_results": lambda b: b.run(b.session.set_tuning_results([])),
}

SESSION_OPTIONS = {
    "add_external_initializers": lambda b: (
        b.options.add_external_initializers(["weight"], [b.nines]),
        b.open(b.apart()).run(None, b.feed),
    ),
    "add_external_initializers_from_files_in_memory": with_files,
    "add_free_dimension_override_by_denotation": lambda b: overridden(
        b, b.options.add_free_dimension_override_by_denotation("data_batch", 2)
    ),
    "add_free_dimension_override_by_name": lambda b: overridden(
        b, b.options.add_free_dimension_override_by_name("batch", 2)
    ),
    "add_initializer": lambda b: b.run(b.options.add_initializer("weight", b.nines)),
    "add_provider": lambda b: b.run(b.options.add_provider("CPUExecutionProvider", {})),
    "add_provider_for_devices": lambda b: b.run(
        b.options.add_provider_for_devices(b.ort.get_ep_devices()[:1], {})
    ),
    "add_session_config_entry": with_folder,
    "enable_profiling": profile,
    "get_session_config_entry": lambda b: (
        b.failure(b.options.get_session_config_entry, "mine"),
        b.options.add_session_config_entry("mine", "1"),
        b.options.get_session_config_entry("mine"),
    ),
    "has_providers": lambda b: (
        b.options.has_providers(),
        b.options.add_provider_for_devices(b.ort.get_ep_devices()[:1], {}),
        b.options.has_providers(),
    ),
    "optimized_model_filepath": saved_copy,
    "profile_file_prefix": profile,
    "set_load_cancellation_flag": lambda b: (
        b.options.set_load_cancellation_flag(True),
        b.failure(b.open),
    ),
    "set_provider_selection_policy": lambda b: b.run(
        b.options.set_provider_selection_policy(b.ort.OrtExecutionProviderDevicePolicy.PREFER_GPU)
    ),
}

RUN_OPTIONS = {
    "add_run_config_entry": lambda b: (
        b.run_options.add_run_config_entry("memory.enable_memory_arena_shrinkage", "cpu:0"),
        b.session.run(None, b.feed, b.run_options),
    ),
    "get_run_config_entry": lambda b: (
        b.failure(b.run_options.get_run_config_entry, "mine"),
        b.run_options.add_run_config_entry("mine", "1"),
        b.run_options.get_run_config_entry("mine"),
    ),
    "terminate": terminated,
}

BINDING = {
    "bind_cpu_input": lambda b: (
        followed(b, lambda: b.binding.bind_cpu_input("x", b.x)),
        b.failure(b.binding.bind_cpu_input, "z", b.x),
    ),
    "bind_input": lambda b: [
        followed(b, lambda t=t: b.binding.bind_input("x", "cpu", 0, t, (2, 3), b.x.ctypes.data))[0]
        for t in (np.float32, TensorProto.FLOAT)
    ],
    "bind_ortvalue_input": lambda b: followed(
        b, lambda: b.binding.bind_ortvalue_input("x", b.value)
    ),
    "bind_ortvalue_output": lambda b: into_own_memory(
        b, lambda x: b.binding.bind_ortvalue_output("y", b.V.ortvalue_from_numpy(x))
    ),
    "bind_output": lambda b: into_own_memory(
        b, lambda x: b.binding.bind_output("y", "cpu", 0, np.float32, x.shape, x.ctypes.data)
    ),
    "clear_binding_inputs": lambda b: (b.binding.clear_binding_inputs(), b.failure(b.run_bound)),
    "clear_binding_outputs": lambda b: (b.binding.clear_binding_outputs(), b.failure(b.run_bound)),
    "copy_outputs_to_cpu": lambda b: b.run_bound(),
    "get_outputs": lambda b: (b.run_bound(), [facts(x) for x in b.binding.get_outputs()]),
    "synchronize_inputs": lambda b: b.run_bound(b.binding.synchronize_inputs()),
    "synchronize_outputs": lambda b: (b.run_bound(), b.binding.synchronize_outputs()),
}

VALUE = {
    "data_ptr": lambda b: b.value.data_ptr() == b.x.ctypes.data,
    "data_type": lambda b: (b.value.data_type(), b.sequence.data_type()),
    "device_name": lambda b: b.value.device_name(),
    "element_type": lambda b: (b.value.element_type(), b.sequence.element_type()),
    "from_dlpack": lambda b: [shared_with(b, b.V.from_dlpack(x)) for x in (b.x, b.x.__dlpack__())],
    "has_value": lambda b: [x.has_value() for x in (b.value, *b.binding.get_outputs())],
    "is_sparse_tensor": lambda b: b.value.is_sparse_tensor(),
    "is_tensor": lambda b: (b.value.is_tensor(), b.sequence.is_tensor()),
    "is_tensor_sequence": lambda b: (b.value.is_tensor_sequence(), b.sequence.is_tensor_sequence()),
    "numpy": lambda b: (np.shares_memory(b.value.numpy(), b.x), b.failure(b.sequence.numpy)),
    "ortvalue_from_numpy": lambda b: (
        shared_with(b, b.value),
        b.V.ortvalue_from_numpy(np.array(2.5)).shape(),
        b.failure(b.V.ortvalue_from_numpy, np.array(["text"])),
    ),
    "ortvalue_from_numpy_with_onnx_type": lambda b: facts(
        b.V.ortvalue_from_numpy_with_onnx_type(np.ones(2, np.uint16), TensorProto.BFLOAT16)
    ),
    "ortvalue_from_shape_and_type": empty_values,
    "shape": lambda b: (b.value.shape(), b.failure(b.sequence.shape)),
    "tensor_size_in_bytes": lambda b: b.value.tensor_size_in_bytes(),
    "update_inplace": lambda b: (
        b.value.update_inplace(-b.x.ravel()),
        b.x,
        b.failure(b.value.update_inplace, b.x[0]),
    ),
}

PROBES = MODULE | {
    f"{owner}.{name}": probe
    for owner, probes in {
        "InferenceSession": SESSION,
        "SessionOptions": SESSION_OPTIONS,
        "RunOptions": RUN_OPTIONS,
        "IOBinding": BINDING,
        "OrtValue": VALUE,
    }.items()
    for name, probe in probes.items()
}
