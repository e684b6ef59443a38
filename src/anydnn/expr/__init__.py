"""Scalar, index and size expressions, their simplifier and the OpenCL C printer."""
