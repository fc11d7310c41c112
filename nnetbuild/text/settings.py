"""Settings of text normalization."""

from dataclasses import dataclass

from nnetbuild.errors import InputError
from nnetbuild.settings import setting


@dataclass(frozen=True, kw_only=True)
class TextSettings:
    """Whether text is made to match a model's words, and in which language numbers are said."""

    normalize: bool | None = setting(
        None,
        "Match the text's case, punctuation and numbers to the words. Default: true for prepare "
        "and align, and otherwise if the model was trained so or --language is given",
    )
    language: str | None = setting(
        None, "The language of numbers, such as de or pt-BR. Default: the model's, or else en"
    )

    def __post_init__(self) -> None:
        if self.normalize is False and self.language:
            raise InputError("--language does not apply with --normalize false")

    def applies(self, *, by_default: bool) -> bool:
        """Say whether text is to be normalized."""
        return by_default or bool(self.language) if self.normalize is None else self.normalize
