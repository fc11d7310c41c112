"""The `prepare` command."""

from argparse import Namespace
from dataclasses import replace

from nnetbuild.cli.arguments import settings_from
from nnetbuild.prepare.custom_recipe import PrepareJob, prepare
from nnetbuild.prepare.long_recordings import plan_cutting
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
    if plan := plan_cutting(job, arguments.model):
        from nnetbuild.recipe.segmenting import cut_long_recordings  # It imports torch.

        job = replace(job, train=cut_long_recordings(plan))
    prepare(job)
