"""Where each file of a model directory lies. No other package names these files.

To add a layout, write a subclass of `Layout` that recognises its directories and sets the paths
that differ, and list it in `LAYOUTS`.
"""

from pathlib import Path
from typing import ClassVar, NamedTuple

from nnetbuild.errors import InputError, quoted
from nnetbuild.features.feature_types import FEATURE_TYPES
from nnetbuild.features.ivector.tables import EXTRACTOR_ID_FILE
from nnetbuild.features.recorded import options_file, pitch_file, recorded_options
from nnetbuild.model_dir.kaldi_conf import (
    DECODER_FLAGS,
    EXTRACTOR_FLAGS,
    ONLINE_FLAGS,
    KaldiConf,
)

CHECKPOINTS_FOLDER = "checkpoints"
_MODEL_OF_WORK = "model"
_GRAPH_FILES = ("HCLG.fst", "HCLr.fst", "Gr.fst")
_NO_FLAGS = KaldiConf.of({})


class FeatureFiles(NamedTuple):
    """What says which features a model takes. A file that is None leaves Kaldi's defaults."""

    type: str
    options: Path | None
    has_pitch: bool = False
    pitch_options: Path | None = None


class OnlineCmvnFiles(NamedTuple):
    """The files of a network's own online CMVN. Without options, it has Kaldi's defaults."""

    global_statistics: Path
    options: Path | None = None


class Layout:
    """The flat layout: that of Kaldi's experiment directories, and of all that we write.

    A directory has only the files that its kind of model needs.
    """

    # A directory for an online decoder is whole in itself, and never has per-speaker CMVN.
    is_deployed: ClassVar[bool] = False
    is_vosk: ClassVar[bool] = False
    must_be_whole = True  # Not if the user named only the model's file.

    def __init__(self, root: Path) -> None:
        self.root = root
        self.model = root / "final.mdl"
        self.checkpoints = root / CHECKPOINTS_FOLDER
        self.last_checkpoint = self.checkpoints / "last"
        self.training_log = root / "log.jsonl"

        # What the model takes.
        self.feature_options_folder = root  # It has fbank.conf or mfcc.conf.
        self.cmvn_options = root / "cmvn_opts"
        self.online_cmvn = root / "online_cmvn"  # Only its presence matters.
        self.global_statistics = root / "global_cmvn.stats"  # For online CMVN.
        self.extractor = root / "ivector"  # A folder, as in Vosk's models.
        self.extractor_id = root / EXTRACTOR_ID_FILE
        self.cepstral_transform = root / "cepstra.mat"  # For a GMM.

        # What its outputs mean.
        self.subsampling = root / "frame_subsampling_factor"
        self.tree = root / "tree"
        self.phones = root / "phones.txt"
        self.tokens = root / "tokens.txt"  # For CTC, in place of the tree and the phones.

        # For decoding.
        self.text_rules = root / "text_rules.json"  # How its transcripts were normalized.
        self.graph = root / "graph"
        self.search_options = root / "decode.conf"
        self.rescoring_lm = root / "rescore/G.carpa"
        self.rescoring_grammar = root / "rescore/G.fst"  # The graph's own, which is taken out.
        self.rnnlm = root / "rnnlm"

        # For LF-MMI.
        self.denominator = root / "den.fst"
        self.normalization = root / "normalization.fst"
        self.phone_lm = root / "phone_lm.fst"
        self.untrained_transitions = root / "0.trans_mdl"

    @property
    def word_boundary(self) -> Path:
        """The file that says where in a word each phone comes."""
        is_flat = self.graph == self.root and not (self.root / "phones").is_dir()
        return self.graph / ("word_boundary.int" if is_flat else "phones/word_boundary.int")

    def is_present(self) -> bool:
        """Whether the directory at `root` has this layout."""
        return self.model.exists()

    def feature_files(self) -> FeatureFiles | None:
        """Return what says which features the model takes, if the directory says."""
        path = recorded_options(self.feature_options_folder)
        return _with_pitch_beside(path) if path else None

    def online_cmvn_files(self) -> OnlineCmvnFiles | None:
        """Return the files of online CMVN, if the network's input gets that."""
        if not self.online_cmvn.exists():
            return None
        options = self.cmvn_options if self.cmvn_options.exists() else None
        return OnlineCmvnFiles(self.global_statistics, options)

    def decoder_flags(self) -> KaldiConf:
        """Return the options of Kaldi's online decoder that hold for this directory."""
        return _NO_FLAGS

    def extractor_flags(self) -> KaldiConf:
        """Return the options that the online decoder applies the i-vector extractor with."""
        return _NO_FLAGS


class FlatVoskLayout(Layout):
    """Vosk's older layout, in which the graph's files lie beside the model."""

    is_deployed = True
    is_vosk = True

    def __init__(self, root: Path) -> None:
        super().__init__(root)
        self.graph = root

    def is_present(self) -> bool:
        # No one file is required, so that the lack of any is reported as such.
        marks = [
            any((self.root / name).exists() for name in (*_GRAPH_FILES, "word_boundary.int")),
            any(options_file(self.root, name).exists() for name in FEATURE_TYPES)
            or self.extractor.is_dir()
            or self.global_statistics.exists(),
        ]
        return all(marks) and not self.cmvn_options.exists()

    def feature_files(self) -> FeatureFiles | None:
        mfcc, fbank = (options_file(self.feature_options_folder, t) for t in ("mfcc", "fbank"))
        if not (self.must_be_whole or mfcc.exists() or fbank.exists()):
            return None
        return _with_pitch_beside(fbank if fbank.exists() and not mfcc.exists() else mfcc)

    def online_cmvn_files(self) -> OnlineCmvnFiles | None:
        return OnlineCmvnFiles(self.global_statistics) if self.global_statistics.exists() else None

    def decoder_flags(self) -> KaldiConf:
        """Return what Vosk sets for a directory without a model.conf."""
        return KaldiConf.of(
            {
                "max-active": 7000,
                "beam": 13,
                "lattice-beam": 6,
                "acoustic-scale": 1,
                "frame-subsampling-factor": 3,
                "endpoint.silence-phones": "1:2:3:4:5:6:7:8:9:10",
            }
        )

    def extractor_flags(self) -> KaldiConf:
        return KaldiConf.of({"max-count": 100, "online-cmvn-iextractor": "false"})


class VoskLayout(FlatVoskLayout):
    """Vosk's usual layout, with the folders am, conf, graph and ivector."""

    def __init__(self, root: Path) -> None:
        super().__init__(root)
        self.model = root / "am/final.mdl"
        self.tree = root / "am/tree"
        self.global_statistics = root / "am/global_cmvn.stats"
        self.feature_options_folder = root / "conf"
        self.decoder_options = root / "conf/model.conf"
        self.graph = root / "graph"
        self.phones = self.graph / "phones.txt"

    def is_present(self) -> bool:
        has_other_model = Layout(self.root).is_present()
        return self.model.exists() or (self.decoder_options.exists() and not has_other_model)

    def decoder_flags(self) -> KaldiConf:
        if not (self.must_be_whole or self.decoder_options.exists()):
            return _NO_FLAGS
        defaults = KaldiConf.of({"beam": 16, "max-active": 2**31 - 1, "lattice-beam": 10})
        return KaldiConf.read(self.decoder_options, DECODER_FLAGS).over(defaults)


class KaldiOnlineLayout(Layout):
    """What Kaldi's prepare_online_decoding.sh writes. Its online.conf names the other files."""

    is_deployed = True

    def __init__(self, root: Path) -> None:
        super().__init__(root)
        self.feature_options_folder = root / "conf"
        self.decoder_options = root / "conf/online.conf"
        self.extractor = root / "ivector_extractor"
        self.graph = _graph_folder(root)

    def is_present(self) -> bool:
        has_the_rest = self.model.exists() and self.extractor.is_dir()
        return self.decoder_options.exists() or (has_the_rest and not self.cmvn_options.exists())

    def feature_files(self) -> FeatureFiles:
        flags = self.decoder_flags()
        name = flags.value("feature-type", str, "mfcc")
        if name not in FEATURE_TYPES:
            problem = f"{quoted(name)} features are not supported, only mfcc and fbank"
            raise InputError(problem, flags.place_of("feature-type"))
        has_pitch = flags.value("add-pitch", bool, False)
        pitch_options = self._file_of("online-pitch-config") if has_pitch else None
        return FeatureFiles(name, self._file_of(f"{name}-config"), has_pitch, pitch_options)

    def online_cmvn_files(self) -> OnlineCmvnFiles | None:
        options = self._file_of("cmvn-config")
        if not options:
            return None
        folders = self.root, self.feature_options_folder, self.extractor
        flags = self.decoder_flags()
        # The extractor's statistics have the same name, and stand in only if they are meant.
        is_extractors = self.extractor.name in flags.value("global-cmvn-stats", str, "")
        statistics = flags.file(
            "global-cmvn-stats", folders[::-1] if is_extractors else folders[:2]
        )
        return OnlineCmvnFiles(statistics or self.global_statistics, options)

    def decoder_flags(self) -> KaldiConf:
        return KaldiConf.read(self.decoder_options, ONLINE_FLAGS)

    def extractor_flags(self) -> KaldiConf:
        path = self._file_of("ivector-extraction-config")
        return KaldiConf.read(path, EXTRACTOR_FLAGS) if path else _NO_FLAGS

    def _file_of(self, name: str) -> Path | None:
        return self.decoder_flags().file(name, [self.feature_options_folder, self.root])


class RecipeTrainingLayout(Layout):
    """The `train` folder of a recipe, whose model and checkpoints use the recipe's graph."""

    def __init__(self, root: Path) -> None:
        super().__init__(root)
        self._absolute_root = _absolute(root)
        self.graph = self._absolute_root.with_name("graph") if self.is_present() else self.graph

    def is_present(self) -> bool:
        root = self._absolute_root
        is_in_recipe = root.name == "train" and (root.parent / ".stages").is_dir()
        return is_in_recipe and not (root / "graph").exists()


class KaldiExperimentLayout(Layout):
    """A flat directory whose graph has another folder than `graph`, such as `graph_tgsmall`."""

    def __init__(self, root: Path) -> None:
        super().__init__(root)
        self.graph = _graph_folder(root)

    def is_present(self) -> bool:
        return self.model.exists() and self.graph != Layout(self.root).graph


# The first that is present is used. Any other directory is flat.
LAYOUTS: list[type[Layout]] = [
    VoskLayout,
    KaldiOnlineLayout,
    RecipeTrainingLayout,
    FlatVoskLayout,
    KaldiExperimentLayout,
]


def layout_of_folder(folder: Path) -> Layout:
    """Return the layout of a model directory, or of the finished model in a work directory."""
    if not (holds_model(folder) or Layout(folder).untrained_transitions.exists()):
        folder = finished_model_folder(folder)
    candidates = (layout_class(folder) for layout_class in LAYOUTS)
    return next((layout for layout in candidates if layout.is_present()), Layout(folder))


def finished_model_folder(path: Path) -> Path:
    """Return the folder of a work directory's finished model, or `path` itself if it has none."""
    finished = path / _MODEL_OF_WORK
    return finished if holds_model(finished) else path


def holds_model(folder: Path) -> bool:
    """Whether a folder is a model directory, in any layout."""
    return any(layout_class(folder).is_present() for layout_class in [*LAYOUTS, Layout])


def layout_around(model: Path) -> Layout:
    """Return the layout of the directory that a model file or a checkpoint belongs to."""
    folder = _absolute(model.parent)
    beside = Layout(folder)
    has_side_files = any(map(Path.exists, (beside.cmvn_options, beside.tree, beside.tokens)))
    if folder.name == CHECKPOINTS_FOLDER and not has_side_files:
        folder = folder.parent
    for layout_class in LAYOUTS:
        for root in (folder, folder.parent):  # A layout may keep its model one folder down.
            layout = layout_class(root)
            if layout.model.parent == folder and layout.is_present():
                layout.must_be_whole = False
                return layout
    return Layout(folder)


def _with_pitch_beside(options: Path) -> FeatureFiles:
    pitch = pitch_file(options.parent)
    has_pitch = pitch.exists()
    return FeatureFiles(options.stem, options, has_pitch, pitch if has_pitch else None)


def _graph_folder(root: Path) -> Path:
    """Return `graph`, or failing that the one other place where a graph lies."""
    usual = Layout(root).graph
    if usual.exists():
        return usual
    others = [
        folder
        for folder in (root, *root.glob(f"{usual.name}*"))
        if any((folder / name).exists() for name in _GRAPH_FILES)
    ]
    return others[0] if len(others) == 1 else usual


def _absolute(folder: Path) -> Path:
    """Return a path whose parent and name are the folder's. `..` may come after a link."""
    return folder.resolve() if ".." in folder.parts else folder.absolute()
