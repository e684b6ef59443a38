"""A small network and a training step, for a process whose only driver is Mesa's."""

import sys

import numpy as np

import anydnn
from tests.support import error, train_helpers
from tests.support.onnx_helpers import by_onnxruntime


def main(kind):
    proto, (x, labels) = train_helpers.convnet(), train_helpers.batch_of(6, (3, 6, 5))
    ours, reference = models = [anydnn.load(proto, device=device) for device in (None, "reference")]
    assert (ours.device.kind, ours.device.driver.split()[0]) == (kind, "rusticl")
    assert error(ours(x), by_onnxruntime(proto, {"x": x})[0]) < 1e-5
    assert ours.stats.builds <= 2 * ours.stats.kernels
    for model in models:
        anydnn.Trainer(model, optimizer=anydnn.SGD(0.1)).step(x, labels)
    weights = (
        {name: model.read(name) for name in ("w", "head", "scale", "mean")} for model in models
    )
    train_helpers.assert_weights(*weights, 1e-4)
    assert not np.array_equal(reference.read("w"), anydnn.load(proto, device="reference").read("w"))


if __name__ == "__main__":
    main(sys.argv[1])
    print("all agree", flush=True)
