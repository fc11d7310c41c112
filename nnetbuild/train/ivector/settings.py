"""The settings of training an i-vector extractor."""

from dataclasses import dataclass

from nnetbuild.settings import setting


@dataclass(frozen=True, kw_only=True)
class ExtractorSettings:
    """How large an extractor is, and how much it is trained."""

    num_gauss: int | None = setting(
        None, "Default: one for every 2,000 frames, up to 512", at_least=1, at_most=4096
    )
    ivector_dim: int | None = setting(
        None,
        "Default: one for every 5,000 frames and 4 utterances, from 2 up to 100. A recipe takes "
        "the network's",
        at_least=2,
        at_most=1000,
    )
    num_iters: int = setting(10, "Rounds of EM for the extractor", at_least=1, at_most=1000)
    max_frames: int = setting(
        2_000_000, "Train on a random subset of this size, which is held in memory", at_least=1000
    )
    online_cmvn_iextractor: bool = setting(
        False, "Model the features after online CMVN, for a network that takes them so"
    )
