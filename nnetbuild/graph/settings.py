"""Settings of the lexicon and the decoding graph."""

from dataclasses import dataclass

from nnetbuild.errors import InputError
from nnetbuild.settings import setting


@dataclass(frozen=True, kw_only=True)
class LangSettings:
    """How a lang directory treats silence and unknown words."""

    silence_phone: str = setting("SIL")
    silence_probability: float = setting(
        0.5, "Of silence between words", at_least=0, below=1, aliases=("sil-prob",)
    )
    oov: str | None = setting(None, "The word for unknown words; else their utterances are skipped")

    def __post_init__(self) -> None:
        for symbol in (self.silence_phone, self.oov):
            if symbol is not None and symbol.split() != [symbol]:
                raise InputError(f"'{symbol}' cannot be a phone or a word")


@dataclass(frozen=True, kw_only=True)
class GraphSettings:
    """How a decoding graph weighs its parts."""

    self_loop_scale: float | None = setting(
        None,
        "Weight of the HMMs' duration model. Default: 1 for a chain model, else 0.1",
        at_least=0,
    )
