"""The GEMM family. With other accessors it is also convolution, and the gradients of both."""
