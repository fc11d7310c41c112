"""Self-attention over a window of frames."""

import math
from dataclasses import dataclass

from nnetbuild.config.options import dimension
from nnetbuild.settings import setting
from nnetbuild.xconfig.layer import Layer, chosen
from nnetbuild.xconfig.layers.steps import StepOptions, step
from nnetbuild.xconfig.options import amount, frames
from nnetbuild.xconfig.registry import register
from nnetbuild.xconfig.values import Value


@dataclass(kw_only=True)
class AttentionOptions(StepOptions):
    key_dim: int = dimension()
    value_dim: int = dimension()
    num_heads: int = dimension(1)
    num_left_inputs: int = frames(at_least=0)
    num_right_inputs: int = frames(at_least=0)
    num_left_inputs_required: int = frames(-1, "-1 for all of them", at_least=-1)
    num_right_inputs_required: int = frames(-1, "-1 for all of them", at_least=-1)
    time_stride: int = frames(1, at_least=1)
    key_scale: float = amount(0.0, "0 for 1/sqrt(key-dim)")
    output_context: bool = setting(True, "Appends the attention weights")
    max_change: float = amount(0.75)
    learning_rate_factor: float | None = amount()
    l2_regularize: float | None = amount()
    ng_affine_options: str = setting("")
    dim: int = dimension(0, "No effect")


@register(
    "attention-renorm-layer",
    "attention-relu-renorm-layer",
    "attention-relu-batchnorm-layer",
    "relu-renorm-attention-layer",
    chains=("attention",),
)
def attention(layer: Layer, options: AttentionOptions) -> Value:
    """An affine component that makes keys, values and queries, and then the steps in the name."""
    window = options.num_left_inputs + 1 + options.num_right_inputs
    query_dim = options.key_dim + window
    affine = layer.passed_on(
        options,
        "ng_affine_options",
        "learning_rate_factor",
        "l2_regularize",
        max_change=options.max_change,
    )
    dim = options.num_heads * (options.key_dim + options.value_dim + query_dim)
    value = layer.affine(".affine", layer.read(options.input), dim, **affine)
    for word in layer.words:
        if word != "attention":
            value = step(layer, options, word, value)
            continue
        value = layer.apply(
            ".attention",
            "RestrictedAttention",
            value,
            options.num_heads * (options.value_dim + window * options.output_context),
            **chosen(options, "value_dim", "key_dim", "num_left_inputs", "num_right_inputs"),
            **chosen(options, "num_left_inputs_required", "num_right_inputs_required"),
            **chosen(options, "time_stride", "num_heads"),
            output_context=str(options.output_context),  # Capitalized in Kaldi's expansion too.
            key_scale=options.key_scale or 1 / math.sqrt(options.key_dim),
        )
    return value
