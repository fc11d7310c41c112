"""The layer types. Importing a module registers its layers."""

from nnetbuild.xconfig.layers import (  # noqa: F401
    attention,
    basic,
    convolution,
    ends,
    factorized,
    features,
    gru,
    lstm,
    residual,
    single,
    statistics,
    volumes,
)
