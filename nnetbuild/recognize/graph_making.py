"""Making the decoding graph that suits a model directory."""

from pathlib import Path

from nnetbuild.errors import InputError, located
from nnetbuild.graph.characters import spelling_graph
from nnetbuild.graph.hclg import decoding_graph
from nnetbuild.graph.lang import Lang
from nnetbuild.graph.operations import Transducer
from nnetbuild.graph.settings import GraphSettings
from nnetbuild.io.fst import Fst
from nnetbuild.model_dir.directory import ModelDirectory
from nnetbuild.model_dir.graph import GraphDirectory
from nnetbuild.model_dir.graph_recovery import hmms_of


def make_graph(lang: Lang, model: ModelDirectory, directory: Path, settings: GraphSettings) -> None:
    """Write the graph from the model's outputs to the words of `lang`, in `directory`."""
    if directory.is_file():
        raise InputError("this is a file; give the directory to write the graph in", directory)
    transitions = model.read_transitions()
    grammar = lang.read_grammar()
    if not settings.keep_oov:
        grammar = _without_oov(grammar, lang)
    if model.is_ctc:
        if settings.self_loop_scale is not None:
            raise InputError("self_loop_scale does not apply to a CTC model", model.model_file)
        alphabet = model.read_alphabet()
        with located(lang.directory):
            graph = spelling_graph(alphabet, lang.words, Transducer.of(grammar))
    else:
        hmms = hmms_of(model, transitions)
        model.check_phones(transitions.topology, lang)
        graph = decoding_graph(lang, grammar, hmms, settings)
    GraphDirectory(directory).write(graph, lang, has_phones=not model.is_ctc)


def _without_oov(grammar: Fst, lang: Lang) -> Fst:
    """Return the grammar without the arcs that give the word for unknown words."""
    if not lang.oov:
        raise InputError("keep_oov does not apply: this was made without --oov", lang.directory)
    is_kept = grammar.arcs["output"] != lang.oov[0]
    sources, arcs = grammar.sources[is_kept], grammar.arcs[is_kept]
    return Fst.from_arrays(grammar.start, sources, arcs, grammar.final_costs)
