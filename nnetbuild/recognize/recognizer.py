"""A network and a graph, put together: from the network's output to words."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from nnetbuild.arrays import Array
from nnetbuild.errors import InputError, located
from nnetbuild.export.requirements import require_onnx
from nnetbuild.features.ivector.tables import Ivectors
from nnetbuild.graph.characters import BLANK, SPACE
from nnetbuild.io.long_matrix import LongMatrix, blocks_of
from nnetbuild.io.timed_text import Word
from nnetbuild.model_dir.directory import ModelDirectory
from nnetbuild.model_dir.graph import GraphDirectory
from nnetbuild.model_dir.phrase_graph import PhraseList, with_unknown_joined
from nnetbuild.model_dir.word_boundaries import marked_phone_names, silence_phones
from nnetbuild.recognize.acoustic_model import NetworkModel
from nnetbuild.search.decoder import Decoder, Hypothesis, Search
from nnetbuild.search.determinization import Determinized, determinize
from nnetbuild.search.lattice import Lattice
from nnetbuild.search.settings import USUAL_ACOUSTIC_SCALE, SearchSettings
from nnetbuild.search.word_times import calibrated, confidences, spans_by_letters, spans_by_phones
from nnetbuild.settings import checked_values

log = logging.getLogger(__name__)

_NETWORK_SETTINGS = (
    "extra_left_context",
    "extra_right_context",
    "frame_subsampling_factor",
    "int8",
)
_SAME_WORD_SECONDS = 0.5  # Arcs of a word that are this near in a lattice support each other.


class Recognizer:
    """A directory's network with a graph. Without a graph, a CTC model is decoded greedily.

    `search` holds fields of SearchSettings, which take the place of the directory's own.
    `phrases` take the place of the graph's language model.
    """

    def __init__(
        self,
        directory: ModelDirectory,
        graph: GraphDirectory | None,
        device: torch.device,
        search: Mapping[str, Any],
        ivectors: Ivectors,
        phrases: PhraseList | None = None,
    ) -> None:
        chosen = directory.read_search_options() | checked_values(SearchSettings, search)
        settings = SearchSettings(**chosen)
        extra_context = settings.extra_left_context, settings.extra_right_context
        directory = directory.with_subsampling(settings.frame_subsampling_factor)
        self.model = NetworkModel(directory, device, ivectors, extra_context)
        if settings.int8:
            _multiply_in_int8(self.model, device)
        usual_scale = 1.0 if self.model.network.priors is None else USUAL_ACOUSTIC_SCALE
        self.acoustic_scale = settings.acoustic_scale or usual_scale
        self.settings = replace(settings, acoustic_scale=self.acoustic_scale)

        self._alphabet = directory.read_alphabet() if directory.is_ctc else None
        self._decoder: Decoder | None = None
        self.has_phrases = phrases is not None
        self._has_warned_of_times = False
        if graph:
            phones = self.model.transitions.topology.phones
            self.phone_names = marked_phone_names(directory, graph, phones)
            searched, self._words = (
                phrases.graph(directory, graph, self.model.transitions)
                if phrases
                else graph.search_graph(self.model.transitions)
            )
            with located(graph.graph_file):
                self._decoder = Decoder(searched, self.model.transitions, self.settings)
        else:
            _check_greedy(directory, search)

    @property
    def silence_phones(self) -> tuple[int, ...]:
        """The phones that are no speech, as far as the model's files tell."""
        return silence_phones(self.phone_names, self.model.transitions.topology.phones)

    def search(self, output: Array | LongMatrix, *, lattice: bool = False) -> Hypothesis:
        """Return the best path for the network's output, (frames, pdfs)."""
        if self._decoder and len(output):
            return self._decoder.decode(output, lattice=lattice)
        tokens = np.concatenate([block.argmax(1) for block in blocks_of(output)])
        return Hypothesis(
            words=tokens.tolist(),
            alignment=tokens + 1,  # A CTC model's output i is transition-id i + 1.
            cost=0.0,
            is_complete=len(output) > 0,
            word_frames=[],
        )

    def start_search(self) -> Search:
        """Return a search that has taken no frames, and that makes a lattice."""
        assert self._decoder, "a greedy search keeps no state"
        return self._decoder.start(lattice=True)

    def word_lattice(self, lattice: Lattice) -> Determinized:
        """Return the word lattice of a search's lattice, within the settings' lattice beam."""
        return determinize(lattice, self.acoustic_scale, self.settings.lattice_beam)

    def spell(self, labels: Sequence[int]) -> list[str]:
        """Return the words that the labels of a path stand for."""
        if self._alphabet and not self._decoder:
            return self._alphabet.decode(labels)
        return [self._words[label] for label in labels]

    def timed_words(self, hypothesis: Hypothesis, frame_seconds: float) -> list[Word]:
        """Return a path's words with their times, and with confidences if it has a lattice.

        `frame_seconds` is the time from one output frame to the next.
        """
        rows = zip(
            self.spell(hypothesis.words),
            self._spans(hypothesis),
            self._confidences(hypothesis, frame_seconds),
            strict=True,
        )
        words = [
            Word(text, start * frame_seconds, end * frame_seconds, confidence)
            for text, (start, end), confidence in rows
        ]
        return with_unknown_joined(words) if self.has_phrases else words

    def _spans(self, hypothesis: Hypothesis) -> list[tuple[int, int]]:
        if self._alphabet:
            return spans_by_letters(hypothesis, BLANK, SPACE)
        if not self.phone_names and not self._has_warned_of_times:
            self._has_warned_of_times = True
            root = self.model.directory.root
            log.warning(
                "%s has no phones.txt or word boundaries, so the words' times are rough", root
            )
        return spans_by_phones(hypothesis, self.model.transitions, self.phone_names)

    def _confidences(self, hypothesis: Hypothesis, frame_seconds: float) -> Sequence[float | None]:
        lattice = hypothesis.lattice
        if not lattice:
            return [None] * len(hypothesis.words)
        costs = lattice.costs(self.acoustic_scale)
        posteriors = confidences(hypothesis, lattice, costs, _SAME_WORD_SECONDS / frame_seconds)
        return [round(calibrated(posterior), 3) for posterior in posteriors]


def _multiply_in_int8(model: NetworkModel, device: torch.device) -> None:
    """Have the model's evaluator use a quantized form of its network."""
    if device.type != "cpu":
        raise InputError("int8 runs on a CPU; choose the device cpu")
    require_onnx("int8")
    from nnetbuild.export.int8_network import Int8Network

    with located(model.directory.model_file, "with int8"):
        model.evaluator.compute_with(Int8Network(model.network, model.subsampling))


def _check_greedy(directory: ModelDirectory, search: Mapping[str, Any]) -> None:
    if not directory.is_ctc:
        raise InputError(
            f"give --graph; only a CTC model, with its {directory.files.tokens.name}, needs none",
            directory.root,
        )
    for name in search:
        if name not in _NETWORK_SETTINGS:
            raise InputError(f"{name} does not apply to greedy decoding; give --graph")
