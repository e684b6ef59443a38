"""Templates for CPU drivers: one thread in a group, which works in explicit vectors."""
