"""The components that the modifiers in a layer's type stand for, such as relu and batchnorm."""

from dataclasses import dataclass

from nnetbuild.settings import setting
from nnetbuild.xconfig.builder import LayerBuilder
from nnetbuild.xconfig.options import LayerOptions, proportion
from nnetbuild.xconfig.values import Value

_NONLINEARITIES = {"relu": "RectifiedLinear", "sigmoid": "Sigmoid", "tanh": "Tanh"}


@dataclass(kw_only=True)
class ModifierOptions(LayerOptions):
    """The options of a layer whose type may hold modifiers."""

    self_repair_scale: float = proportion(1e-5)
    target_rms: float = setting(1.0, "Of batchnorm and renorm", above=0)
    dropout_proportion: float = proportion(0.5)


def apply_modifier(
    layer: LayerBuilder,
    options: ModifierOptions,
    word: str,
    source: Value,
    block_dim: int | None = None,
    **component_options: object,
) -> Value:
    """Apply the component that the modifier `word` stands for, and return its node.

    Columns that are `block_dim` apart share their statistics and parameters.
    """
    if word in _NONLINEARITIES:
        kind = _NONLINEARITIES[word]
        component_options.update(block_dim=block_dim, self_repair_scale=options.self_repair_scale)
    elif word == "batchnorm":
        kind = "BatchNorm"
        component_options.update(block_dim=block_dim, target_rms=options.target_rms)
    elif word == "renorm":
        kind = "Normalize"
        component_options.update(target_rms=options.target_rms)
    elif word == "so":
        kind = "ScaleAndOffset"
        component_options.update(block_dim=block_dim)
    else:
        kind = "Dropout"
        component_options.update(dropout_proportion=options.dropout_proportion)
    return layer.apply_same_dim(f".{word}", kind, source, **component_options)
