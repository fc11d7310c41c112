"""Internal. Importing a component's module registers it."""

from nnetbuild.nnet.components import (  # noqa: F401
    affine,
    attention,
    backprop_truncation,
    batch_norm,
    convolution,
    distribute,
    dropout,
    fixed_scale,
    masks,
    max_pooling,
    no_op,
    nonlinear,
    normalize,
    permute,
    softmax,
    statistics,
    tdnn,
    time_height_convolution,
)
