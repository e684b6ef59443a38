"""A device's description as plain data: all that the compiler knows about where code will run."""

from anydnn.target.description import SUBGROUPS, TILES, Kind, Target
from anydnn.target.instructions import Fragment, MatrixInstruction

__all__ = ["SUBGROUPS", "TILES", "Fragment", "Kind", "MatrixInstruction", "Target"]
