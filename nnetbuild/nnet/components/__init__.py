"""Every type of component that a config or a model file can name. `base` says how to add one.

A module registers its components when it is imported, so each such module is listed here.
"""

from nnetbuild.nnet.components import (  # noqa: F401
    affine,
    attention,
    backprop_truncation,
    batch_norm,
    block_affine,
    clip_gradient,
    composite,
    constant_function,
    convolution,
    distribute,
    dropout,
    fixed_bias,
    fixed_scale,
    gru,
    lstm,
    masks,
    max_pooling,
    no_op,
    nonlinear,
    normalize,
    per_element,
    permute,
    reductions,
    softmax,
    statistics,
    tdnn,
    time_height_convolution,
)
