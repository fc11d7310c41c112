"""The `prepare` command."""

from argparse import Namespace

from nnetbuild.cli.arguments import settings_from
from nnetbuild.prepare.custom_recipe import PrepareJob, prepare
from nnetbuild.text.settings import TextSettings


def run_prepare(arguments: Namespace) -> None:
    """Check a user's corpus, and write a recipe for it."""
    job = PrepareJob(
        train=arguments.train,
        work=arguments.dir,
        test=arguments.test,
        lexicon=arguments.lexicon,
        lm=arguments.lm,
        lm_text=arguments.text,
        text=settings_from(arguments, TextSettings),
        allow_pipes=arguments.allow_pipes,
    )
    prepare(job)
