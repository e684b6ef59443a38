"""Code written for onnxruntime, run with either import."""

import logging
import pickle
import sys
import threading
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np
import onnx.parser
import onnxruntime
import pytest

import anydnn
from anydnn.onnxruntime import environment
from tests.support.onnx_helpers import parse

NEGATED = "negated (float[n] x) => (float[n] y) { y = Neg(x) }"
MODEL = """
<ir_version: 9, opset_import: ["": 18], producer_name: "hand", domain: "tests", model_version: 3,
 doc_string: "Odds and ends", metadata_props: ["author": "nobody"]>
odds (float[batch, 3] x, int64[?] ids, float16 half, seq(double[2]) rows,
      float[3] shift = {1, 2, 3})
    => (float[batch, 3] y, bool[?] positive, float16 same, int64 length) {
    y = Add(x, shift)
    zero = Constant <value = int64 {0}> ()
    positive = Greater(ids, zero)
    same = Identity(half)
    length = SequenceLength(rows)
}
"""
FEED = {
    "x": np.ones((2, 3), np.float32),
    "ids": np.array([-1, 4]),
    "half": np.array(0.5, np.float16),
    "rows": [np.zeros(2), np.ones(2)],
}


def program(ort, path):
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_ALL
    options.execution_mode = ort.ExecutionMode.ORT_SEQUENTIAL
    options.intra_op_num_threads = 1
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    ort.set_default_logger_severity(3)
    assert "CPUExecutionProvider" in ort.get_available_providers()
    session = ort.InferenceSession(path, sess_options=options, providers=["CPUExecutionProvider"])
    meta = session.get_modelmeta()
    arguments = session.get_inputs(), session.get_outputs(), session.get_overridable_initializers()
    runs = [
        session.run(None, FEED),
        session.run(["length", "y"], FEED, ort.RunOptions()),
        session.run(output_names=["y"], input_feed={**FEED, "shift": np.zeros(3, np.float32)}),
    ]
    return {
        "arguments": [[(x.name, x.type, x.shape) for x in each] for each in arguments],
        "meta": [meta.producer_name, meta.graph_name, meta.domain, meta.description, meta.version],
        "notes": meta.custom_metadata_map,
        "runs": [[(x.dtype, x.tolist()) for x in results] for results in runs],
    }


@pytest.mark.parametrize("as_bytes", [False, True])
def test_only_the_import_changes(device, tmp_path, as_bytes):
    path = tmp_path / "model.onnx"
    onnx.save(onnx.parser.parse_model(MODEL), path)
    source = path.read_bytes() if as_bytes else str(path)
    assert program(anydnn, source) == program(onnxruntime, source)


def test_an_unknown_output_is_named():
    session = anydnn.InferenceSession(onnx.parser.parse_model(MODEL), device="reference")
    with pytest.raises(anydnn.InputError, match=r"no output 'z'; the outputs are \['y', "):
        session.run(["z"], FEED)


def test_errors_are_of_both_libraries_kinds_even_in_another_process(device):
    state, session = anydnn.capi.onnxruntime_pybind11_state, anydnn.InferenceSession(parse(NEGATED))
    with pytest.raises(state.InvalidArgument, match="'x' is missing") as caught:
        session.run(None, {})
    error = pickle.loads(pickle.dumps(caught.value))
    assert isinstance(error, state.InvalidArgument) and isinstance(error, anydnn.InputError)
    assert isinstance(error, ValueError) and str(error) == str(caught.value)
    with pytest.raises(state.NotImplemented, match="Unheard") as caught:
        anydnn.InferenceSession(parse(NEGATED.replace("Neg", "Unheard")))
    assert isinstance(caught.value, anydnn.UnsupportedError)
    with pytest.raises(state.InvalidGraph):
        anydnn.InferenceSession(parse(NEGATED.replace("(x)", "(absent)")))


def test_a_size_of_minus_one_is_none(device):
    model = parse(NEGATED)
    for port in (*model.graph.input, *model.graph.output):
        port.type.tensor_type.shape.dim[0].dim_value = -1
    mine, theirs = (x.InferenceSession(model.SerializeToString()) for x in (anydnn, onnxruntime))
    for session in (mine, theirs):
        assert [x.shape for x in session.get_inputs() + session.get_outputs()] == [[None], [None]]


def test_terminate_ends_a_run_that_is_under_way(device):
    model = parse("""spin (float[200, 200] x, int64 steps) => (float[200, 200] y) {
        y = Loop(steps, "", x) <body = step (int64 i, bool on, float[200, 200] a)
            => (bool more, float[200, 200] b) {
            product = MatMul(a, a)
            b = Tanh(product)
            largest = ReduceMax <keepdims = 0> (b)
            more = Equal(largest, largest)
        }>
    }""")
    session, options = anydnn.InferenceSession(model, device=device), anydnn.RunOptions()
    x = np.ones((200, 200), np.float32)
    session.run(None, {"x": x, "steps": np.array(2)}, options)
    with ThreadPoolExecutor(1) as pool:
        run = pool.submit(session.run, None, {"x": x, "steps": np.array(60_000)}, options)
        assert not wait([run], 0.3).done
        options.terminate = True
        assert "terminate flag" in str(run.exception())
    options.terminate = False
    np.testing.assert_allclose(
        session.run(None, {"x": x, "steps": np.array(2)}, options)[0], x, 1e-6
    )

    def as_a_debugger():
        sys.settrace(lambda *arguments: None)
        (lambda: None)()

    (traced := threading.Thread(target=as_a_debugger, daemon=True)).start()
    traced.join(10)
    assert not traced.is_alive()


def test_thread_counts_cap_a_cpu(device, monkeypatch):
    monkeypatch.setattr(environment.shared, "threads", 0)
    own, pooled = anydnn.SessionOptions(), anydnn.SessionOptions()
    own.intra_op_num_threads, pooled.use_per_session_threads = 1, False
    anydnn.set_global_thread_pool_sizes(1, 1)
    sessions = (anydnn.InferenceSession(parse(NEGATED), x) for x in (own, pooled, None))
    assert [x.model.device for x in sessions] == [device.with_threads(1)] * 2 + [device]


def test_providers_choose_the_device_and_the_precision(device):
    name = anydnn.get_available_providers()[0]
    with pytest.warns(UserWarning, match="CUDAExecutionProvider: not available"):
        session = anydnn.InferenceSession(parse(NEGATED), providers=["CUDAExecutionProvider"])
    first = session.model
    session.set_providers(["CPUExecutionProvider"])
    assert session.model is first and first.device is device
    session.set_providers([(name, {"device": "reference", "precision": "float16"})])
    assert (session.model.device.kind, session.model.options.precision) == ("reference", "float16")
    options = session.get_provider_options()
    session.set_providers(list(options), list(options.values()))
    assert session.get_provider_options() == options and session.get_providers() == list(options)
    with pytest.raises(anydnn.InputError, match="has no option 'fast'"):
        session.set_providers([name], [{"fast": "1"}])


def test_files_that_only_onnxruntime_can_write_are_refused(tmp_path):
    options = anydnn.SessionOptions()
    options.add_session_config_entry("ep.context_enable", "0")
    with pytest.raises(anydnn.UnsupportedError, match="context_enable=1"):
        options.add_session_config_entry("ep.context_enable", "1")
    options.optimized_model_filepath = str(tmp_path / "model.ort")
    with pytest.raises(anydnn.UnsupportedError, match=r"writing .*model\.ort"):
        anydnn.InferenceSession(parse(NEGATED), options)


def test_a_callback_gets_the_log(device):
    messages = []
    anydnn.set_default_logger_callback(lambda *x: messages.append((x[0], x[4])), severity=0)
    try:
        anydnn.InferenceSession(parse(NEGATED)).run(None, {"x": [1.0]})
    finally:
        anydnn.set_default_logger_callback(None)
        logging.getLogger("anydnn").setLevel(logging.NOTSET)
    assert (0, "compiling for {'n': 1}: the first call") in messages


def test_it_says_what_it_is(device, capsys):
    anydnn.print_debug_info()
    assert anydnn.get_build_info() in (printed := capsys.readouterr().out)
    assert f"anydnn {anydnn.__version__}" in printed and device.name in printed


def test_maps_and_strings_cross_a_session_and_a_binding(device):
    model = onnx.parser.parse_model("""<ir_version: 9, opset_import: ["": 18, "ai.onnx.ml": 3]>
    classes (float[n, 2] x) => (string[n] label, seq(map(string, float)) chances) {
        label, scores = ai.onnx.ml.LinearClassifier <coefficients = [1.0, 0.0, 0.0, 1.0],
            intercepts = [0.0, 0.0], classlabels_strings = ["cat", "dog"]> (x)
        chances = ai.onnx.ml.ZipMap <classlabels_strings = ["cat", "dog"]> (scores)
    }""").SerializeToString()
    x = np.float32([[1, 2], [4, 3]])

    def use(ort):
        session = ort.InferenceSession(model)
        label, chances = session.run(None, {"x": x})
        values = session.run_with_ort_values(None, {"x": ort.OrtValue.ortvalue_from_numpy(x)})
        binding = session.io_binding()
        binding.bind_cpu_input("x", x)
        binding.bind_output("chances")
        session.run_with_iobinding(binding)
        kinds = [(v.data_type(), v.is_tensor(), v.is_tensor_sequence()) for v in values]
        outputs = [str(arg) for arg in session.get_outputs()]
        return label.tolist(), chances, kinds, outputs, binding.copy_outputs_to_cpu()

    assert use(anydnn) == use(onnxruntime)
