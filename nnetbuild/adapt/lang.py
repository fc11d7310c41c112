"""A lang directory to train with, from what a graph has given up of its lexicon."""

from collections.abc import Iterable
from pathlib import Path

from nnetbuild.graph.grammar import write_symbols
from nnetbuild.graph.lang import Lang
from nnetbuild.graph.lang_layout import LangLayout
from nnetbuild.graph.lexicon import lexicon_fst
from nnetbuild.io.atomic import write_lines
from nnetbuild.io.fst import write_fst
from nnetbuild.io.objects import writing_object
from nnetbuild.model_dir.graph_recovery import Recovered
from nnetbuild.text.lexicon import Pronunciation
from nnetbuild.text.tags import UNKNOWN_WORD, is_tag, meaning_of

_SILENCE_PROBABILITY = 0.5


def write_lang(directory: Path, words: Iterable[str], recovered: Recovered) -> Lang:
    """Write what numerators need for those of the words that can be pronounced.

    A model may not name its phones, so they go by their ids.
    """
    files = LangLayout(directory)
    pronunciations, silence = recovered.pronunciations, recovered.silence
    topology = recovered.hmms.transitions.topology
    unknown = [tag for tag in filter(is_tag, pronunciations) if meaning_of(tag) == UNKNOWN_WORD][:1]
    known = sorted(word for word in {*words, *unknown} if word in pronunciations)
    word_ids = {word: number for number, word in enumerate(known, 1)}
    entries = [
        Pronunciation(word, tuple(map(str, phones)))
        for word in known
        for phones in pronunciations[word]
    ]
    lexicon = lexicon_fst(
        entries,
        {str(phone): phone for phone in topology.phones},
        word_ids,
        silence_phone=str(silence),
        silence_probability=_SILENCE_PROBABILITY,
        passes_backoff=False,
    )
    write_fst(files.lexicon, lexicon)
    write_symbols(files.words, word_ids)
    rows = ([str(word_ids[entry.word])] * 2 + list(entry.phones) for entry in entries)
    write_lines(files.pronunciations, map(" ".join, rows))
    write_lines(files.oov_id, (str(word_ids[word]) for word in unknown))
    write_lines(files.optional_silence, [str(silence)])
    write_lines(files.disambiguation, [])
    with writing_object(files.topology) as writer:
        topology.write(writer)
    return Lang(directory)
