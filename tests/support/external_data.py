"""One layer, with its weights in the model or in a file beside it."""

import onnx

from tests.support.onnx_helpers import normal, parse

WEIGHTS, X = normal(40, 30), normal(2, 40)


def layer():
    graph = """g (float[batch, 40] x) => (float[batch, 30] y, float[batch, 30] product) {
        [dense] product = MatMul(x, w)
        y = LeakyRelu <alpha = 0.5> (product)
    }"""
    return parse(graph, w=WEIGHTS)


def with_external_data(folder, location="weights.bin"):
    """Saves the layer, and then points it at `location`."""
    path, model = folder / "model.onnx", layer()
    onnx.save(model, path, save_as_external_data=True, location="weights.bin")
    model.graph.initializer[0].external_data[0].value = location
    path.write_bytes(model.SerializeToString())
    return path
