"""An alignment directory: a model directory that also holds the model's alignments."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from nnetbuild.arrays import Array
from nnetbuild.errors import InputError
from nnetbuild.io.atomic import write_bytes, write_lines
from nnetbuild.io.tables import write_archive
from nnetbuild.io.writer import Writer
from nnetbuild.model_dir.directory import ModelDirectory, copy_if_present


class AlignmentDirectory(ModelDirectory):
    """Kaldi splits the alignments among several archives. We read any number, and write one."""

    @property
    def first_archive(self) -> Path:
        """The archive that we write."""
        return self.root / "ali.1.gz"

    @property
    def _job_count_file(self) -> Path:
        return self.root / "num_jobs"

    def archives(self) -> list[Path]:
        """Return the archives of alignments that are here."""
        return sorted(self.root.glob("ali.*.gz"))

    def require_archives(self) -> list[Path]:
        """Return the archives of alignments, of which there must be at least one."""
        archives = self.archives()
        if not archives:
            raise InputError("there is no ali.*.gz here", self.root)
        return archives

    def model_files(self) -> list[Path]:
        """Return the files that are here beside the archives, and give them their meaning."""
        files = self.files
        possible = [files.model, self._job_count_file, files.subsampling, *_companions(self)]
        return [path for path in possible if path.is_file()]

    def check_writable(self, model: ModelDirectory) -> None:
        """Refuse to put this model's alignments over another model or beside other alignments."""
        holds_this_model = self.files.model.resolve() == model.model_file.resolve()
        marks_of_training = self.files.checkpoints, self.files.training_log, self.files.denominator
        holds_only_a_copy = self.first_archive.exists() and not any(
            map(Path.exists, marks_of_training)
        )
        if not (holds_this_model or holds_only_a_copy):
            self.refuse_to_replace()
        for archive in self.archives():
            if archive != self.first_archive:
                raise InputError("other alignments are here already; choose another --dir", archive)

    @contextmanager
    def writing_alignments(self) -> Iterator[Callable[[str, Array], None]]:
        """Yield a function that adds an utterance's transition-ids, (frames,), under its id."""
        with write_archive(self.first_archive, None, Writer.integers) as add:
            yield add
        write_lines(self._job_count_file, ["1"])

    def copy_aligning_model(self, model: ModelDirectory) -> None:
        """Copy in the model that made the alignments, with the files that go with it."""
        write_bytes(self.files.model, model.read_model_bytes())
        self.write_subsampling(model.read_subsampling())
        for source, target in zip(_companions(model), _companions(self), strict=True):
            copy_if_present(source, target)
        if model.files.is_deployed or model.files.online_cmvn.exists():
            self.write_cmvn(model.read_cmvn())


def _companions(model: ModelDirectory) -> list[Path]:
    files = model.files
    return [files.tree, files.phones, files.cmvn_options, files.cepstral_transform]
