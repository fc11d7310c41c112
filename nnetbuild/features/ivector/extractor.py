"""A trained i-vector extractor."""

from dataclasses import dataclass

from nnetbuild.features.ivector.front_end import FrontEnd
from nnetbuild.features.ivector.subspace import Subspace
from nnetbuild.hmm.gmm import Mixture


@dataclass(frozen=True, eq=False)
class Extractor:
    """All that turns features into i-vectors. It holds no state, so streams may share one."""

    front_end: FrontEnd
    ubm: Mixture
    subspace: Subspace
