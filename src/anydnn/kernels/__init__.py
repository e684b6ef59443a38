"""Kernel templates, their accessors and the selector."""
