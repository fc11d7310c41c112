"""LF-MMI for a finished model, whose tree, priors and acoustic scale all stay as they are."""

import logging
from collections.abc import Iterable, Sequence

import numpy as np
from torch import Tensor

from nnetbuild.arrays import Array
from nnetbuild.data.batches import Batch
from nnetbuild.errors import InputError
from nnetbuild.graph.lang import Lang
from nnetbuild.hmm.context import Hmms
from nnetbuild.lfmmi.graphs import ChainGraphs, sample_phones
from nnetbuild.nnet.network import Network
from nnetbuild.text.normalization import Words
from nnetbuild.train.objectives.base import Evaluated, Loss, Quality
from nnetbuild.train.objectives.lfmmi import Lfmmi
from nnetbuild.train.objectives.lfmmi_setup import ChainSetup
from nnetbuild.train.settings import TrainSettings

log = logging.getLogger(__name__)


_PHONE_LM_ORDER = 3
_SMALLEST_PRIOR = 1e-20


def graphs_for(hmms: Hmms, lang: Lang, sentences: Sequence[Words]) -> ChainGraphs:
    """Return the graphs of LF-MMI, with a denominator that has the phones of these sentences."""
    phone_lm = sample_phones(lang, sentences, _PHONE_LM_ORDER).model(extra_states=0)
    graphs = ChainGraphs.estimated(hmms, phone_lm, lang)
    graph = graphs.denominator.graph
    log.info("the denominator graph has %d states and %d arcs", graph.num_states, len(graph.arcs))
    return graphs


class DecodersLfmmi(Lfmmi):
    """LF-MMI on the scores that the decoder uses: less any log priors, and times its scale.

    So it suits a cross-entropy model too.
    """

    def __init__(
        self, setup: ChainSetup, settings: TrainSettings, priors: Array | None, scale: float
    ) -> None:
        super().__init__(setup, None, settings)
        self._priors = priors
        self._scale = scale

    def prepare(self, network: Network) -> tuple[str, ...]:
        try:
            return super().prepare(network)
        except InputError:  # The cross-entropy branch is unusable, and can be done without.
            self.check_output(network, network.graph.main_output, normalized=False)
            return (network.graph.main_output,)

    def loss(self, outputs: Sequence[Tensor], batch: Batch) -> Loss:
        return super().loss([self._scores(outputs[0]), *outputs[1:]], batch)

    def evaluate(self, utterances: Iterable[Evaluated]) -> Quality:
        return super().evaluate(one._replace(output=self._scores(one.output)) for one in utterances)

    def priors(self, quality: Quality | None) -> Array | None:
        return self._priors

    def _scores(self, output: Tensor) -> Tensor:
        if self._priors is not None:
            output = output - output.new_tensor(np.log(np.maximum(self._priors, _SMALLEST_PRIOR)))
        return output if self._scale == 1 else output * self._scale
