"""All that is random about a graph, as data from which any part can be left out."""

from dataclasses import dataclass, replace

import numpy as np

from tests.random_graphs.moves import MOVES

NUMBERS = [
    *["float32"] * 7,
    *["float64", "float16", "bfloat16", "float32 in float16", "float32 in bfloat16"],
]
SIZES = [1, 2, 3, 3, 4, 5, 7, 8, 8, 16, 16, 19, 32, 33, 64, 130, 300, 2100]
MOST_ELEMENTS = 8192
TARGETS = ["own", "own", "own", "portable", "smallest"]


@dataclass(frozen=True)
class Recipe:
    shape: tuple
    steps: tuple
    """A move's name, and the seed of its choices."""
    numbers: str = "float32"
    target: str = "own"
    more_outputs: int = 0
    splits: int = 0
    has_layouts: bool = False
    has_variables: bool = False
    has_gradient: bool = False
    seed: int = 0
    is_spoilt: bool = False
    """Whether its inputs hold a few NaNs and infinities."""
    is_interrupted: bool = False

    @staticmethod
    def draw(seed):
        random = np.random.default_rng(seed)

        def pick(choices):
            return choices[random.integers(len(choices))]

        rank = pick([1, 2, 2, 3, 3, 3, 4, 4, 4, 4, 5])
        while np.prod(shape := [pick(SIZES) for _ in range(rank)]) > MOST_ELEMENTS:
            pass
        for name, axis in zip(
            pick(["", "", "", "", "n", "nm"]), random.permutation(rank), strict=False
        ):
            shape[axis] = name
        has_gradient, numbers = random.random() < 0.15, pick(NUMBERS)
        count = pick([2, 3, 4] if has_gradient else [2, 3, 3, 4, 4, 5, 6, 9])
        return Recipe(
            tuple(shape),
            tuple((pick(MOVES).__name__, int(random.integers(10**6))) for _ in range(count)),
            numbers,
            target="own" if numbers == "float64" else pick(TARGETS),
            more_outputs=pick([0, 0, 1, 2]),
            splits=pick([0, 0, 0, 0, 2, 3]),
            has_layouts=random.random() < 0.5,
            has_variables=random.random() < 0.5,
            has_gradient=has_gradient,
            seed=seed,
            is_spoilt=random.random() < 0.35 and not has_gradient,
            is_interrupted=random.random() < 0.25,
        )

    def simpler(self):
        """Every recipe that is one change plainer."""
        for n in reversed(range(len(self.steps))):
            yield replace(self, steps=self.steps[:n] + self.steps[n + 1 :])
        for name, plain in vars(Recipe(self.shape, self.steps, seed=self.seed)).items():
            if getattr(self, name) != plain:
                yield replace(self, **{name: plain})
        for axis, size in enumerate(self.shape):
            for smaller in [5] if isinstance(size, str) else [size // 2] * (size > 1):
                yield replace(self, shape=(*self.shape[:axis], smaller, *self.shape[axis + 1 :]))
