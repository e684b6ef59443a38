"""Templates for NVIDIA's tensor cores, in inline PTX."""
