"""Kaldi's `tree` file for a model without phonetic context."""

from pathlib import Path

from nnetbuild.hmm.transitions import TransitionModel
from nnetbuild.io.atomic import write_lines


def write_monophone_tree(path: Path, transitions: TransitionModel) -> None:
    """A table by phone (key 0) of tables by pdf class (key -1), in Kaldi's text form."""
    pdfs: dict[int, dict[int, int]] = {phone: {} for phone in transitions.topology.phones}
    for state in transitions.states:
        classes = transitions.topology[state.phone][state.hmm_state]
        pdfs[state.phone][classes.forward_class] = state.forward_pdf
        pdfs[state.phone][classes.self_loop_class] = state.self_loop_pdf

    def table(phone: int) -> str:
        if phone not in pdfs:
            return "NULL"
        leaves = " ".join(f"CE {pdf}" for _, pdf in sorted(pdfs[phone].items()))
        return f"TE -1 {len(pdfs[phone])} ( {leaves} )"

    tables = [table(phone) for phone in range(max(pdfs) + 1)]
    header = f"ContextDependency 1 0 ToPdf TE 0 {len(tables)} ("
    write_lines(path, [header, *tables, ") EndContextDependency "])
