"""FST algorithms. The only module that imports kaldifst.

kaldifst crashes on malformed input, so it gets only what `io.fst` has built or checked.
"""

import tempfile
from pathlib import Path

import kaldifst

from nnetbuild.errors import InputError
from nnetbuild.io.fst import Fst, read_fst


class Transducer:
    def __init__(self, native: kaldifst.StdVectorFst) -> None:
        self._native = native

    @classmethod
    def of(cls, fst: Fst) -> "Transducer":
        with tempfile.NamedTemporaryFile() as file:
            file.write(fst.to_bytes())
            file.flush()
            return cls(kaldifst.StdVectorFst.read(file.name))

    @classmethod
    def linear(cls, labels: list[int]) -> "Transducer":
        return cls(kaldifst.make_linear_acceptor(labels))

    @property
    def is_empty(self) -> bool:
        return not self._native.num_states

    def sorted_by_output(self) -> "Transducer":
        """The left side of a composition must be sorted so."""
        kaldifst.arcsort(self._native, "olabel")
        return self

    def compose(self, right: "Transducer") -> "Transducer":
        kaldifst.arcsort(right._native, "ilabel")
        return Transducer(kaldifst.compose(self._native, right._native))

    def optimized(self) -> "Transducer":
        """Determinized in the log semiring, without input epsilons, and minimized."""
        try:
            kaldifst.determinize_star(self._native, use_log=True)
        except RuntimeError:
            raise InputError("the lexicon and grammar cannot be determinized") from None
        kaldifst.minimize_encoded(self._native)
        return self

    def arrays(self) -> Fst:
        with tempfile.NamedTemporaryFile() as file:
            if not self._native.write(file.name):
                raise OSError(f"cannot write the temporary file {file.name}")
            return read_fst(Path(file.name))
