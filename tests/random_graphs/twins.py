"""A recipe built twice at once: as a Topology, and as plain NumPy in float64."""

from dataclasses import dataclass

import ml_dtypes
import numpy as np

import anydnn
from anydnn import ops
from tests.random_graphs.moves import MOVES

FORMATS = {
    2: ["bf", "fb"],
    3: ["bfx", "bxf", "xfb", "b_fs_x_fsv4"],
    4: ["bfyx", "byxf", "yxfb", "fyxb", "b_fs_yx_fsv4", "b_fs_yx_fsv16"],
}
RATE = 1 / 128
SPECIALS = [np.nan, np.inf, np.inf, -np.inf]
MARGIN = 2e-5
MOST_ELEMENTS = 60_000
STAND_IN = 33


class AmbiguousError(Exception):
    """Rounding alone could change the answer for these inputs, or it has no finite one."""


@dataclass(eq=False)
class Twin:
    value: anydnn.Value
    function: object
    operands: tuple = ()
    is_exact: bool = False
    """Whether no rounding lies behind it, so that comparing it has one right answer."""

    @property
    def is_float(self):
        return self.value.dtype.kind in "fV"


class Twins:
    def __init__(self, recipe):
        self.recipe, self.topology = recipe, anydnn.Topology()
        declared, _, self.precision = recipe.numbers.partition(" in ")
        self.dtype = np.dtype(getattr(ml_dtypes, declared, declared))
        self.is_coarse = "16" in recipe.numbers
        self.all, self.inputs, self.variables, self.updates = [], {}, {}, {}
        self.next_states = {}
        """For the variables whose moves have one in mind."""
        self.random = np.random.default_rng(recipe.seed)
        self.results = [self.input(recipe.shape)]
        moves = {move.__name__: move for move in MOVES}
        for name, seed in recipe.steps:
            self.random = np.random.default_rng(seed)
            x = self.results[-1] if self.random.random() < 0.75 else self.pick(self.results)
            made = moves[name](self, x, int(self.random.integers(x.value.ndim)))
            if made is not None:
                self.offer(made)
        self.random = np.random.default_rng([recipe.seed, 1])
        chosen = [self.results[-1], *(self.pick(self.results) for _ in range(recipe.more_outputs))]
        self.outputs = {f"y{n}": twin for n, twin in enumerate(chosen)}
        for name, twin in self.outputs.items():
            self.topology.output(name, twin.value, **self.layout(twin.value.ndim))
        if recipe.has_gradient:
            self._add_gradients()
        else:
            self._add_updates()

    def offer(self, twin):
        """To later moves, and as an output."""
        if self._is_usable(twin.value.shape):
            self.results.append(twin)

    @staticmethod
    def _is_usable(shape):
        sizes = [size if isinstance(size, int) else STAND_IN for size in shape]
        return 1 <= len(shape) <= 5 and np.prod(sizes) <= MOST_ELEMENTS

    def _add_updates(self):
        for name, variable in self.variables.items():
            following = self.next_states.get(variable) or self.alike(variable, self.all)
            self.updates[name] = self.floats(following)
            self.topology.update(variable.value, self.updates[name].value)

    def _add_gradients(self):
        y = self.floats(self.results[-1])
        self.loss = self.twin(ops.sum(ops.sin(y.value)), lambda a: np.sin(a).sum(), y)
        leaves = {n: x for n, x in (self.inputs | self.variables).items() if x.is_float}
        gradients = anydnn.grad(self.loss.value, [x.value for x in leaves.values()])
        for (name, leaf), gradient in zip(leaves.items(), gradients, strict=True):
            if name in self.variables:
                self.topology.update(leaf.value, leaf.value - RATE * gradient)
            if name in self.inputs or self.random.random() < 0.5:
                self.topology.output(f"d{name}", gradient)

    def pick(self, choices):
        return choices[self.random.integers(len(choices))]

    def layout(self, rank):
        layout = {"format": self.pick(FORMATS.get(rank, [None])), "padding": self.pick([None, 1])}
        return layout if self.random.random() < 0.6 and self.recipe.has_layouts else {}

    def twin(self, value, function, *operands, is_exact=False):
        is_exact = value.dtype.kind in "iub" or (is_exact and all(x.is_exact for x in operands))
        self.all.append(Twin(value, function, operands, is_exact))
        return self.all[-1]

    def noise(self, shape, random, scale=1):
        """Where the graph has 16 bits, numbers that both such types hold."""
        numbers = random.standard_normal(shape) * scale
        if self.is_coarse:
            numbers = np.asarray(np.round(numbers * 1024) / 1024).astype(ml_dtypes.bfloat16)
        return np.asarray(numbers).astype(self.dtype)

    def input(self, shape, dtype=None, draw=None):
        name, layout = f"x{len(self.inputs)}", self.layout(len(shape))
        value = self.topology.input(name, shape, dtype or self.dtype, **layout)
        self.inputs[name] = self.twin(value, draw or self.noise, is_exact=True)
        return self.inputs[name]

    def weights(self, *shape, scale=1):
        array, layout = self.noise(shape, self.random, scale), self.layout(len(shape))
        if self.random.random() < 0.7 and self.recipe.has_variables:
            name = f"w{len(self.variables)}"
            self.variables[name] = self.twin(self.topology.variable(name, array, **layout), None)
            return self.variables[name]
        return self.twin(self.topology.constant(array), lambda: array.astype(np.float64))

    def alike(self, x, among=None):
        shape = str(x.value.shape)
        return self.pick([t for t in among or [x, *self.results] if str(t.value.shape) == shape])

    def floats(self, x):
        if x.is_float:
            return x
        return self.twin(ops.cast(x.value, self.dtype) * 0.25, lambda a: a * 0.25, x, is_exact=True)

    def may_jump(self, x):
        """Whether a function that is not continuous may be applied to x."""
        return x.is_exact or not self.is_coarse

    def may_bend(self, x):
        return self.may_jump(x) or not self.recipe.has_gradient

    def needs(self, condition):
        if not condition:
            raise AmbiguousError

    def keep_clear(self, x, distances):
        """Of a jump in the function that is being applied to x."""
        self.needs(x.is_exact or not ((distances != 0) & (abs(distances) < MARGIN)).any())

    def keep_clear_of_bend(self, x, distances):
        if self.recipe.has_gradient:
            self.keep_clear(x, distances)

    def feed(self, sizes, random):
        shapes = {name: port.shape for name, port in self.topology.inputs.items()}
        feed = {
            name: x.function([sizes.get(size, size) for size in shapes[name]], random)
            for name, x in self.inputs.items()
        }
        for name, x in feed.items():
            if self.recipe.is_spoilt and self.inputs[name].is_float and x.size:
                count = random.integers(1, 4)
                x.flat[random.integers(x.size, size=count)] = random.choice(SPECIALS, count)
        return feed

    def evaluate(self, leaves, nudge=0):
        """What each twin holds, given the inputs and the variables. `nudge` stands for rounding."""
        known = {
            x: leaves[name].astype(np.float64) if x.is_float else leaves[name]
            for name, x in (self.inputs | self.variables).items()
        }
        for x in (x for x in self.all if x not in known):
            with np.errstate(all="ignore"):
                known[x] = np.asarray(x.function(*(known[operand] for operand in x.operands)))
            if nudge and not x.is_exact:
                known[x] = known[x] + nudge
            self.needs(self.recipe.is_spoilt or np.isfinite(known[x]).all())
        return known
