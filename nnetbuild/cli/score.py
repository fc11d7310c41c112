"""The `score` command."""

import logging
from argparse import Namespace
from collections.abc import Collection

from nnetbuild.cli.arguments import given, settings_from
from nnetbuild.data.corpus import read_transcripts, read_utt2spk
from nnetbuild.errors import InputError, located, some_of
from nnetbuild.io.atomic import write_json
from nnetbuild.io.keys import respelled
from nnetbuild.model_dir.model_text import normalizer_at
from nnetbuild.search.scoring import details, score
from nnetbuild.search.settings import ScoreSettings
from nnetbuild.text.settings import TextSettings

log = logging.getLogger(__name__)


def run_score(arguments: Namespace) -> None:
    """Print the word error rate of hypotheses, and write the details if they are asked for."""
    settings = ScoreSettings(**given(arguments, ScoreSettings))
    references = read_transcripts(arguments.reference)
    hypotheses = respelled(read_transcripts(arguments.hypotheses), references)
    if normalizer := normalizer_at(arguments.model, settings_from(arguments, TextSettings)):
        references = {key: normalizer.spoken(words) for key, words in references.items()}
        hypotheses = {key: normalizer.spoken(words) for key, words in hypotheses.items()}
    _warn_of(references.keys() - hypotheses.keys(), "no hypothesis, and count as deleted")
    _warn_of(hypotheses.keys() - references.keys(), "no reference, and are not scored")
    if arguments.utt2spk and not arguments.details:
        raise InputError("--utt2spk needs --details")
    with located(arguments.reference):
        result = score(references, hypotheses, settings)
    if arguments.details:
        speakers = read_utt2spk(arguments.utt2spk) if arguments.utt2spk else {}
        errors = details(references, hypotheses, respelled(speakers, references), settings)
        write_json(arguments.details, result.as_json() | errors)
    print(result)


def _warn_of(keys: Collection[str], problem: str) -> None:
    if keys:
        log.warning("%d utterances have %s: %s", len(keys), problem, some_of(sorted(keys)))
