"""The `segment` command."""

from argparse import Namespace

from nnetbuild.cli.arguments import feature_options_of, settings_from
from nnetbuild.parallel.devices import choose_device, use_threads
from nnetbuild.parallel.team import Team
from nnetbuild.segment.job import SegmentJob, segment
from nnetbuild.segment.settings import SegmentSettings
from nnetbuild.text.settings import TextSettings


def run_segment(arguments: Namespace, team: Team) -> None:
    """Cut long recordings into utterances, by their transcripts."""
    use_threads(arguments.threads)
    job = SegmentJob(
        model=arguments.model,
        data=arguments.data,
        directory=arguments.dir,
        device=choose_device(arguments.device or "auto", team),
        lang=arguments.lang,
        lexicon=arguments.lexicon,
        features=feature_options_of(arguments),
        settings=settings_from(arguments, SegmentSettings),
        text=settings_from(arguments, TextSettings),
        allow_pipes=arguments.allow_pipes,
        channel=arguments.channel,
    )
    segment(job, team)
