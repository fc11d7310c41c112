"""The `score` command."""

import logging
from argparse import Namespace

from nnetbuild.cli.arguments import given
from nnetbuild.data.corpus import read_transcripts
from nnetbuild.errors import located, some_of
from nnetbuild.search.scoring import score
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
    with located(arguments.reference):
        print(score(references, hypotheses, settings))
