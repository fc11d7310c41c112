"""What `prepare` settles about a corpus's long recordings, before any model is loaded."""

from dataclasses import dataclass
from pathlib import Path

from nnetbuild.graph.settings import LangSettings
from nnetbuild.text.settings import TextSettings


@dataclass(frozen=True, kw_only=True)
class FirstModel:
    """What a GMM to cut with is trained from."""

    short: Path  # The short utterances, in the lexicon's spelling.
    normalized: Path  # All utterances, likewise.
    lexicon: Path
    lang: LangSettings
    sample_rate: int


@dataclass(frozen=True, kw_only=True)
class CuttingPlan:
    """Which utterances of a corpus to cut, with what, and in which work directory."""

    data: Path
    long: frozenset[str]
    model: Path | FirstModel
    folder: Path
    text: TextSettings
    allow_pipes: bool
