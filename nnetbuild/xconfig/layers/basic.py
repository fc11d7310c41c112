"""An affine component followed by the steps that the layer's type names."""

from dataclasses import dataclass

from nnetbuild.config.options import dimension
from nnetbuild.errors import InputError
from nnetbuild.settings import setting
from nnetbuild.xconfig.layer import Layer
from nnetbuild.xconfig.layers.steps import StepOptions, step
from nnetbuild.xconfig.options import amount
from nnetbuild.xconfig.registry import register
from nnetbuild.xconfig.values import Value


@dataclass(kw_only=True)
class BasicOptions(StepOptions):
    dim: int = dimension(0, "Default: the input's")
    bottleneck_dim: int = dimension(0, "Adds a linear component before the affine one")
    ng_affine_options: str = setting("")
    ng_linear_options: str = setting("")
    dropout_per_dim: bool = setting(False, "One mask for all frames of a sequence")
    dropout_per_dim_continuous: bool = setting(False, "The same, with a continuous mask")
    add_log_stddev: bool = setting(False, "A final renorm adds a column, which dim includes")
    bias_stddev: float | None = amount()
    l2_regularize: float | None = amount()
    learning_rate_factor: float | None = amount()
    max_change: float = amount(0.75)


@register(
    "relu-layer",
    "relu-renorm-layer",
    "relu-batchnorm-layer",
    "relu-dropout-layer",
    "relu-batchnorm-dropout-layer",
    "relu-batchnorm-so-layer",
    "batchnorm-so-relu-layer",
    "batchnorm-layer",
    "sigmoid-layer",
    "tanh-layer",
    chains=("",),
)
def basic(layer: Layer, options: BasicOptions) -> Value:
    """An affine component, and then the steps in the name."""
    value = layer.read(options.input)
    dim = options.dim or value.dim
    if options.add_log_stddev and (layer.words[-1] != "renorm" or dim < 2):
        raise InputError("add-log-stddev needs a layer that ends in renorm, with dim of 2 or more")
    rates = "max_change", "learning_rate_factor"
    if bottleneck := options.bottleneck_dim:
        if bottleneck >= dim:
            raise InputError(f"bottleneck-dim={bottleneck} must be less than dim={dim}")
        linear = layer.passed_on(options, "ng_linear_options", *rates, orthonormal_constraint=1.0)
        value = layer.map(".linear", "Linear", value, bottleneck, **linear)
    affine = layer.passed_on(options, "ng_affine_options", *rates, "bias_stddev", "l2_regularize")
    value = layer.affine(".affine", value, dim - options.add_log_stddev, **affine)
    for word in layer.words:
        value = _step(layer, options, word, value)
    return value


def _step(layer: Layer, options: BasicOptions, word: str, value: Value) -> Value:
    if word == "renorm":
        step(layer, options, word, value, add_log_stddev=options.add_log_stddev)
        return layer.node(".renorm", value.dim + options.add_log_stddev)
    if word == "so":
        return step(layer, options, word, value, max_change=0.5)
    if word == "dropout" and options.dropout_per_dim | options.dropout_per_dim_continuous:
        return layer.keep(
            ".dropout",
            "GeneralDropout",
            value,
            dropout_proportion=options.dropout_proportion,
            continuous=options.dropout_per_dim_continuous or None,
        )
    return step(layer, options, word, value)
