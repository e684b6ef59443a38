"""Templates for NVIDIA's tensor cores, in inline PTX."""

HOPPER_MARK = "//HOPPER "
"""Hides an instruction that needs target sm_90a in a PTX comment until the PTX is retargeted."""
RESIDENT_MARK = "//RESIDENT "
