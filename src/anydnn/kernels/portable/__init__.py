"""Templates for any device, in OpenCL C 1.2 alone."""
