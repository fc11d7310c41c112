"""A model and a graph, put together."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from nnetbuild.arrays import Array
from nnetbuild.errors import InputError, located
from nnetbuild.features.ivector.tables import Ivectors
from nnetbuild.features.options import CmvnOptions
from nnetbuild.graph.characters import BLANK, SPACE, TOKENS_FILE, Alphabet
from nnetbuild.io.flags import read_flags
from nnetbuild.io.fst import read_fst
from nnetbuild.io.long_matrix import LongMatrix, blocks_of
from nnetbuild.io.text import read_symbols
from nnetbuild.io.timed_text import Word
from nnetbuild.model_dir.subsampling import subsampling_in
from nnetbuild.nnet.files.sources import folder_of, load
from nnetbuild.nnet.further_inputs import ivector_dim, warn_of_unused_context
from nnetbuild.nnet.inference import Evaluator
from nnetbuild.search.decoder import Decoder, Hypothesis
from nnetbuild.search.settings import USUAL_ACOUSTIC_SCALE, SearchSettings
from nnetbuild.search.word_times import confidences, phone_names, spans_by_letters, spans_by_phones
from nnetbuild.settings import checked_values

log = logging.getLogger(__name__)

SEARCH_FILE = "decode.conf"
_CONTEXT_SETTINGS = ("extra_left_context", "extra_right_context")
_SAME_WORD_SECONDS = 0.5


class Recognizer:
    """A model and a graph, with the options that lie beside the model.

    Without a graph, a CTC model is decoded greedily.
    """

    def __init__(
        self,
        model: Path,
        graph: Path | None,
        device: torch.device,
        search: Mapping[str, Any],
        ivectors: Ivectors,
    ) -> None:
        network = load(model)
        self.provenance, self.ivectors = network.provenance, ivectors
        self.folder = folder_of(model)
        if network.transitions is None:
            raise InputError("decoding needs a .mdl, with its transition model", model)
        if (self.folder / "online_cmvn").exists():
            raise InputError("a model trained with online CMVN is not supported yet", self.folder)
        self.cmvn = CmvnOptions.find(self.folder) or CmvnOptions()
        if not (self.folder / "cmvn_opts").exists():
            log.warning("%s has no cmvn_opts; each speaker's mean is subtracted", self.folder)
        stored = self.folder / SEARCH_FILE
        values = read_flags(stored, SearchSettings) if stored.exists() else {}
        usual = {"acoustic_scale": 1.0 if network.priors is None else USUAL_ACOUSTIC_SCALE}
        self.settings = SearchSettings(
            **{**usual, **values, **checked_values(SearchSettings, search)}
        )
        self.acoustic_scale = self.settings.acoustic_scale or USUAL_ACOUSTIC_SCALE
        extra = self.settings.extra_left_context, self.settings.extra_right_context
        warn_of_unused_context(network, extra)
        with located(model):
            ivectors.fit(ivector_dim(network, given=bool(ivectors)))
            self.subsampling = stride = subsampling_in(self.folder)
            self.evaluate = Evaluator(
                network, device, stride=stride, use_priors=True, extra_context=extra
            )
        ivectors.check_extractor(self.folder)
        self._transitions = network.transitions
        self._decoder: Decoder | None = None
        self._alphabet = (
            Alphabet.load(self.folder) if (self.folder / TOKENS_FILE).exists() else None
        )
        if graph:
            self._read_graph(graph if graph.is_file() else graph / "HCLG.fst")
        elif not self._alphabet:
            raise InputError(
                f"give --graph; only a CTC model, with its {TOKENS_FILE}, needs none", self.folder
            )
        elif unused := [name for name in search if name not in _CONTEXT_SETTINGS]:
            raise InputError(f"{unused[0]} does not apply to greedy decoding; give --graph")

    def _read_graph(self, path: Path) -> None:
        fst = read_fst(path)
        self._words = {n: word for word, n in read_symbols(path.parent / "words.txt").items()}
        self._phones = phone_names(self.folder, path.parent)
        with located(path):
            if unknown := set(np.unique(fst.arcs["output"]).tolist()) - {0, *self._words}:
                raise InputError(f"the graph has the word {min(unknown)}, which words.txt lacks")
            self._decoder = Decoder(fst, self._transitions, self.settings)

    def search(self, output: Array | LongMatrix, *, lattice: bool = False) -> Hypothesis:
        if self._decoder and len(output):
            return self._decoder.decode(output, lattice=lattice)
        tokens = np.concatenate([block.argmax(1) for block in blocks_of(output)])
        return Hypothesis(tokens.tolist(), tokens + 1, 0.0, bool(len(output)), [])

    def spell(self, labels: Sequence[int]) -> list[str]:
        if self._alphabet and not self._decoder:
            return self._alphabet.decode(labels)
        return [self._words[label] for label in labels]

    def timed(self, hypothesis: Hypothesis, frame_seconds: float) -> list[Word]:
        """With confidences, if the hypothesis has a lattice."""
        if self._alphabet:
            spans = spans_by_letters(hypothesis, BLANK, SPACE)
        else:
            if not self._phones:
                log.warning("%s has no phones.txt, so the words' times are rough", self.folder)
            spans = spans_by_phones(hypothesis, self._transitions, self._phones)
        certainties: Sequence[float | None] = [None] * len(spans)
        if lattice := hypothesis.lattice:
            costs, reach = lattice.costs(self.acoustic_scale), _SAME_WORD_SECONDS / frame_seconds
            certainties = [round(own, 3) for own in confidences(hypothesis, lattice, costs, reach)]
        rows = zip(self.spell(hypothesis.words), spans, certainties, strict=True)
        return [Word(text, a * frame_seconds, b * frame_seconds, own) for text, (a, b), own in rows]
