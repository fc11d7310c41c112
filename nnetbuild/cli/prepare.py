"""The `prepare` command."""

from argparse import Namespace

from nnetbuild.prepare.custom_recipe import prepare


def run_prepare(arguments: Namespace) -> None:
    """Check a user's corpus, and write a recipe for it."""
    prepare(
        arguments.train,
        arguments.test,
        arguments.lexicon,
        arguments.lm,
        arguments.dir,
        allow_pipes=arguments.allow_pipes,
    )
