"""Exporting a topology, and running the file in onnxruntime."""

import numpy as np
import onnx
import onnxruntime

import anydnn
from tests.support.cldnn_cases import as_list


class Exported:
    """A file that onnx's checker has passed. Calling it runs it."""

    def __init__(self, path, source, **options):
        anydnn.onnx.export(source, path, **options)
        onnx.checker.check_model(path, full_check=True)
        settings = onnxruntime.SessionOptions()
        settings.log_severity_level, settings.intra_op_num_threads = 4, 1
        self.session = onnxruntime.InferenceSession(path, settings)
        self.path, self.graph = path, onnx.load(path).graph
        self.types = [node.op_type for node in self.graph.node if node.op_type != "Identity"]

    def __call__(self, feed):
        names = [port.name for port in self.session.get_outputs()]
        return dict(zip(names, self.session.run(None, feed), strict=True))


def topology_of(call, arrays, shape_of=tuple):
    topology, feed = anydnn.Topology(), {f"x{n}": np.asarray(x) for n, x in enumerate(arrays)}
    inputs = [topology.input(name, shape_of(x.shape), x.dtype) for name, x in feed.items()]
    for number, y in enumerate(as_list(call(*inputs))):
        topology.output(f"y{number}", y)
    return topology, feed
