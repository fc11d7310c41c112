"""Options of computing i-vectors, under Kaldi's names."""

from dataclasses import dataclass

from nnetbuild.settings import setting


@dataclass(frozen=True, kw_only=True)
class OnlineIvectorOptions:
    """How an extractor is applied. A network should be decoded with those it was trained with."""

    ivector_period: int = setting(10, "Frames between i-vectors", at_least=1, at_most=1_000_000)
    num_gselect: int = setting(5, "The most Gaussians that share a frame", at_least=1)
    min_post: float = setting(0.025, "Smaller shares are dropped", at_least=0, below=0.5)
    posterior_scale: float = setting(0.1, "What one frame counts for", above=0, at_most=1)
    max_count: float = setting(
        0.0, "More speech than this, in scaled frames, adds no certainty. 0: no limit", at_least=0
    )
    max_remembered_frames: float = setting(
        1000.0, "What a speaker's earlier utterances count for, at most", at_least=0
    )


@dataclass(frozen=True, kw_only=True)
class IvectorTableOptions:
    """How a corpus's i-vectors are grouped and stored."""

    utts_per_spk_max: int | None = setting(
        None, "Start a speaker afresh after this many utterances. Use 2 for training", at_least=1
    )
    compress: bool = setting(False, "Store Kaldi's compressed matrices")
