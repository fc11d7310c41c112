"""Settings of segmentation."""

from dataclasses import dataclass

from nnetbuild.settings import setting


@dataclass(frozen=True, kw_only=True)
class SegmentSettings:
    """How long the utterances may be, and how well their words must fit."""

    max_seconds: float = setting(15.0, "Of an utterance", at_least=2)
    min_pause: float = setting(0.06, "Seconds of silence where a cut may be made", at_least=0)
    min_score: float = setting(
        0.2, "Words are left out where half a second has a lower alignment score", below=1
    )
