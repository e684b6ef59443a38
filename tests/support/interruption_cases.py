"""Calls to interrupt, each with a check that ordinary calls are right afterwards.

    python -m tests.support.interruption_cases 20000

interrupts them with real signals, on the device that ANYDNN_DEVICE names.
"""

import argparse
import gc
import random
import signal
import sys
import tempfile
import threading
import time
from contextlib import suppress
from itertools import count
from pathlib import Path

import numpy as np

import anydnn
from anydnn import ops
from anydnn.train import SGD, Adam
from tests.support import error, noise
from tests.support.onnx_helpers import parse
from tests.support.train_helpers import (
    assert_weights,
    batch_of,
    load,
    perceptron,
    perceptron_gradients,
)

SQUARE, TABLE = noise(6, 6) / 3, noise(11, 6)
BATCHES = [batch_of(3 + seed % 2, seed=seed) for seed in range(7)]


def assert_close(got, wanted):
    assert error(got, wanted) < 1e-4


def perceptron_outputs(weights, x):
    return np.tanh(x @ weights["w1"] + weights["b1"]) @ weights["w2"].T + weights["b2"]


def assert_ops_are_listed():
    """They would not be if a context variable had been left set."""
    t = anydnn.Topology()
    t.output("y", ops.relu(t.input("x", (6,)), name="own name"))
    network = anydnn.Network(t, device="reference")
    assert [node["id"] for node in network.describe()] == ["x", "own name"]


class Case:
    """`call` and `check` are made in turn. What a call half set shows in one of two orders: if the
    same call follows, or if the call before it does. `order` picks one."""

    def __init__(self, device):
        self.device, self.order = device, 0
        self.runner = self.make()

    def call(self):
        self.run(1)

    def check(self):
        for which in (1, 0) if self.order else (0,):
            assert_close(self.run(which), self.wanted(which))

    def check_from_another_thread(self):
        """It would wait for ever for a lock that was left held."""

        def use_each_lock():
            for name in self.runner.store.names[:1]:
                self.runner.read(name)
            self.device.allocate(4)
            if self.device.kind != "reference":
                self.device.build([])
            done.set()

        done = threading.Event()
        threading.Thread(target=use_each_lock, daemon=True).start()
        assert done.wait(30), "a lock was left held"


class FixedShapes(Case):
    sizes = 4, 4

    def make(self):
        model = load(perceptron(), self.device)
        self.inputs = [noise(size, 5, seed=seed) for seed, size in enumerate(self.sizes)]
        self.weights = model.weights
        self.inputs[0] = anydnn.to_device(self.inputs[0], self.device)
        return model

    def run(self, which):
        return self.runner(self.inputs[which])

    def wanted(self, which):
        return perceptron_outputs(self.weights, np.asarray(self.inputs[which]))


class ChangingShapes(FixedShapes):
    sizes = 37, 3

    def make(self):
        model = super().make()
        model(noise(2, 5))  # So that one program serves both sizes.
        return model


class Profiled(FixedShapes):
    def make(self):
        super().make()
        return load(perceptron(), self.device, profile=True)


class FirstCompilation(FixedShapes):
    def check(self):
        self.order = 1
        super().check()
        assert_ops_are_listed()
        self.runner = self.make()


class FedBack(Case):
    """Each run takes the last one's result, and makes it longer, as a decoder does."""

    def make(self):
        t = anydnn.Topology()
        x = t.input("x", ("n", 6))
        t.output("y", ops.concatenate([x, ops.tanh(ops.sum(x @ SQUARE, 0, keepdims=True))], 0))
        return anydnn.Network(t, device=self.device)

    def run(self, which):
        x = anydnn.to_device(noise(2 + 20 * which, 6), self.device)
        return self.runner.submit({"x": self.runner.run({"x": x})["y"]}).result()["y"]

    def wanted(self, which):
        x = noise(2 + 20 * which, 6)
        for _ in range(2):
            x = np.vstack([x, np.tanh((x @ SQUARE).sum(0))])
        return x


class SizesFromData(Case):
    def make(self):
        t = anydnn.Topology()
        x = t.input("x", (9, 6))
        t.output("y", ops.compress(x[:, 0] > 0, x, 0) @ SQUARE)
        self.inputs = [noise(9, 6), noise(9, 6) + 1]
        return anydnn.Network(t, device=self.device)

    def run(self, which):
        return self.runner.run({"x": self.inputs[which]})["y"]

    def wanted(self, which):
        x = self.inputs[which]
        return x[x[:, 0] > 0] @ SQUARE


class Loops(Case):
    def make(self):
        def collatz(_, n, done):
            (following,) = ops.cond(n % 2 == 0, lambda: n // 2, lambda: 3 * n + 1)
            return [following, following == 1], [following]

        t = anydnn.Topology()
        start = t.input("n", (), "int64")
        t.output("path", ops.loop(100, collatz, [start, start == 1], until=1)[1][0])
        return anydnn.Network(t, device=self.device)

    def run(self, which):
        return self.runner.run({"n": (5, 4)[which]})["path"]

    def wanted(self, which):
        return ([16, 8, 4, 2, 1], [2, 1])[which]


class BadIndex(Case):
    """The error of an interrupted run must not reach the next one."""

    def make(self):
        t = anydnn.Topology()
        t.output("y", t.constant(TABLE)[t.input("i", (2,), "int64")] @ SQUARE)
        return anydnn.Network(t, device=self.device)

    def call(self):
        with suppress(anydnn.InputError):
            self.runner.run({"i": [3, 11]})

    def run(self, which):
        return self.runner.run({"i": [which, 7]})["y"]

    def wanted(self, which):
        return TABLE[[which, 7]] @ SQUARE


class StateUpdates(Case):
    """Three variables that count the runs, one ahead of a loop and one from its result."""

    def make(self):
        t = anydnn.Topology()
        self.shapes = {"runs": (), "twice": (5,), "rows": (3, 3)}
        runs, twice, rows = (t.variable(n, np.zeros(k, "int64")) for n, k in self.shapes.items())
        (total,), _ = ops.loop(2, lambda _, x: ([x + 1], []), [twice])
        for variable, following in ((runs, runs + 1), (twice, total), (rows, rows.T + 3)):
            t.update(variable, following)
        t.output("y", runs + t.input("x", (), "int64"))
        self.runs = 0
        return anydnn.Network(t, device=self.device)

    def call(self):
        self.runner.run({"x": 0})

    def check(self):
        if self.order:
            self.read()
        runs = self.runner.run({"x": 7})["y"] - 7
        assert runs - self.runs in (0, 1)
        self.runs = self.read()
        assert self.runs == runs + 1

    def read(self):
        runs, twice, rows = map(self.runner.read, self.shapes)
        assert (twice == 2 * runs).all() and (rows == 3 * runs).all()
        return runs


class Writes(Case):
    """To a weight of which programs hold a prepared copy, and to one that they update in place."""

    def make(self):
        t = anydnn.Topology()
        prepared, resident = t.variable("prepared", SQUARE), t.variable("resident", SQUARE)
        t.update(resident, ops.minimum(resident, 100.0))
        t.output("y", t.input("x", (11, 6)) @ prepared @ resident)
        self.held, self.factor = dict.fromkeys(["prepared", "resident"], SQUARE), 1
        return anydnn.Network(t, device=self.device)

    def call(self):
        for name in self.held:
            self.runner.write(name, SQUARE * self.factor)
        self.runner.run({"x": TABLE})

    def check(self):
        got = None if self.order else self.runner.run({"x": TABLE})["y"]
        for name, old in self.held.items():
            now = self.held[name] = self.runner.read(name)
            assert np.array_equal(now, old) or np.array_equal(now, SQUARE * self.factor)
        got = self.runner.run({"x": TABLE})["y"] if self.order else got
        assert_close(got, TABLE @ self.held["prepared"] @ self.held["resident"])
        self.factor = self.factor % 5 + 1


class WritingATopology(Case):
    def make(self):
        return None

    def call(self):
        t = anydnn.Topology()
        x = t.input("x", (2,))
        ops.loop(2, lambda _, y: ([y + x], []), [t.variable("v", SQUARE[0, :2])])

    def check(self):
        assert_ops_are_listed()

    def check_from_another_thread(self):
        """It takes no lock."""


def rate(step):
    return 0.02 / (1 + step % 3)


class Training(Case):
    """Against backpropagation by hand. The count of steps says whether the step was taken."""

    def make(self):
        model = load(perceptron(), self.device)
        self.trainer = anydnn.Trainer(model, optimizer=SGD(rate))
        self.weights, self.steps = model.weights, 0
        return model

    def batch(self):
        return BATCHES[self.steps % 7]

    def call(self):
        self.trainer.step(*self.batch())

    def check(self):
        for is_ordinary in (False, True):
            if is_ordinary:
                self.trainer.step(*self.batch())
            taken = self.trainer.progress.steps - self.steps
            assert taken in (is_ordinary, 1)
            if taken:
                _, grads = perceptron_gradients(self.weights, *self.batch())
                self.weights = {n: w - rate(self.steps) * grads[n] for n, w in self.weights.items()}
                self.steps += 1
            if is_ordinary or self.order:
                assert_weights(self.runner.weights, self.weights)
        self.weights = self.runner.weights


def with_dropout():
    graph = """g (float[N, 5] x) => (float[N, 3] y) {
        p = MatMul(x, w1)  h = Tanh(p)  d = Dropout(h)  y = MatMul(d, w2)
    }"""
    return parse(graph, w1=noise(5, 7), w2=noise(7, 3))


class Accumulating(Case):
    """Against a twin that nothing interrupts, bit for bit, with dropout, Adam and a schedule."""

    accumulate, lora = 2, None
    batches = tuple(batch_of(2, seed=seed) for seed in range(5))

    def make(self):
        self.trainer, self.twin = self.new_trainer(), self.new_trainer()
        return self.trainer.model

    def new_trainer(self):
        model = load(with_dropout(), self.device)
        return anydnn.Trainer(
            model, optimizer=Adam(rate), accumulate=self.accumulate, lora=self.lora
        )

    def done(self, trainer):
        return trainer.progress.steps * trainer.accumulate + trainer.progress.gathered

    def step(self, trainer):
        return trainer.step(*self.batches[self.done(trainer) % 5])

    def call(self):
        self.step(self.trainer)

    def check(self):
        weights = self.runner.weights if self.order else None
        if self.trainer.progress.gathered == self.accumulate:  # Memory ran out for the update.
            self.trainer.flush()
            weights = None
        if self.done(self.trainer) > self.done(self.twin):
            self.step(self.twin)
        assert self.trainer.progress == self.twin.progress
        assert_weights(weights or self.runner.weights, self.twin.model.weights, 0)
        # The next call is then one that updates the weights.
        while True:
            assert float(self.step(self.trainer)) == float(self.step(self.twin))
            if self.trainer.progress.gathered == self.trainer.accumulate - 1:
                break


class Adapters(Accumulating):
    """The model's weights are derived from those that learn."""

    accumulate, lora = 1, 2


class SampleBySample(Accumulating):
    accumulate = 1

    def new_trainer(self):
        trainer = super().new_trainer()
        trainer._forward.takes_whole = lambda feed: False
        return trainer


class Fitting(Accumulating):
    """`fit` is called again, and must end where an unbroken one does."""

    def call(self):
        self.trainer.fit(self.batches[:3], 2)

    def check(self):
        progress, wanted = self.trainer.progress, self.twin.fit(self.batches[:3], 2)
        has_ended = progress == self.twin.progress
        if not has_ended:
            assert self.trainer.fit(self.batches[:3], 2) == wanted
        assert self.trainer.progress == self.twin.progress
        assert_weights(self.runner.weights, self.twin.model.weights, 0)


class Restoring(Accumulating):
    """Of a checkpoint with accumulated gradients, which the twin is at as well."""

    def make(self):
        model = super().make()
        self.folder = tempfile.TemporaryDirectory()
        self.path = Path(self.folder.name, "checkpoint")
        for trainer in (self.trainer, self.twin) * 3:
            self.step(trainer)
        self.trainer.save(self.path)
        return model

    def call(self):
        self.trainer.restore(self.path)

    def check(self):
        if self.done(self.trainer) == 3:
            self.twin.restore(self.path)
        super().check()


class FirstStep(Accumulating):
    """It adds the sums' variables, and compiles."""

    def check(self):
        for trainer in (self.trainer, self.twin):
            while trainer.progress.steps < 1:
                self.step(trainer)
        assert_weights(self.runner.weights, self.twin.model.weights, 0)
        self.trainer = self.new_trainer()
        self.runner = self.trainer.model


RUNS = FixedShapes, Profiled, SizesFromData, Loops, BadIndex, StateUpdates, Writes
CHANGING = ChangingShapes, FedBack
TRAINING = Training, Accumulating, Adapters, SampleBySample, Fitting, Restoring


def warmed(kind, device):
    case = kind(device)
    for _ in range(3):
        case.call()
        case.check()
    return case


def under_signals(kind, device, wanted, seed=0):
    """Until so many interruptions have landed in a call. Gives the counts of wrong results and of
    signals that were lost. One in four is followed at once by a second."""
    case, draws, wrong, lost = warmed(kind, device), random.Random(seed), 0, 0
    left = raised = 0

    def on_alarm(_, frame):
        nonlocal left, raised
        while frame and frame.f_code is not kind.call.__code__:
            frame = frame.f_back
        if frame and left:
            left, raised = left - 1, raised + 1
            if left:
                signal.setitimer(signal.ITIMER_REAL, draws.uniform(1e-6, 6e-5))
            raise KeyboardInterrupt

    before, seconds, landed = signal.signal(signal.SIGALRM, on_alarm), 1e-3, 0
    try:
        for attempt in count():
            if landed == wanted:
                return wrong, lost
            left, raised, case.order = 1 + (attempt % 4 == 0), 0, draws.randrange(2)
            signal.setitimer(signal.ITIMER_REAL, draws.uniform(1e-6, 1.2 * seconds))
            start = time.perf_counter()
            try:
                case.call()
                seconds, lost = time.perf_counter() - start, lost + raised
            except KeyboardInterrupt:
                landed += 1
            signal.setitimer(signal.ITIMER_REAL, 0)
            try:
                case.check()
                if attempt % 16 == 0:
                    case.check_from_another_thread()
            except (AssertionError, anydnn.Error):
                wrong, case = wrong + 1, warmed(kind, device)
                gc.collect()
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before)


def campaign(total, device):
    """A third each at fixed shapes, at changing shapes and in training. Gives the wrong results."""
    print(f"{device!r}\n{'':<16}{'landed':>8}{'wrong':>8}{'lost':>8}")
    rows = []
    for kinds in (RUNS, CHANGING, TRAINING):
        for kind in kinds:
            landed = -(-total // (3 * len(kinds)))
            rows.append((landed, *under_signals(kind, device, landed)))
            print("{:<16}{:>8}{:>8}{:>8}".format(kind.__name__, *rows[-1]), flush=True)
    landed, wrong, lost = np.sum(rows, 0)
    print(f"{'in all':<16}{landed:>8}{wrong:>8}{lost:>8}")
    return wrong


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("count", type=int, help="how many interruptions are to land")
    sys.exit(bool(campaign(parser.parse_args().count, anydnn.runtime.select_device())))
