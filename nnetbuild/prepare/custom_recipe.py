"""`nnetbuild prepare`: a recipe and a network that suit a user's own corpus."""

import logging
from collections.abc import Iterator, Sequence, Set
from pathlib import Path

import yaml

from nnetbuild.data.corpus import Utterance
from nnetbuild.data.held_out import held_out_ids
from nnetbuild.io.atomic import write_lines
from nnetbuild.lm.arpa import arpa_words
from nnetbuild.lm.estimation import arpa_lines
from nnetbuild.prepare.problems import report_problems
from nnetbuild.prepare.sizing import recipe_sections, size_for, xconfig_lines
from nnetbuild.prepare.survey import survey_corpus
from nnetbuild.text.lexicon import read_lexicon
from nnetbuild.train.settings import TrainSettings

log = logging.getLogger(__name__)

_LM_ORDER = 3
_SMALL_LEXICON = 5000  # All of its words can be recognised, even those that are never said.
_HEADING = "# Written anew by 'nnetbuild prepare'. To change it, copy this folder, or use --set."


def prepare(
    train: Path, test: Path, lexicon: Path, lm: Path | None, work: Path, *, allow_pipes: bool
) -> None:
    """Check the corpora, and write recipe.yaml and the files that it names in WORK/prepared.

    Without an `lm`, one is estimated from the training transcripts.
    """
    folder = work / "prepared"
    entries = read_lexicon(lexicon)
    known_words = {entry.word for entry in entries}
    wanted_words = _words_to_recognize(known_words, lm)
    training = survey_corpus(train, known_words, allow_pipes=allow_pipes)
    testing = survey_corpus(test, known_words, allow_pipes=allow_pipes)
    report_problems(training, testing, known_words, folder / "problems.txt")

    # The rest of a large dictionary would only make the graphs slow to build.
    utterances = training.corpus.utterances
    spoken_words = {word for utterance in utterances for word in utterance.words or ()}
    vocabulary = (wanted_words | spoken_words) & known_words
    lexicon_lines = (
        f"{word} {probability:g} {' '.join(phones)}"
        for word, phones, probability in entries
        if word in vocabulary
    )
    write_lines(folder / "lexicon.txt", lexicon_lines)
    if not lm:
        sentences = _lm_sentences(utterances, known_words)
        write_lines(folder / "lm.arpa", arpa_lines(sentences, _LM_ORDER, vocabulary))

    size = size_for(training.hours)
    write_lines(folder / "net.xconfig", xconfig_lines(size))
    data = {
        "train": _path_in_recipe(train),
        "test": _path_in_recipe(test),
        "lexicon": "lexicon.txt",
        "lm": _path_in_recipe(lm) if lm else "lm.arpa",
    }
    recipe = {"net": "net.xconfig", "data": data, **recipe_sections(training, size)}
    recipe_file = folder / "recipe.yaml"
    write_lines(recipe_file, [_HEADING, yaml.safe_dump(recipe, sort_keys=False).rstrip()])
    log.info("%.1f minutes of usable speech; the recipe is %s", 60 * training.hours, recipe_file)


def _words_to_recognize(known_words: set[str], lm: Path | None) -> set[str]:
    """Return the words that the graph should have even if no training utterance does."""
    if lm:
        return set(arpa_words(lm))
    return known_words if len(known_words) <= _SMALL_LEXICON else set()


def _lm_sentences(
    utterances: Sequence[Utterance], known_words: Set[str]
) -> Iterator[tuple[str, ...]]:
    """Yield the transcripts, less those that training will hold out.

    The error rate of those is for tuning, and would mean nothing if the model knew their text.
    """
    trainable = [
        utterance
        for utterance in utterances
        if utterance.words is not None and set(utterance.words) <= known_words
    ]
    held_out = held_out_ids(trainable, TrainSettings().held_out_fraction)
    for utterance in utterances:
        if utterance.words and utterance.id not in held_out:
            yield utterance.words


def _path_in_recipe(path: Path) -> str:
    """Return a path as a recipe must spell it, where `$` starts a variable."""
    return str(path.absolute()).replace("$", "$$")
