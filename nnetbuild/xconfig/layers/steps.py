"""The element-wise components that the words of a layer's type stand for."""

from dataclasses import dataclass

from nnetbuild.settings import setting
from nnetbuild.xconfig.layer import Layer
from nnetbuild.xconfig.options import LayerOptions, proportion
from nnetbuild.xconfig.values import Value

_NONLINEARITIES = {"relu": "RectifiedLinear", "sigmoid": "Sigmoid", "tanh": "Tanh"}


@dataclass(kw_only=True)
class StepOptions(LayerOptions):
    self_repair_scale: float = proportion(1e-5)
    target_rms: float = setting(1.0, "Of batchnorm and renorm", above=0)
    dropout_proportion: float = proportion(0.5)


def step(
    layer: Layer,
    options: StepOptions,
    word: str,
    value: Value,
    block_dim: int | None = None,
    **more: object,
) -> Value:
    """Columns that are `block_dim` apart share their statistics and parameters."""
    if word in _NONLINEARITIES:
        kind = _NONLINEARITIES[word]
        more |= {"block_dim": block_dim, "self_repair_scale": options.self_repair_scale}
    elif word == "batchnorm":
        kind = "BatchNorm"
        more |= {"block_dim": block_dim, "target_rms": options.target_rms}
    elif word == "renorm":
        kind = "Normalize"
        more |= {"target_rms": options.target_rms}
    elif word == "so":
        kind = "ScaleAndOffset"
        more |= {"block_dim": block_dim}
    else:
        kind = "Dropout"
        more |= {"dropout_proportion": options.dropout_proportion}
    return layer.keep(f".{word}", kind, value, **more)
