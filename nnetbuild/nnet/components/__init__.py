"""Internal. Importing a component's module registers it."""

from nnetbuild.nnet.components import (  # noqa: F401
    affine,
    batch_norm,
    block_affine,
    clip_gradient,
    composite,
    constant_function,
    convolution,
    dropout,
    fixed_bias,
    fixed_scale,
    gru,
    lstm,
    max_pooling,
    no_op,
    nonlinear,
    normalize,
    per_element,
    permute,
    reductions,
    softmax,
)
