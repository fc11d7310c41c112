"""`nnetbuild prepare`: a recipe and a network that suit a user's own corpus."""

import logging
from collections.abc import Iterable, Iterator, Sequence, Set
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path

import yaml

from nnetbuild.data.corpus import Corpus, Utterance, read_corpus
from nnetbuild.data.formats.selection import write_selection
from nnetbuild.data.held_out import held_out_ids
from nnetbuild.errors import InputError
from nnetbuild.io.atomic import write_lines
from nnetbuild.io.text import collecting_repeats
from nnetbuild.lm.arpa import SENTENCE_MARKS
from nnetbuild.lm.estimation import arpa_lines
from nnetbuild.prepare.problems import report_problems
from nnetbuild.prepare.sizing import recipe_sections, size_for, xconfig_lines
from nnetbuild.prepare.splitting import split_off_test
from nnetbuild.prepare.survey import survey_corpus
from nnetbuild.prepare.transcripts import ChangeList
from nnetbuild.prepare.vocabulary import Lexicon, Vocabulary
from nnetbuild.text.lexicon import write_lexicon
from nnetbuild.text.normalization import Normalizer, Words, has_marks
from nnetbuild.text.rules import TextRules
from nnetbuild.text.sentences import read_sentences
from nnetbuild.text.settings import TextSettings
from nnetbuild.text.tags import is_tag
from nnetbuild.train.settings import TrainSettings

log = logging.getLogger(__name__)

_LM_ORDER = 3
_HEADING = "# Written anew by 'nnetbuild prepare'. To change it, copy this folder, or use --set."


@dataclass(frozen=True, kw_only=True)
class PrepareJob:
    """What a user has. All but the training data can be made from that."""

    train: Path
    work: Path
    test: Path | None = None
    lexicon: Path | None = None
    lm: Path | None = None
    lm_text: Path | None = None  # More sentences for the language model that is estimated.
    text: TextSettings = field(default_factory=TextSettings)
    allow_pipes: bool = False

    def __post_init__(self) -> None:
        if self.lm and self.lm_text:
            raise InputError("--text is for estimating a language model, so leave out --lm")


@dataclass(frozen=True, kw_only=True)
class _Language:
    """A user's text as it is trained on and scored, and the pronunciations of its words."""

    train: Corpus
    test: Corpus
    sentences: list[Words]  # Of the language model's further text.
    lexicon: Lexicon
    rules: TextRules | None


def prepare(job: PrepareJob) -> None:
    """Check the corpora, and write recipe.yaml and the files that it names in WORK/prepared."""
    folder = job.work / "prepared"
    with collecting_repeats() as repeats:
        train = read_corpus(job.train, allow_pipes=job.allow_pipes)
        test = read_corpus(job.test, allow_pipes=job.allow_pipes) if job.test else None
    if test is None:
        train, test = split_off_test(train)
    language = _language_of(job, train, test, folder)
    training, testing = survey_corpus(language.train), survey_corpus(language.test)
    report_problems(training, testing, language.lexicon, repeats, folder / "problems.txt")

    data = {"train": _path_in_recipe(job.train), "test": _path_in_recipe(job.test or job.train)}
    if not job.test or language.train != train:
        data["train"] = _write_part(folder / "train", job.train, language.train)
    if not job.test:
        data["test"] = _write_part(folder / "test", job.train, test)
    data |= _write_language(job, language, folder)

    size = size_for(training.hours)
    write_lines(folder / "net.xconfig", xconfig_lines(size, reads_filters=not train.has_features))
    recipe = {"net": "net.xconfig", "data": data, **recipe_sections(training, size)}
    if lang := language.lexicon.lang_settings(_words_in(_transcripts(language.train))):
        recipe["lang"] = recipe.get("lang", {}) | lang
    recipe_file = folder / "recipe.yaml"
    write_lines(recipe_file, [_HEADING, yaml.safe_dump(recipe, sort_keys=False).rstrip()])
    log.info("%.1f minutes of usable speech; the recipe is %s", 60 * training.hours, recipe_file)


def _language_of(job: PrepareJob, train: Corpus, test: Corpus, folder: Path) -> _Language:
    """Normalize all the text, list the changes in `folder`, and pronounce the words."""
    normalizes = job.text.applies(by_default=True)
    vocabulary = Vocabulary.read(job.lexicon, job.lm, matches_case=normalizes)
    rules = vocabulary.text_rules(_words_in(_transcripts(train)), job.text.language)
    normalizer = Normalizer(rules, vocabulary.words) if normalizes else None
    changes = ChangeList()
    train = changes.in_corpus(train, normalizer)
    written = read_sentences(job.lm_text) if job.lm_text else []
    sentences = changes.in_text(written, normalizer, job.lm_text)
    lexicon = vocabulary.lexicon_for(_words_in(_transcripts(train)), _words_in(sentences))
    if normalizer:
        # The references are normalized as the finished model will do it, which has fewer words.
        left_out = vocabulary.words - lexicon.words
        rules = replace(rules, further_words=tuple(sorted(filter(has_marks, left_out))))
        normalizer = Normalizer(rules, {*lexicon.words, *rules.further_words})
    test = changes.in_corpus(test, normalizer)
    changes.write(folder / "changes.tsv", rules.language)
    return _Language(
        train=train,
        test=test,
        sentences=sentences,
        lexicon=lexicon,
        rules=rules if normalizes else None,
    )


def _write_part(folder: Path, source: Path, part: Corpus) -> str:
    """Write some of a corpus's utterances, and return the path by which the recipe finds them."""
    write_selection(folder, source, (item for item in part.utterances if item.words is not None))
    return folder.name


def _write_language(job: PrepareJob, language: _Language, folder: Path) -> dict[str, str]:
    """Write the lexicon, the language model and the text's rules, and return the recipe's keys."""
    lexicon = language.lexicon
    keys = {"lexicon": "lexicon.txt", "lm": _path_in_recipe(job.lm) if job.lm else "lm.arpa"}
    write_lexicon(folder / keys["lexicon"], lexicon.entries)
    write_lexicon(folder / "learned.txt", lexicon.made if job.lexicon else [])
    if not job.lm:
        sentences = chain(_lm_transcripts(language.train.utterances), language.sentences)
        lines = arpa_lines(_without_tags(sentences, lexicon.words), _LM_ORDER, lexicon.words)
        write_lines(folder / keys["lm"], lines)
    if language.rules:
        keys["text_rules"] = "rules.json"
        language.rules.write(folder / keys["text_rules"])
    return keys


def _lm_transcripts(utterances: Sequence[Utterance]) -> Iterator[Words]:
    """Yield the transcripts, less those that training will hold out.

    The error rate of those is for tuning, and would mean nothing if the model knew their text.
    """
    transcribed = [utterance for utterance in utterances if utterance.words is not None]
    held_out = held_out_ids(transcribed, TrainSettings().held_out_fraction)
    return (utterance.transcript for utterance in transcribed if utterance.id not in held_out)


def _without_tags(sentences: Iterable[Words], vocabulary: Set[str]) -> Iterator[Words]:
    """Yield the sentences without the tags that are no words of the lexicon, unless empty then."""
    for sentence in sentences:
        if words := tuple(word for word in sentence if word in vocabulary or not is_tag(word)):
            yield words


def _transcripts(corpus: Corpus) -> Iterator[Words]:
    return (utterance.words or () for utterance in corpus.utterances)


def _words_in(sentences: Iterable[Words]) -> set[str]:
    return set(chain.from_iterable(sentences)) - set(SENTENCE_MARKS)


def _path_in_recipe(path: Path) -> str:
    """Return a path as a recipe must spell it, where `$` starts a variable."""
    return str(path.absolute()).replace("$", "$$")
