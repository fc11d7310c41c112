"""An affine component followed by the modifiers that the layer's type names."""

from dataclasses import dataclass

from nnetbuild.config.options import dimension
from nnetbuild.errors import InputError
from nnetbuild.settings import setting
from nnetbuild.xconfig.builder import LayerBuilder
from nnetbuild.xconfig.layers.modifiers import ModifierOptions, apply_modifier
from nnetbuild.xconfig.options import non_negative
from nnetbuild.xconfig.registry import register
from nnetbuild.xconfig.values import Value

_SCALE_AND_OFFSET_MAX_CHANGE = 0.5


@dataclass(kw_only=True)
class BasicOptions(ModifierOptions):
    """The options of an affine component, its bottleneck and its modifiers."""

    dim: int = dimension(0, "Default: the input's")
    bottleneck_dim: int = dimension(0, "Adds a linear component before the affine one")
    ng_affine_options: str = setting("")
    ng_linear_options: str = setting("")
    dropout_per_dim: bool = setting(False, "One mask for all frames of a sequence")
    dropout_per_dim_continuous: bool = setting(False, "The same, with a continuous mask")
    add_log_stddev: bool = setting(False, "A final renorm adds a column, which dim includes")
    bias_stddev: float | None = non_negative()
    l2_regularize: float | None = non_negative()
    learning_rate_factor: float | None = non_negative()
    max_change: float = non_negative(0.75)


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
    cores=("",),
)
def basic(layer: LayerBuilder, options: BasicOptions) -> Value:
    """Apply an affine component, and then the modifiers in the layer's type."""
    value = layer.read(options.input)
    dim = options.dim or value.dim
    affine_dim = dim
    if options.add_log_stddev:
        if layer.type_words[-1] != "renorm" or dim < 2:
            raise InputError(
                "add-log-stddev needs a layer that ends in renorm, with dim of 2 or more"
            )
        affine_dim -= 1  # The renorm adds the last column.
    if options.bottleneck_dim:
        value = _bottleneck(layer, options, value, dim)
    affine_options = layer.merge_options(
        options,
        "ng_affine_options",
        fields=("max_change", "learning_rate_factor", "bias_stddev", "l2_regularize"),
    )
    value = layer.affine(".affine", value, affine_dim, **affine_options)
    for word in layer.type_words:
        value = _apply_basic_modifier(layer, options, word, value)
    return value


def _bottleneck(layer: LayerBuilder, options: BasicOptions, source: Value, dim: int) -> Value:
    """Narrow `source` with a semi-orthogonal matrix, for a layer that gives `dim` columns."""
    if options.bottleneck_dim >= dim:
        raise InputError(f"bottleneck-dim={options.bottleneck_dim} must be less than dim={dim}")
    linear_options = layer.merge_options(
        options,
        "ng_linear_options",
        fields=("max_change", "learning_rate_factor"),
        fixed={"orthonormal_constraint": 1.0},
    )
    return layer.apply_new_dim(
        ".linear", "Linear", source, options.bottleneck_dim, **linear_options
    )


def _apply_basic_modifier(
    layer: LayerBuilder, options: BasicOptions, word: str, source: Value
) -> Value:
    """Apply a modifier, with the options that only these layers give it."""
    if word == "renorm":
        apply_modifier(layer, options, word, source, add_log_stddev=options.add_log_stddev)
        dim = source.dim + 1 if options.add_log_stddev else source.dim
        return layer.declare_node(".renorm", dim)
    if word == "so":
        return apply_modifier(layer, options, word, source, max_change=_SCALE_AND_OFFSET_MAX_CHANGE)
    if word == "dropout":
        continuous = options.dropout_per_dim_continuous
        if options.dropout_per_dim or continuous:
            return layer.apply_same_dim(
                ".dropout",
                "GeneralDropout",
                source,
                dropout_proportion=options.dropout_proportion,
                continuous=continuous or None,
            )
    return apply_modifier(layer, options, word, source)
