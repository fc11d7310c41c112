"""The `score` command."""

import logging
from argparse import Namespace

from nnetbuild.cli.arguments import given
from nnetbuild.data.corpus import read_transcripts
from nnetbuild.errors import InputError, located, some_of
from nnetbuild.io.atomic import write_json
from nnetbuild.io.text import read_keyed
from nnetbuild.search.scoring import details, score
from nnetbuild.search.settings import ScoreSettings

log = logging.getLogger(__name__)


def run_score(arguments: Namespace) -> None:
    settings = ScoreSettings(**given(arguments, ScoreSettings))
    references, hypotheses = map(read_transcripts, (arguments.reference, arguments.hypotheses))
    for keys, fate in (
        (references.keys() - hypotheses.keys(), "no hypothesis, and count as deleted"),
        (hypotheses.keys() - references.keys(), "no reference, and are not scored"),
    ):
        if keys:
            log.warning("%d utterances have %s: %s", len(keys), fate, some_of(sorted(keys)))
    if arguments.utt2spk and not arguments.details:
        raise InputError("--utt2spk needs --details")
    with located(arguments.reference):
        result = score(references, hypotheses, settings)
    if arguments.details:
        speakers = {k: s for _, k, s in read_keyed(arguments.utt2spk)} if arguments.utt2spk else {}
        write_json(
            arguments.details,
            result.as_json() | details(references, hypotheses, speakers, settings),
        )
    print(result)
