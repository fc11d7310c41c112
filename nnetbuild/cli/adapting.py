"""The command `adapt`."""

from argparse import Namespace

from nnetbuild.adapt.job import AdaptJob, adapt
from nnetbuild.adapt.settings import FineTuningSettings, MixingSettings
from nnetbuild.cli.arguments import given, settings_from
from nnetbuild.errors import InputError
from nnetbuild.parallel.devices import choose_device, use_threads
from nnetbuild.search.settings import ScoreSettings
from nnetbuild.text.settings import TextSettings


def run_adapt(arguments: Namespace) -> None:
    """Adapt a model, and print its error rates before and after."""
    _check_options(arguments)
    use_threads(arguments.threads)
    job = AdaptJob(
        model=arguments.model,
        directory=arguments.dir,
        graph=arguments.graph,
        data=arguments.data,
        text=arguments.text,
        lexicon=arguments.lexicon,
        fine_tuning=settings_from(arguments, FineTuningSettings),
        mixing=settings_from(arguments, MixingSettings),
        spelling=settings_from(arguments, TextSettings),
        scoring=settings_from(arguments, ScoreSettings),
        device=choose_device(arguments.device or "auto"),
        seed=arguments.seed or 0,
        allow_pipes=arguments.allow_pipes,
        channel=arguments.channel,
    )
    print(*adapt(job).lines(), sep="\n")
    print(f"The model is {job.output}")


def _check_options(arguments: Namespace) -> None:
    if not (arguments.data or arguments.text or arguments.lexicon):
        raise InputError("give --data, --text or --lexicon to adapt with", "nnetbuild adapt")
    if arguments.channel is not None and not arguments.data:
        raise InputError("--channel needs --data", "nnetbuild adapt")
    needs = {
        FineTuningSettings: ["data"],
        ScoreSettings: ["data"],
        MixingSettings: ["text"],
        TextSettings: ["data", "text"],
    }
    for settings, inputs in needs.items():
        names = given(arguments, settings)
        if names and not any(getattr(arguments, name) for name in inputs):
            flag = min(names).replace("_", "-")
            raise InputError(f"--{flag} needs --{' or --'.join(inputs)}", "nnetbuild adapt")
