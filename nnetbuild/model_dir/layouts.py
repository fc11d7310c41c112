"""Where each file of a model directory lies. No other package names these files.

To add a layout, write a subclass of `Layout` that recognises its directories and sets the paths
that differ, and list it in `LAYOUTS`.
"""

import os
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
        return True


class RecipeTrainingLayout(Layout):
    """The `train` folder of a recipe, whose model and checkpoints use the recipe's graph."""

    def __init__(self, root: Path) -> None:
        super().__init__(root)
        self._absolute_root = Path(os.path.abspath(root))
        self.graph = self._absolute_root.with_name("graph") if self.is_present() else self.graph

    def is_present(self) -> bool:
        root = self._absolute_root
        is_in_recipe = root.name == "train" and (root.parent / ".stages").is_dir()
        return is_in_recipe and not (root / "graph").exists()


# The first that is present is used. Any other directory is flat.
LAYOUTS: list[type[Layout]] = [RecipeTrainingLayout]


def layout_of_folder(folder: Path) -> Layout:
    """Return the layout of a model directory, or of the finished model in a work directory."""
    finished = Layout(folder / _MODEL_OF_WORK)
    if finished.model.exists():
        folder = finished.root
    candidates = (layout_class(folder) for layout_class in LAYOUTS)
    return next((layout for layout in candidates if layout.is_present()), Layout(folder))


def layout_around(model: Path) -> Layout:
    """Return the layout of the directory that a model file or a checkpoint belongs to."""
    folder = Path(os.path.abspath(model)).parent
    if folder.name == CHECKPOINTS_FOLDER:
        folder = folder.parent
    for layout_class in LAYOUTS:
        for root in (folder, folder.parent):  # A layout may keep its model one folder down.
            layout = layout_class(root)
            if layout.model.parent == folder and layout.is_present():
                return layout
    return Layout(folder)
