"""A model directory: a model, and the files that say what it takes and what it gives."""

import copy
import io
import logging
import os
import shutil
import unicodedata
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

import numpy as np

from nnetbuild.arrays import Array
from nnetbuild.errors import InputError, located
from nnetbuild.features.feature_types import FEATURE_TYPES
from nnetbuild.features.ivector.tables import Ivectors
from nnetbuild.features.options import CmvnOptions, FeatureOptions
from nnetbuild.features.pipeline import Normalization
from nnetbuild.features.pitch.options import PitchOptions
from nnetbuild.features.recorded import options_file, pitch_file, record_options
from nnetbuild.graph.characters import Alphabet
from nnetbuild.graph.denominator import Denominator
from nnetbuild.graph.lang import Lang, phones_differ
from nnetbuild.hmm.context import Hmms
from nnetbuild.hmm.gmm import Gmm
from nnetbuild.hmm.topology import Topology
from nnetbuild.hmm.transitions import TransitionModel
from nnetbuild.hmm.tree import Tree
from nnetbuild.io.atomic import atomic_write, write_lines
from nnetbuild.io.flags import format_flags, read_flags
from nnetbuild.io.fst import read_fst
from nnetbuild.io.guards import refuse_if_present
from nnetbuild.io.objects import reading_object, writing_object
from nnetbuild.io.reader import Reader
from nnetbuild.io.reads import is_present
from nnetbuild.io.safetensors import is_safetensors, read_tensor_bytes
from nnetbuild.io.streams import open_file
from nnetbuild.io.tables import read_entry
from nnetbuild.io.text import read_count, read_symbols, read_text
from nnetbuild.io.writer import Writer
from nnetbuild.model_dir.archives import is_zip, unpacked
from nnetbuild.model_dir.cmvn_files import read_normalization, write_normalization
from nnetbuild.model_dir.feature_files import read_feature_options, read_pitch_options
from nnetbuild.model_dir.layouts import Layout, layout_around, layout_of_folder
from nnetbuild.model_dir.online import OnlineOptions, online_options_of
from nnetbuild.search.settings import SearchSettings
from nnetbuild.text.rules import TextRules

log = logging.getLogger(__name__)

CHECKPOINT_MODEL = "model"
_MOST_SUBSAMPLING = 100


class ModelDirectory:
    """Finds, checks, reads and writes the files of a model directory, in any layout.

    `files` has their paths. `model_file` is the directory's final model, unless another model or
    a checkpoint was asked for. Loading a network from it is left to those who have torch.
    """

    def __init__(self, files: Layout, model_file: Path | None = None) -> None:
        self.files = files
        self.root = files.root
        self.model_file = model_file or files.model
        self._assumed_subsampling: int | None = None

    @classmethod
    def find(cls, path: Path) -> Self:
        """Open what a user names: a model file, a checkpoint, a directory or its zip."""
        if is_zip(path):
            path = unpacked(path)
        if os.path.isdir(path):
            return cls(layout_of_folder(path))
        return cls(layout_around(path), path)

    @classmethod
    def at(cls, root: Path) -> Self:
        """Open exactly this folder, in the layout that we write. It need not exist yet."""
        return cls(Layout(root))

    # The model.

    def read_transitions(self) -> TransitionModel:
        """Return the transition model at the head of the model, be that a GMM or a network."""
        with self._reading_model() as reader:
            return TransitionModel.read(reader)

    def read_gmm(self) -> Gmm | None:
        """Return the model's GMM, or None if it is a network."""
        with self._reading_model() as reader:
            TransitionModel.read(reader)
            return Gmm.read(reader) if reader.peek_token() == "<DIMENSION>" else None

    def read_model_bytes(self) -> bytes:
        """Return the model as one of Kaldi's files, even if it is a checkpoint."""
        if self._is_checkpoint():
            return read_tensor_bytes(self.model_file, CHECKPOINT_MODEL)
        with open_file(self.model_file) as file:
            return file.read()

    def _is_checkpoint(self) -> bool:
        if not os.path.isfile(self.model_file):  # Looking into a pipe would use up its head.
            return False
        with open_file(self.model_file) as file:
            return is_safetensors(file.read(16))

    @contextmanager
    def _reading_model(self) -> Iterator[Reader]:
        if self._is_checkpoint():
            reader = Reader(io.BytesIO(self.read_model_bytes()), str(self.model_file))
            reader.start_object()
            yield reader
        else:
            with reading_object(self.model_file) as reader:
                yield reader

    # What the model takes.

    @property
    def feature_options_file(self) -> Path | None:
        """The file that records the model's features, if it has one."""
        features = self.files.feature_files()
        if features and features.options and features.options.stem == features.type:
            return features.options
        return None

    def read_feature_options(self, dim: int) -> FeatureOptions:
        """Return the model's own options, or else those of dimension `dim` in a conf/ above it."""
        return read_feature_options(self.files, dim)

    def read_pitch_options(self) -> PitchOptions | None:
        """Return the options of the model's pitch features, if the directory says it has any."""
        features = self.files.feature_files()
        return read_pitch_options(features) if features and features.has_pitch else None

    def read_cmvn(self) -> Normalization:
        """Return how the model's features are normalized, with a warning if that is a guess."""
        files = self.files
        if not (files.is_deployed or files.cmvn_options.is_file() or files.online_cmvn.exists()):
            log.warning("%s has no cmvn_opts; each speaker's mean is subtracted", self.root)
        return read_normalization(files)

    def read_cepstral_transform(self, gmm: Gmm) -> Array:
        """Return the matrix, (cepstra, feature dim), that makes cepstra for a GMM with deltas."""
        if self.files.cepstral_transform.exists():
            return read_entry(self.files.cepstral_transform)
        return np.eye(gmm.dim // 3, dtype=np.float32)

    def check_extractor(self, ivectors: Ivectors) -> None:
        """Refuse another extractor's i-vectors, which have the right size and the wrong meaning."""
        if ivectors.folder:
            self.check_extractor_in(ivectors.folder)

    def check_extractor_in(self, folder: Path) -> None:
        """Refuse a folder of i-vectors, or of an extractor, whose id is not the model's."""
        known = self.files.extractor_id
        given = Layout(folder).extractor_id
        both_are_named = known.is_file() and given.is_file()
        if both_are_named and read_text(known).strip() != read_text(given).strip():
            raise InputError(f"the model knows another extractor's i-vectors ({known})", given)

    # What its outputs mean.

    @property
    def is_ctc(self) -> bool:
        """Whether the model's outputs are characters, and not the pdfs of phones."""
        return self.files.tokens.exists()

    def read_alphabet(self) -> Alphabet:
        """Return the characters of a CTC model."""
        return Alphabet.load(self.files.tokens)

    def read_subsampling(self) -> int:
        """Return the number of input frames for each output frame."""
        return self.recorded_subsampling() or 1

    def recorded_subsampling(self) -> int | None:
        """Return the frame subsampling factor, if the directory says it or one is assumed."""
        flags = self.files.decoder_flags()
        factor = flags.number("frame-subsampling-factor", 0, 1, _MOST_SUBSAMPLING)
        if self.files.subsampling.exists() and not (factor and flags.path):
            return read_count(self.files.subsampling)
        return factor or self._assumed_subsampling

    def with_subsampling(self, factor: int | None) -> Self:
        """Return the directory with a factor, unless that is None. It may not record another."""
        recorded = self.recorded_subsampling()
        if factor and recorded and factor != recorded:
            problem = f"the frame subsampling factor here is {recorded}, not {factor}"
            raise InputError(problem, self.root)
        directory = copy.copy(self)
        directory._assumed_subsampling = factor or recorded
        return directory

    def read_phone_names(self) -> dict[int, str]:
        """Return the phones' names by number, or nothing if they are not recorded."""
        return read_names(self.files.phones) if self.files.phones.exists() else {}

    def read_hmms(self, transitions: TransitionModel) -> Hmms:
        """Return the transition model with its tree. One without phonetic context needs none."""
        if self.files.tree.exists():
            hmms = Hmms(Tree.load(self.files.tree), transitions)
            needed = hmms.tree.transitions(transitions.topology).states
            if not set(needed) <= set(transitions.states):
                raise InputError("this is not the tree of the model beside it", self.files.tree)
            return hmms
        if not transitions.is_context_independent:
            raise InputError(
                "there is no 'tree' here, and the model's pdfs depend on phonetic context. Copy in "
                "the tree that it was trained with, from its training or alignment directory",
                self.root,
            )
        return Hmms(Tree.monophone(transitions), transitions)

    def check_phones(self, topology: Topology, lang: Lang) -> None:
        """Refuse a lang directory with other phones than the model, which has this topology."""
        if topology.phones != lang.topology.phones or phones_differ(
            self.files.phones, lang.phones_file
        ):
            raise InputError(
                f"the model's phones are not those of {lang.directory}; "
                "use the one that it was trained with, or give its phones.txt to "
                "'nnetbuild lang --phone-symbol-table'",
                self.model_file,
            )

    def read_denominator(self, num_pdfs: int) -> Denominator:
        """Return the denominator graph that the model was trained with."""
        graph = read_fst(self.files.denominator)
        with located(self.files.denominator):
            return Denominator(graph, num_pdfs)

    def read_online_options(self) -> OnlineOptions:
        """Return how a stream is recognised: as the directory's own decoder would do it."""
        return online_options_of(self.files)

    def read_text_rules(self) -> TextRules | None:
        """Return the steps that made the model's transcripts match its words, if it had any."""
        path = self.files.text_rules
        return TextRules.read(path) if is_present(path) else None

    def read_search_options(self) -> dict[str, Any]:
        """Return the fields of SearchSettings that the directory sets."""
        path = self.files.search_options
        flags = self.files.decoder_flags()
        flags.mention_unused()
        ours = read_flags(path, SearchSettings) if path.exists() else {}
        theirs = flags.fields_of(SearchSettings)
        theirs.pop("frame_subsampling_factor", None)  # `recorded_subsampling` settles that.
        return theirs | ours

    # Writing.

    def refuse_to_replace(self, *further_files: Path) -> None:
        """Raise an InputError if there is a model here already, or one of the further files."""
        names = [path.name for path in (self.files.model, *further_files)]
        refuse_if_present(self.root, names, "another model's directory")

    def write_feature_options(self, options: FeatureOptions) -> None:
        """Record which features the model takes."""
        record_options(options, self.files.feature_options_folder)

    def write_cmvn(self, options: Normalization) -> None:
        """Record how the model's features are normalized."""
        write_normalization(self.files, options)

    def write_subsampling(self, factor: int) -> None:
        """Record the number of input frames for each output frame. Only LF-MMI records a 1."""
        if factor > 1 or self.files.denominator.exists():
            write_lines(self.files.subsampling, [str(factor)])
        else:
            self.files.subsampling.unlink(missing_ok=True)

    def write_search_options(self, settings: SearchSettings) -> None:
        """Record the settings that the model is decoded with, unless a user gives others."""
        write_lines(self.files.search_options, format_flags(settings))

    def write_gmm(self, hmms: Hmms, gmm: Gmm, cepstral_transform: Array, lang: Lang) -> None:
        """Write a GMM with all that goes with it. It takes features less the speaker's mean."""
        with atomic_write(self.files.cepstral_transform) as file:
            Writer(file, binary=False).matrix(cepstral_transform)
        hmms.tree.save(self.files.tree)
        self.write_cmvn(CmvnOptions())
        copy_if_present(lang.phones_file, self.files.phones)
        with writing_object(self.files.model) as writer:
            hmms.transitions.write(writer)
            gmm.write(writer)

    def copy_feature_options(self, recorded: Path | None) -> None:
        """Take a copy of the file that records some features, if there is one."""
        if recorded:
            target = options_file(self.files.feature_options_folder, recorded.stem)
            copy_if_present(recorded, target)
            copy_if_present(pitch_file(recorded.parent), pitch_file(target.parent))

    def copy_extractor_id(self, ivectors: Ivectors) -> None:
        """Record which extractor made the i-vectors, if their directory says."""
        if ivectors.folder:
            copy_if_present(Layout(ivectors.folder).extractor_id, self.files.extractor_id)

    def copy_trained_model(self, trained: "ModelDirectory") -> None:
        """Copy in the files of another directory that decoding and fine-tuning need."""
        sources = [*trained.usual_files(), *trained.occasional_files()]
        targets = [*self.usual_files(), *self.occasional_files()]
        for source, target in zip(sources, targets, strict=True):
            copy_if_present(source, target)

    def usual_files(self) -> list[Path]:
        """Return the files of a trained model that count as a stage's inputs even when absent.

        The list is part of every work directory's stamps, so a new file is an occasional one.
        """
        files = self.files
        features = [options_file(files.feature_options_folder, name) for name in ("fbank", "mfcc")]
        return [files.model, files.tree, files.phones, files.cmvn_options, *features]

    def occasional_files(self) -> list[Path]:
        """Return the other files that a trained model may have."""
        files = self.files
        features = (options_file(files.feature_options_folder, name) for name in FEATURE_TYPES)
        further = [path for path in features if path not in self.usual_files()]
        further += [
            files.online_cmvn,
            files.global_statistics,
            pitch_file(files.feature_options_folder),
        ]
        return [files.subsampling, files.extractor_id, files.denominator, files.tokens, *further]


def model_file_in(path: Path) -> Path:
    """Return the model of a model directory or its zip. Any other path is returned as it is."""
    return ModelDirectory.find(path).model_file if os.path.isdir(path) or is_zip(path) else path


def read_names(symbol_table: Path) -> dict[int, str]:
    """Return the symbols of a table such as words.txt, by their numbers."""
    symbols = read_symbols(symbol_table).items()
    return {number: unicodedata.normalize("NFC", name) for name, number in symbols}


def copy_if_present(source: Path, target: Path) -> None:
    """Copy a file, if it exists. The copy appears whole or not at all."""
    if is_present(source):
        with open_file(source) as original, atomic_write(target) as duplicate:
            shutil.copyfileobj(original, duplicate)
