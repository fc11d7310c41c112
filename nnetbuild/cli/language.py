"""The commands `lm`, `lang` and `graph`."""

from argparse import Namespace

from nnetbuild.cli.arguments import settings_from
from nnetbuild.errors import InputError
from nnetbuild.graph.lang import Lang
from nnetbuild.graph.lang_making import prepare_lang
from nnetbuild.graph.settings import GraphSettings, LangSettings
from nnetbuild.io.atomic import write_lines
from nnetbuild.lm.arpa import SENTENCE_MARKS
from nnetbuild.lm.estimation import arpa_lines
from nnetbuild.model_dir.directory import ModelDirectory
from nnetbuild.model_dir.model_text import normalizer_at
from nnetbuild.recognize.graph_making import make_graph
from nnetbuild.text.sentences import read_sentences
from nnetbuild.text.settings import TextSettings


def run_lm(arguments: Namespace) -> None:
    """Write an ARPA model of transcripts or plain sentences."""
    sentences = read_sentences(arguments.text, arguments.ids)
    if normalizer := normalizer_at(arguments.model, settings_from(arguments, TextSettings)):
        sentences = [list(words) for words in map(normalizer.spoken, sentences) if words]
    if not any(sentences):
        raise InputError("there are no words; expected a sentence on each line", arguments.text)
    unmarked = ([word for word in words if word not in SENTENCE_MARKS] for words in sentences)
    write_lines(arguments.out, arpa_lines(unmarked, arguments.order))


def run_lang(arguments: Namespace) -> None:
    """Write a lang directory."""
    settings = settings_from(arguments, LangSettings)
    prepare_lang(arguments.lexicon, arguments.lm, arguments.dir, settings)


def run_graph(arguments: Namespace) -> None:
    """Write a model's decoding graph."""
    settings = settings_from(arguments, GraphSettings)
    make_graph(Lang(arguments.lang), ModelDirectory.find(arguments.model), arguments.dir, settings)
