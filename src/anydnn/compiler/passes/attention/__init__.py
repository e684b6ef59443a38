"""Attention that stores no score: `lowering` for our own op, `fusing` for spelled-out graphs."""
