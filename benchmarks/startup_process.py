"""What `startup` runs in each new process. It prints its figures as JSON, and saves its outputs."""

import json
import os
import sys
import time

import numpy as np


def with_anydnn(path: str, feeds: list[dict]) -> tuple[list, dict]:
    import anydnn

    start = time.perf_counter()
    model = anydnn.load(path)  # This also imports most of anydnn, onnx and pyopencl.
    outputs = [next(iter(model.run(feed).values())) for feed in feeds]
    return outputs, {"seconds": time.perf_counter() - start, **vars(model.stats)}


def with_onnxruntime(path: str, feeds: list[dict]) -> tuple[list, dict]:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    if hasattr(os, "sched_getaffinity"):  # Its default can count cores that a container lacks.
        options.intra_op_num_threads = len(os.sched_getaffinity(0))
    start = time.perf_counter()
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    outputs = [session.run(None, feed)[0] for feed in feeds]
    return outputs, {"seconds": time.perf_counter() - start}


def first_result(path: str, feeds: list[dict]) -> tuple[list, dict]:
    import anydnn

    load, _ = anydnn.onnx.load, anydnn.to_device(np.zeros(1, np.float32))
    start = time.perf_counter()
    output = (model := load(path))(**feeds[0])
    return [output], {
        "seconds": time.perf_counter() - start,
        "end": time.time(),
        **vars(model.stats),
    }


def first_step(path: str, feeds: list[dict]) -> tuple[list, dict]:
    import anydnn

    load, new_trainer, _ = anydnn.load, anydnn.Trainer, anydnn.to_device(np.zeros(1, np.float32))
    labels = np.zeros(len(next(iter(feeds[0].values()))), np.int64)
    start = time.perf_counter()
    trainer = new_trainer(load(path), optimizer=anydnn.SGD(0.01, momentum=0.9), batch_norm="frozen")
    loss = float(trainer.step(feeds[0], labels))
    return [loss], {"seconds": time.perf_counter() - start, **vars(trainer.stats)}


def first_tokens(path: str, feeds: list[dict]) -> tuple[list, dict]:
    import anydnn

    start = time.perf_counter()
    tokens = anydnn.Generator(path).tokens(feeds[0]["tokens"], max_tokens=2, ignore_end=True)
    (first, early), (second, late) = ((token, time.perf_counter() - start) for token in tokens)
    return [first, second], {"first": early, "second": late}


if __name__ == "__main__":
    job, path, outputs_file, *feed_files = sys.argv[1:]
    outputs, figures = globals()[job](path, [dict(np.load(file)) for file in feed_files])
    np.savez(outputs_file, *outputs)
    print(json.dumps(figures))
