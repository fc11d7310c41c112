"""Settings of adaptation. Each is a flag of `nnetbuild adapt`."""

from dataclasses import dataclass

from nnetbuild.settings import setting


@dataclass(frozen=True, kw_only=True)
class FineTuningSettings:
    """How the network learns from the user's audio."""

    epochs: int = setting(
        0, "Default: 1, or more with little speech", at_least=1, aliases=("num-epochs",)
    )
    learning_rate: float = setting(0.0005, "At the start", above=0, aliases=("lr",))
    speeds: tuple[float, ...] = setting(
        (0.9, 1.0, 1.1), "Train on a copy at each speed", at_least=0.5, at_most=2
    )
    freeze: tuple[str, ...] = setting((), "Components to leave as they are; * matches any text")
    original_weight: float = setting(
        0.0,
        "Average the result with the original at this weight, to forget less",
        at_least=0,
        below=1,
    )
    held_out_fraction: float = setting(
        0.1, "Of the utterances, up to 300; whole speakers if there are enough", above=0, below=1
    )


@dataclass(frozen=True, kw_only=True)
class MixingSettings:
    """How the user's text joins the language model."""

    text_weight: float = setting(0.5, "The text's share of the probability", above=0, at_most=1)
    g2p: bool = setting(False, "Add the text's unknown words, with learned pronunciations")
