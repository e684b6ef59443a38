"""Seeded random graphs, run optimised, unoptimised and by the reference, against plain NumPy."""
