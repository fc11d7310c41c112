"""Real look-ahead graphs, made by Kaldi's programs in the steps of its mkgraph_lookahead.sh."""

import functools
import shutil
import tempfile
from pathlib import Path

import pytest

from nnetbuild.graph.grammar import arpa_to_fst
from nnetbuild.io.fst import write_fst
from nnetbuild.io.text import read_symbols
from tests.support.commands import run_ok

# Published models have the first. Kaldi's script makes the third from a G.fst.
GRAMMAR_FORMS = ("ngram", "ngram without symbols", "const", "vector")


def make_lookahead_graph(kaldi, lang, tree, model, graph, form="ngram"):
    """Write HCLr.fst, Gr.fst, disambig_tid.int and phones/word_boundary.int in `graph`.

    `kaldi` is the fixture. With the form "ngram" the words are Gr.fst's symbols, and with any
    other they are in words.txt. The self-loop scale is that of a chain model.
    """
    (graph / "phones").mkdir(parents=True, exist_ok=True)
    shutil.copyfile(lang / "phones/word_boundary.int", graph / "phones/word_boundary.int")
    with tempfile.TemporaryDirectory() as folder:
        work = Path(folder)
        make_hcl(kaldi, lang, tree, model, graph.absolute(), work)
        _make_grammar(kaldi, lang, graph.absolute(), work, form)
    return graph


def _pipe(kaldi, work, *steps):
    """Run programs in `work`, each on the output of the one before."""
    # OpenFst loads the code for an FST type from a folder beside Kaldi's libraries.
    extensions = 'export LD_LIBRARY_PATH="$(dirname "$(command -v fstconvert)")/../lib/fst"'
    kaldi("bash", "-o", "pipefail", "-c", f"{extensions}; {' | '.join(steps)}", cwd=work)


def make_hcl(kaldi, lang, tree, model, graph, work):
    """Write HCLr.fst and disambig_tid.int in `graph`, and the relabelling `pairs` in `work`."""
    facts = dict(line.split() for line in kaldi("tree-info", tree).splitlines())
    width, centre = facts["context-width"], facts["central-position"]
    window = f"--context-size={width} --central-position={centre}"
    symbols = graph / "disambig_tid.int"
    _pipe(
        kaldi,
        work,
        f"fstdeterminizestar '{lang}/L_disambig.fst'",
        "fstarcsort --sort_type=ilabel",
        f"fstcomposecontext {window} '--read-disambig-syms={lang}/phones/disambig.int' windows",
        "fstarcsort --sort_type=ilabel > CL.fst",
    )
    _pipe(
        kaldi,
        work,
        f"make-h-transducer '--disambig-syms-out={symbols}' windows '{tree}' '{model}'",
        "fstarcsort --sort_type=olabel",
        "fstcompose - CL.fst",
        "fstdeterminizestar > HCL.fst",
    )
    _pipe(
        kaldi,
        work,
        "cat HCL.fst",
        f"add-self-loops '--disambig-syms={symbols}' --self-loop-scale=1 --reorder=true '{model}'",
        "fstarcsort --sort_type=olabel",
        f"fstconvert --fst_type=olabel_lookahead --save_relabel_opairs=pairs - '{graph}/HCLr.fst'",
    )


def _make_grammar(kaldi, lang, graph, work, form):
    sort = "fstarcsort --sort_type=ilabel"
    convert = f"fstconvert --fst_type={form.split()[0]} - '{graph}/Gr.fst'"
    if not form.startswith("ngram"):
        _pipe(kaldi, work, f"fstrelabel --relabel_ipairs=pairs '{lang}/G.fst'", sort, convert)
        shutil.copyfile(lang / "words.txt", graph / "words.txt")
        return

    # As OpenGrm makes it: an acceptor that backs off by epsilons, with HCLr's numbers for words.
    new_ids = dict(line.split() for line in (work / "pairs").read_text().splitlines())
    rows = (line.split() for line in (lang / "words.txt").read_text("utf-8").splitlines())
    names = {new_ids.get(number, number): word for word, number in rows}  # <s> and </s> collide.
    table = "".join(f"{word} {number}\n" for number, word in names.items())
    (work / "words.txt").write_text(table, "utf-8")
    steps = [
        f"fstproject --project_type=output '{lang}/G.fst'",
        "fstrelabel --relabel_ipairs=pairs --relabel_opairs=pairs",
        sort,
    ]
    if form == "ngram":
        steps.append("fstsymbols --isymbols=words.txt --osymbols=words.txt")
    else:
        shutil.copyfile(work / "words.txt", graph / "words.txt")
    _pipe(kaldi, work, *steps, convert)


def compose_with_openfst(kaldi, graph, work):
    """Return the path of the whole of what Vosk composes on demand."""
    _pipe(
        kaldi,
        work,
        f"fstcompose --connect=false '{graph}/HCLr.fst' '{graph}/Gr.fst'",
        f"fstrmsymbols '{graph}/disambig_tid.int' > HCLG.fst",
    )
    return work / "HCLG.fst"


@pytest.fixture(scope="session")
def lookahead_graphs(kaldi, an4, tmp_path_factory):
    """Gives AN4's graph with a trigram, in one of `GRAMMAR_FORMS`. Tests must not change it."""
    root = tmp_path_factory.mktemp("lookahead")
    lang = shutil.copytree(an4 / "lang", root / "lang", copy_function=shutil.copyfile)
    lang.chmod(0o755)
    run_ok("lm", an4 / "train/text", root / "lm.arpa", "--order=3")
    write_fst(lang / "G.fst", arpa_to_fst(root / "lm.arpa", read_symbols(lang / "words.txt")))

    @functools.cache
    def graph_of(form):
        chain = an4 / "chain"
        folder = root / form.replace(" ", "_")
        return make_lookahead_graph(kaldi, lang, chain / "tree", chain / "final.mdl", folder, form)

    return graph_of
