"""Where each file of a model directory lies. No other package names these files.

To add a layout, write a subclass of `Layout` that recognises its directories and sets the paths
that differ, and list it in `LAYOUTS`.
"""

from pathlib import Path

from nnetbuild.features.ivector.tables import EXTRACTOR_ID_FILE

CHECKPOINTS_FOLDER = "checkpoints"
_MODEL_OF_WORK = "model"


class Layout:
    """The flat layout: that of Kaldi's experiment directories, and of all that we write.

    A directory has only the files that its kind of model needs.
    """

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
        self.extractor = root / "ivector"  # A folder, as in Vosk's models.
        self.extractor_id = root / EXTRACTOR_ID_FILE
        self.cepstral_transform = root / "cepstra.mat"  # For a GMM.

        # What its outputs mean.
        self.subsampling = root / "frame_subsampling_factor"
        self.tree = root / "tree"
        self.phones = root / "phones.txt"
        self.tokens = root / "tokens.txt"  # For CTC, in place of the tree and the phones.

        # For decoding.
        self.graph = root / "graph"
        self.search_options = root / "decode.conf"

        # For LF-MMI.
        self.denominator = root / "den.fst"
        self.normalization = root / "normalization.fst"
        self.phone_lm = root / "phone_lm.fst"
        self.untrained_transitions = root / "0.trans_mdl"

    def is_present(self) -> bool:
        """Whether the directory at `root` has this layout."""
        return self.model.exists()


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


# The first that is present is used. Any other directory is flat.
LAYOUTS: list[type[Layout]] = [RecipeTrainingLayout]


def layout_of_folder(folder: Path) -> Layout:
    """Return the layout of a model directory, or of the finished model in a work directory."""
    flat = Layout(folder)
    if not (flat.model.exists() or flat.untrained_transitions.exists()):
        folder = finished_model_folder(folder)
    candidates = (layout_class(folder) for layout_class in LAYOUTS)
    return next((layout for layout in candidates if layout.is_present()), Layout(folder))


def finished_model_folder(path: Path) -> Path:
    """Return the folder of a work directory's finished model, or `path` itself if it has none."""
    finished = Layout(path / _MODEL_OF_WORK)
    return finished.root if finished.model.exists() else path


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
                return layout
    return Layout(folder)


def _absolute(folder: Path) -> Path:
    """Return a path whose parent and name are the folder's. `..` may come after a link."""
    return folder.resolve() if ".." in folder.parts else folder.absolute()
