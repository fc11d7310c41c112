"""FST algorithms. The only module that imports kaldifst.

kaldifst crashes on malformed input, so it gets only what `io.fst` has built or checked.
"""

import tempfile
from collections.abc import Sequence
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

    def with_grammar(self, grammar: "Transducer") -> "Transducer":
        """A lexicon's LG."""
        words = self.sorted_by_output().compose(grammar)
        if words.is_empty:
            raise InputError("the lexicon can say no sentence of the grammar")
        return words.optimized()

    def in_context(
        self, width: int, centre: int, disambiguation: Sequence[int] = ()
    ) -> tuple["Transducer", list[tuple[int, ...]]]:
        """With windows of phones as its inputs, and the window that each label stands for.

        That of a disambiguation symbol is one number, at most zero. Epsilon's is empty.
        """
        native, windows = kaldifst.compose_context(disambiguation, width, centre, self._native)
        return Transducer(native), list(map(tuple, windows))

    def without_epsilons(self) -> "Transducer":
        kaldifst.rmepsilon(self._native)
        return self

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
