"""Self-attention over a window of frames."""

import math
from dataclasses import dataclass

from nnetbuild.config.options import dimension
from nnetbuild.settings import setting
from nnetbuild.xconfig.builder import LayerBuilder
from nnetbuild.xconfig.layers.modifiers import ModifierOptions, apply_modifier
from nnetbuild.xconfig.options import frames, non_negative
from nnetbuild.xconfig.registry import register
from nnetbuild.xconfig.values import Value


@dataclass(kw_only=True)
class AttentionOptions(ModifierOptions):
    """The sizes of each head, and the window of frames that it attends to."""

    key_dim: int = dimension()
    value_dim: int = dimension()
    num_heads: int = dimension(1)
    num_left_inputs: int = frames(at_least=0)
    num_right_inputs: int = frames(at_least=0)
    num_left_inputs_required: int = frames(-1, "-1 for all of them", at_least=-1)
    num_right_inputs_required: int = frames(-1, "-1 for all of them", at_least=-1)
    time_stride: int = frames(1, at_least=1)
    key_scale: float = non_negative(0.0, "0 for 1/sqrt(key-dim)")
    output_context: bool = setting(True, "Appends the attention weights")
    max_change: float = non_negative(0.75)
    learning_rate_factor: float | None = non_negative()
    l2_regularize: float | None = non_negative()
    ng_affine_options: str = setting("")
    dim: int = dimension(0, "No effect")


@register(
    "attention-renorm-layer",
    "attention-relu-renorm-layer",
    "attention-relu-batchnorm-layer",
    "relu-renorm-attention-layer",
    cores=("attention",),
)
def attention(layer: LayerBuilder, options: AttentionOptions) -> Value:
    """Make keys, values and queries with an affine component, then apply the type's words."""
    # Beyond the columns that meet a key, a query has one for each position in the window.
    query_dim = options.key_dim + _window_length(options)
    dim = options.num_heads * (options.key_dim + options.value_dim + query_dim)
    affine_options = layer.merge_options(
        options,
        "ng_affine_options",
        fields=("learning_rate_factor", "l2_regularize"),
        fixed={"max_change": options.max_change},
    )
    value = layer.affine(".affine", layer.read(options.input), dim, **affine_options)
    for word in layer.type_words:
        if word == "attention":
            value = _attend(layer, options, value)
        else:
            value = apply_modifier(layer, options, word, value)
    return value


def _window_length(options: AttentionOptions) -> int:
    return options.num_left_inputs + 1 + options.num_right_inputs


def _attend(layer: LayerBuilder, options: AttentionOptions, source: Value) -> Value:
    """Apply the attention component to each head's keys, values and queries."""
    head_dim = options.value_dim
    if options.output_context:
        head_dim += _window_length(options)
    return layer.apply(
        ".attention",
        "RestrictedAttention",
        source,
        options.num_heads * head_dim,
        value_dim=options.value_dim,
        key_dim=options.key_dim,
        num_left_inputs=options.num_left_inputs,
        num_right_inputs=options.num_right_inputs,
        num_left_inputs_required=options.num_left_inputs_required,
        num_right_inputs_required=options.num_right_inputs_required,
        time_stride=options.time_stride,
        num_heads=options.num_heads,
        output_context=str(options.output_context),  # Capitalized in Kaldi's expansion too.
        key_scale=options.key_scale or 1 / math.sqrt(options.key_dim),
    )
