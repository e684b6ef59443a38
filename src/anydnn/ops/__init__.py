"""The primitives. Every one takes `name=`, and checks its operands at the call."""

# `name as name` tells a type checker that the name is public.
from anydnn.graph.control import cond as cond, loop as loop
from anydnn.graph.operators import (
    abs as abs,
    add as add,
    bitwise_and as bitwise_and,
    bitwise_or as bitwise_or,
    bitwise_xor as bitwise_xor,
    cast as cast,
    divide as divide,
    equal as equal,
    floor_divide as floor_divide,
    greater as greater,
    greater_equal as greater_equal,
    invert as invert,
    left_shift as left_shift,
    less as less,
    less_equal as less_equal,
    matmul as matmul,
    multiply as multiply,
    negative as negative,
    not_equal as not_equal,
    power as power,
    remainder as remainder,
    reshape as reshape,
    right_shift as right_shift,
    subtract as subtract,
    transpose as transpose,
)
from anydnn.ops.activations import (
    celu as celu,
    elu as elu,
    gelu as gelu,
    hard_sigmoid as hard_sigmoid,
    hard_swish as hard_swish,
    leaky_relu as leaky_relu,
    log_sigmoid as log_sigmoid,
    mish as mish,
    prelu as prelu,
    relu as relu,
    selu as selu,
    sigmoid as sigmoid,
    silu as silu,
    softplus as softplus,
    softsign as softsign,
)
from anydnn.ops.attention import (
    rotary_embedding as rotary_embedding,
    scaled_dot_product_attention as scaled_dot_product_attention,
)
from anydnn.ops.borders import border as border, crop as crop, pad as pad
from anydnn.ops.cldnn.backward import (
    convolution_grad_input as convolution_grad_input,
    convolution_grad_weights as convolution_grad_weights,
    fully_connected_grad_input as fully_connected_grad_input,
    fully_connected_grad_weights as fully_connected_grad_weights,
    softmax_loss_grad as softmax_loss_grad,
)
from anydnn.ops.cldnn.branching import condition as condition
from anydnn.ops.cldnn.eltwise import eltwise as eltwise, select as select
from anydnn.ops.cldnn.lstm import lstm as lstm, lstm_elt as lstm_elt, lstm_gemm as lstm_gemm
from anydnn.ops.cldnn.named_activations import (
    activation as activation,
    activation_grad as activation_grad,
)
from anydnn.ops.cldnn.optimizers import apply_adam as apply_adam
from anydnn.ops.cldnn.proposals import proposal as proposal
from anydnn.ops.cldnn.regions import (
    pyramid_roi_align as pyramid_roi_align,
    roi_pooling as roi_pooling,
)
from anydnn.ops.cldnn.reordering import reorder as reorder
from anydnn.ops.cldnn.sample_norms import mvn as mvn, normalize as normalize
from anydnn.ops.cldnn.scaling import (
    scale as scale,
    scale_grad_input as scale_grad_input,
    scale_grad_weights as scale_grad_weights,
)
from anydnn.ops.cldnn.ssd import detection_output as detection_output, prior_box as prior_box
from anydnn.ops.cldnn.unpooling import (
    average_unpooling as average_unpooling,
    max_unpooling as max_unpooling,
)
from anydnn.ops.cldnn.yolo import region_yolo as region_yolo, reorg_yolo as reorg_yolo
from anydnn.ops.contraction import einsum as einsum
from anydnn.ops.convolution import convolution as convolution
from anydnn.ops.custom import custom_gpu_primitive as custom_gpu_primitive
from anydnn.ops.deconvolution import deconvolution as deconvolution
from anydnn.ops.detection import non_max_suppression as non_max_suppression
from anydnn.ops.elementwise import (
    acos as acos,
    acosh as acosh,
    asin as asin,
    asinh as asinh,
    atan as atan,
    atan2 as atan2,
    atanh as atanh,
    bitcast as bitcast,
    ceil as ceil,
    clip as clip,
    cos as cos,
    cosh as cosh,
    erf as erf,
    exp as exp,
    expm1 as expm1,
    floor as floor,
    fmod as fmod,
    isfinite as isfinite,
    isinf as isinf,
    isnan as isnan,
    log as log,
    log1p as log1p,
    log2 as log2,
    logical_and as logical_and,
    logical_not as logical_not,
    logical_or as logical_or,
    logical_xor as logical_xor,
    maximum as maximum,
    minimum as minimum,
    reciprocal as reciprocal,
    round as round,
    rsqrt as rsqrt,
    sign as sign,
    sin as sin,
    sinh as sinh,
    sqrt as sqrt,
    square as square,
    tan as tan,
    tanh as tanh,
    trunc as trunc,
    where as where,
)
from anydnn.ops.filtering import compress as compress, nonzero as nonzero, unique as unique
from anydnn.ops.indexing import (
    embed as embed,
    embedding as embedding,
    gather_nd as gather_nd,
    index_select as index_select,
    lookup_table as lookup_table,
    one_hot as one_hot,
    scatter as scatter,
    scatter_nd as scatter_nd,
    take as take,
    take_along_axis as take_along_axis,
    update_slice as update_slice,
)
from anydnn.ops.linear import fully_connected as fully_connected, gemm as gemm, linear as linear
from anydnn.ops.losses import (
    binary_cross_entropy as binary_cross_entropy,
    cross_entropy as cross_entropy,
    mse as mse,
)
from anydnn.ops.normalization import (
    batch_norm as batch_norm,
    batch_norm_grad as batch_norm_grad,
    batch_norm_training as batch_norm_training,
    layer_norm as layer_norm,
    log_softmax as log_softmax,
    lrn as lrn,
    rms_norm as rms_norm,
    softmax as softmax,
)
from anydnn.ops.pooling import pooling as pooling
from anydnn.ops.quantized import (
    convolution_int8 as convolution_int8,
    fully_connected_int8 as fully_connected_int8,
    integer_convolution as integer_convolution,
    integer_matmul as integer_matmul,
    keep_packed as keep_packed,
)
from anydnn.ops.random import dropout as dropout, uniform as uniform
from anydnn.ops.reductions import (
    all as all,
    any as any,
    argmax as argmax,
    argmin as argmin,
    contract as contract,
    cumprod as cumprod,
    cumsum as cumsum,
    logsumexp as logsumexp,
    max as max,
    mean as mean,
    min as min,
    prod as prod,
    std as std,
    sum as sum,
    var as var,
)
from anydnn.ops.resampling import (
    grid_sample as grid_sample,
    interpolate as interpolate,
    upsampling as upsampling,
)
from anydnn.ops.shapes import (
    arange as arange,
    broadcast as broadcast,
    concatenate as concatenate,
    concatenation as concatenation,
    expand_dims as expand_dims,
    eye as eye,
    flatten as flatten,
    flip as flip,
    full as full,
    moveaxis as moveaxis,
    ones as ones,
    permute as permute,
    repeat as repeat,
    split as split,
    squeeze as squeeze,
    stack as stack,
    swapaxes as swapaxes,
    tile as tile,
    tril as tril,
    triu as triu,
    zeros as zeros,
)
from anydnn.ops.sorting import (
    arg_max_min as arg_max_min,
    argsort as argsort,
    sort as sort,
    top_k as top_k,
)

__all__ = sorted(name for name, item in globals().items() if callable(item))
