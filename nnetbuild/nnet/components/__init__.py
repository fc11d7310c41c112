"""Internal. Importing a component's module registers it."""

from nnetbuild.nnet.components import (  # noqa: F401
    affine,
    batch_norm,
    convolution,
    dropout,
    fixed_scale,
    max_pooling,
    no_op,
    nonlinear,
    normalize,
    permute,
    softmax,
)
