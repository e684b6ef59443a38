"""The primitives. Every one takes `name=`, and checks its operands at the call."""

from anydnn.ops.convolution import convolution
from anydnn.ops.normalization import (
    batch_norm,
    batch_norm_grad,
    batch_norm_training,
    layer_norm,
    log_softmax,
    lrn,
    rms_norm,
    softmax,
)
from anydnn.ops.optimizers import apply_adam
from anydnn.ops.pooling import pooling
from anydnn.ops.scaling import scale, scale_grad_input, scale_grad_weights
