"""Settings of the lexicon and the decoding graph."""

from dataclasses import dataclass
from pathlib import Path

from nnetbuild.errors import InputError
from nnetbuild.settings import setting


@dataclass(frozen=True, kw_only=True)
class LangSettings:
    """How a lang directory treats silence, unknown words and stress."""

    silence_phone: str = setting("SIL")
    silence_probability: float = setting(
        0.5, "Of silence between words", at_least=0, below=1, aliases=("sil-prob",)
    )
    oov: str | None = setting(None, "The word for unknown words; else their utterances are skipped")
    oov_phone: str | None = setting(
        None, "A noise phone for that word, such as SPN. Default: the silence phone"
    )
    share_stress: bool = setting(
        False, "Phones that differ only in a last digit, such as AH0 and AH1, share a tree's root"
    )
    phone_symbol_table: Path | None = setting(
        None, "A model's phones.txt, whose phones and ids the lang directory then has"
    )

    def __post_init__(self) -> None:
        for symbol in (self.silence_phone, self.oov, self.oov_phone):
            if symbol is not None and symbol.split() != [symbol]:
                raise InputError(f"'{symbol}' cannot be a phone or a word")
        if self.oov_phone and not self.oov:
            raise InputError("oov_phone needs oov, the word that it says")


@dataclass(frozen=True, kw_only=True)
class GraphSettings:
    """How a decoding graph weighs its parts."""

    self_loop_scale: float | None = setting(
        None,
        "Weight of the HMMs' duration model. Default: 1 for a chain model, else 0.1",
        at_least=0,
    )
    keep_oov: bool = setting(
        True, "Let the graph give the word for unknown words, which may swallow known ones too"
    )
