"""The `score` command."""

import logging
from argparse import Namespace
from collections.abc import Collection
from pathlib import Path

from nnetbuild.cli.arguments import given
from nnetbuild.data.corpus import read_transcripts
from nnetbuild.errors import InputError, located, some_of
from nnetbuild.io.atomic import write_json
from nnetbuild.io.text import read_keyed
from nnetbuild.search.scoring import details, score
from nnetbuild.search.settings import ScoreSettings

log = logging.getLogger(__name__)


def run_score(arguments: Namespace) -> None:
    """Print the word error rate of hypotheses, and write the details if they are asked for."""
    settings = ScoreSettings(**given(arguments, ScoreSettings))
    references = read_transcripts(arguments.reference)
    hypotheses = read_transcripts(arguments.hypotheses)
    _warn_of(references.keys() - hypotheses.keys(), "no hypothesis, and count as deleted")
    _warn_of(hypotheses.keys() - references.keys(), "no reference, and are not scored")
    if arguments.utt2spk and not arguments.details:
        raise InputError("--utt2spk needs --details")
    with located(arguments.reference):
        result = score(references, hypotheses, settings)
    if arguments.details:
        errors = details(references, hypotheses, _read_speakers(arguments.utt2spk), settings)
        write_json(arguments.details, result.as_json() | errors)
    print(result)


def _warn_of(keys: Collection[str], problem: str) -> None:
    if keys:
        log.warning("%d utterances have %s: %s", len(keys), problem, some_of(sorted(keys)))


def _read_speakers(utt2spk: Path | None) -> dict[str, str]:
    return {key: speaker for _, key, speaker in read_keyed(utt2spk)} if utt2spk else {}
