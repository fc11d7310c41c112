"""FST algorithms. The only module that imports kaldifst.

kaldifst crashes on malformed input, so it gets only what `io.fst` has built or checked.
"""

import sys
import tempfile
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

from nnetbuild.errors import InputError, NnetbuildError
from nnetbuild.io.fst import Fst, read_fst
from nnetbuild.io.reads import forget_read


@cache
def _library() -> Any:
    """Load kaldifst on first use, so that a program which only recognises can use Vosk too.

    Each holds a copy of OpenFst, and together they hang or abort the process.
    """
    if "vosk" in sys.modules:
        raise NnetbuildError("graphs cannot be built in a process that has imported vosk")
    import kaldifst

    return kaldifst


class Transducer:
    """An FST in OpenFst's own form, on which its algorithms can work.

    To spare a copy of a large graph, some methods change it in place, and return it for chaining.
    """

    def __init__(self, native: Any) -> None:
        self._native = native

    @classmethod
    def of(cls, fst: Fst) -> "Transducer":
        """Convert from arrays. It goes through a file, which is much faster than arc by arc."""
        with tempfile.NamedTemporaryFile() as file:
            file.write(fst.to_bytes())
            file.flush()
            return cls(_library().StdVectorFst.read(file.name))

    @classmethod
    def linear(cls, labels: list[int]) -> "Transducer":
        """Return the acceptor of this one sequence of labels."""
        return cls(_library().make_linear_acceptor(labels))

    @property
    def is_empty(self) -> bool:
        """Whether it has no states, as a composition has that accepts nothing."""
        return not self._native.num_states

    def sorted_by_output(self) -> "Transducer":
        """Sort the arcs in place by output, as the left side of a composition needs."""
        _library().arcsort(self._native, "olabel")
        return self

    def compose(self, right: "Transducer") -> "Transducer":
        """Return the composition. This side must be sorted by output; `right` is sorted here."""
        _library().arcsort(right._native, "ilabel")
        return Transducer(_library().compose(self._native, right._native))

    def with_grammar(self, grammar: "Transducer") -> "Transducer":
        """Return LG, the optimized composition of this lexicon with a grammar."""
        composed = self.sorted_by_output().compose(grammar)
        if composed.is_empty:
            raise InputError("the lexicon can say no sentence of the grammar")
        return composed.optimized()

    def in_context(
        self, width: int, centre: int, disambiguation: Sequence[int] = ()
    ) -> tuple["Transducer", list[tuple[int, ...]]]:
        """Return the graph with windows of phones as its inputs, and the window of each label.

        That of a disambiguation symbol is one number, at most zero. Epsilon's is empty.
        """
        native, windows = _library().compose_context(disambiguation, width, centre, self._native)
        return Transducer(native), list(map(tuple, windows))

    def without_epsilons(self) -> "Transducer":
        """Remove in place the arcs that have epsilon on both sides."""
        _library().rmepsilon(self._native)
        return self

    def optimized(self) -> "Transducer":
        """Determinize in the log semiring, remove input epsilons and minimize, all in place."""
        try:
            _library().determinize_star(self._native, use_log=True)
        except RuntimeError:
            raise InputError("the lexicon and grammar cannot be determinized") from None
        _library().minimize_encoded(self._native)
        return self

    def arrays(self) -> Fst:
        """Convert to arrays."""
        with tempfile.NamedTemporaryFile() as file:
            if not self._native.write(file.name):
                raise OSError(f"cannot write the temporary file {file.name}")
            fst = read_fst(Path(file.name))
            forget_read(Path(file.name))
            return fst
