"""Training: the forward pass, the gradients and the optimiser as one graph."""

from anydnn.train import schedules
from anydnn.train.cross_entropy import CrossEntropy
from anydnn.train.optimizers import SGD, Adam, AdamW, Optimizer
from anydnn.train.ranks import Ranks
from anydnn.train.trainer import Trainer

__all__ = ["SGD", "Adam", "AdamW", "CrossEntropy", "Optimizer", "Ranks", "Trainer", "schedules"]
