"""Writing a directory in Vosk's usual layout, with the options of Kaldi's online decoder too."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path

from nnetbuild.errors import InputError
from nnetbuild.features.ivector.extractor import Extractor
from nnetbuild.features.ivector.options import OnlineIvectorOptions
from nnetbuild.features.online_cmvn import OnlineNormalization
from nnetbuild.features.options import FeatureOptions, OptionsWithPitch
from nnetbuild.features.recorded import options_file, pitch_file, record_options
from nnetbuild.graph.lang_layout import LangLayout
from nnetbuild.io.atomic import write_lines
from nnetbuild.io.flags import format_flags
from nnetbuild.io.fst import read_fst, write_fst
from nnetbuild.model_dir.cmvn_files import write_global_statistics
from nnetbuild.model_dir.directory import copy_if_present
from nnetbuild.model_dir.extractor import ExtractorDirectory
from nnetbuild.model_dir.graph import GraphDirectory
from nnetbuild.model_dir.layouts import KaldiOnlineLayout, VoskLayout
from nnetbuild.model_dir.online import SILENCE_WEIGHT, VOSK_FINAL_LM_SCALE, OnlineOptions
from nnetbuild.model_dir.word_boundaries import write_word_boundaries
from nnetbuild.search.endpoints import EndpointRules
from nnetbuild.search.settings import SearchSettings
from nnetbuild.settings import format_scalar


class VoskWriter:
    """Fills the empty folder `root`, which is to be renamed `final_root`.

    Kaldi's files name each other by absolute paths. Vosk, and we, read the directory anywhere.
    `write_decoder_options` comes last, since it lists what the others wrote.
    """

    def __init__(self, root: Path, final_root: Path) -> None:
        self.files = VoskLayout(root)
        self._final_root = final_root.absolute()
        self._kaldi_flags: dict[str, object] = {}

    def write_features(self, options: FeatureOptions) -> None:
        """Say which features the model takes."""
        folder = self.files.feature_options_folder
        record_options(options, folder)
        self._kaldi_flags["feature-type"] = options.type
        self._kaldi_flags[f"{options.type}-config"] = options_file(folder, options.type)
        if isinstance(options, OptionsWithPitch):
            self._kaldi_flags |= {"add-pitch": True, "online-pitch-config": pitch_file(folder)}

    def write_online_cmvn(self, cmvn: OnlineNormalization) -> None:
        """Have the network's input normalized."""
        options = self.files.feature_options_folder / "online_cmvn.conf"
        write_lines(options, format_flags(cmvn.options))
        write_global_statistics(self.files.global_statistics, cmvn.global_statistics)
        self._kaldi_flags["cmvn-config"] = options
        self._kaldi_flags["global-cmvn-stats"] = self.files.global_statistics

    def write_extractor(
        self, extractor: Extractor, options: OnlineIvectorOptions, silence: Sequence[int]
    ) -> None:
        """Add the i-vector extractor, in which frames of `silence` count for little."""
        folder = ExtractorDirectory(self.files.extractor)
        folder.write(extractor)
        named_files = {
            "splice-config": folder.splice_options,
            "cmvn-config": folder.cmvn_options,
            "lda-matrix": folder.transform,
            "global-cmvn-stats": folder.global_statistics,
            "diag-ubm": folder.ubm,
            "ivector-extractor": folder.subspace,
        }
        path = self.files.feature_options_folder / "ivector_extractor.conf"
        write_lines(path, [*self._lines(named_files), *format_flags(options)])
        self._kaldi_flags["ivector-extraction-config"] = path
        self._kaldi_flags["ivector-silence-weighting.silence-phones"] = _joined(silence)
        self._kaldi_flags["ivector-silence-weighting.silence-weight"] = SILENCE_WEIGHT

    def write_graph(
        self, source: GraphDirectory, positions: Mapping[int, str], word_penalty: float
    ) -> None:
        """Copy a graph, with each phone's place in a word. Vosk has no option for the penalty."""
        target = GraphDirectory(self.files.graph)
        target.copy_from(source)
        copy_if_present(source.phones_file, target.phones_file)
        lexicons = (LangLayout(folder.root).pronunciations for folder in (source, target))
        copy_if_present(*lexicons)
        if positions:
            write_word_boundaries(self.files.word_boundary, positions)
        if word_penalty and source.is_lookahead:
            raise InputError("a word penalty cannot be put into a look-ahead graph", source.root)
        if word_penalty:
            graph = read_fst(source.graph_file)
            arcs = graph.arcs.copy()
            arcs["cost"][arcs["output"] != 0] += word_penalty
            write_fst(target.graph_file, replace(graph, arcs=arcs))

    def write_decoder_options(
        self, search: SearchSettings, online: OnlineOptions, subsampling: int
    ) -> None:
        """Write model.conf for Vosk and online.conf for Kaldi. `search` has an acoustic scale."""
        assert search.acoustic_scale
        flags = {
            "min-active": search.min_active,
            "max-active": search.max_active,
            "beam": search.beam,
            "lattice-beam": search.lattice_beam,
            "acoustic-scale": search.acoustic_scale,
            "frame-subsampling-factor": subsampling,
            "frames-per-chunk": online.frames_per_chunk,
            "extra-left-context-initial": (
                search.extra_left_context or online.extra_left_context_initial
            ),
            **dict(_endpoint_flags(online.endpoints)),
        }
        online_conf = KaldiOnlineLayout(self.files.root).decoder_options
        write_lines(online_conf, self._lines(self._kaldi_flags | flags))
        # Vosk scales the graph's costs before it chooses the words. This keeps their balance.
        scale = search.acoustic_scale * VOSK_FINAL_LM_SCALE / online.final_lm_scale
        vosk_flags = flags | {"acoustic-scale": round(scale, 6)}
        write_lines(self.files.decoder_options, self._lines(vosk_flags))

    def _lines(self, flags: Mapping[str, object]) -> Iterator[str]:
        for name, value in flags.items():
            if isinstance(value, Path):
                yield f"--{name}={self._final_root / value.relative_to(self.files.root)}"
            else:
                yield f"--{name}={format_scalar(value)}"


def _endpoint_flags(endpoints: EndpointRules) -> Iterator[tuple[str, object]]:
    """Yield the silence phones, and what differs from Kaldi's rules."""
    yield "endpoint.silence-phones", _joined(endpoints.silence_phones)
    pairs = zip(endpoints.rules, EndpointRules().rules, strict=True)
    for number, (rule, usual) in enumerate(pairs, 1):
        for name, value in asdict(rule).items():
            if value != getattr(usual, name):
                flag = f"endpoint.rule{number}.{name.replace('_', '-')}"
                yield flag, value


def _joined(phones: Iterable[int]) -> str:
    return ":".join(map(str, phones))
