"""What a model directory asks to be done with the lattice of an utterance that has ended."""

from nnetbuild.model_dir.graph import GraphDirectory
from nnetbuild.model_dir.online import OnlineOptions
from nnetbuild.recognize.recognizer import Recognizer
from nnetbuild.recognize.rescoring import Rescorer, own_rescoring
from nnetbuild.search.decoder import Hypothesis
from nnetbuild.search.minimum_risk import least_risky


class SecondPass:
    """Rescores with the directory's rescore/, and chooses words as its own decoder would.

    It holds no state, so threads may share one.
    """

    def __init__(
        self, recognizer: Recognizer, graph: GraphDirectory, options: OnlineOptions
    ) -> None:
        self._recognizer = recognizer
        self._options = options
        rescoring = None if recognizer.has_phrases else own_rescoring(recognizer.model.directory)
        self._rescorer = Rescorer(rescoring, graph) if rescoring else None

    def __call__(self, first_pass: Hypothesis) -> Hypothesis:
        """Return the path to report, given the search's best path with its lattice."""
        if not first_pass.lattice or not (self._rescorer or self._options.minimum_risk):
            return first_pass
        lattice, _ = self._recognizer.word_lattice(first_pass.lattice)
        if self._rescorer:
            lattice = self._rescorer.rescore(first_pass, lattice) or lattice
        lm_scale = self._options.final_lm_scale
        costs = lm_scale * lattice.costs(self._recognizer.acoustic_scale / lm_scale)
        if self._options.minimum_risk:
            sentence = least_risky(lattice, costs)
        else:
            [sentence] = lattice.best(costs, 1)
        return lattice.hypothesis_of(sentence, is_complete=first_pass.is_complete)
