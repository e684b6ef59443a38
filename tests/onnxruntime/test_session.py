"""Code written for onnxruntime, run with either import."""

import numpy as np
import onnx.parser
import onnxruntime
import pytest

import anydnn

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
