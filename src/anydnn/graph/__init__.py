"""Values, core ops, primitives, Topology, the NumPy evaluator and autodiff."""
