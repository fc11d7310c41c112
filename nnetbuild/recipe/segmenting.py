"""The stages that cut a corpus's long recordings, before there is a recipe to train on it."""

from dataclasses import replace
from functools import partial
from pathlib import Path

from nnetbuild.data.corpus import read_corpus
from nnetbuild.features.extraction import extract_features
from nnetbuild.features.options import FeatureOptions
from nnetbuild.graph.lang import Lang
from nnetbuild.graph.lang_making import prepare_lang
from nnetbuild.io.atomic import owned_directory
from nnetbuild.parallel.devices import choose_device
from nnetbuild.parallel.team import ALONE
from nnetbuild.recipe.runner import Runner, Stage
from nnetbuild.segment.job import SegmentJob, segment
from nnetbuild.segment.plan import CuttingPlan, FirstModel
from nnetbuild.settings import changed_values
from nnetbuild.text.settings import TextSettings
from nnetbuild.train.gmm import train_gmm
from nnetbuild.train.settings import GmmSettings


def cut_long_recordings(plan: CuttingPlan) -> Path:
    """Return a data directory of the short utterances, and of the pieces of the long ones."""
    work = plan.folder.absolute()
    job = SegmentJob(
        model=plan.model if isinstance(plan.model, Path) else work / "gmm2",
        data=plan.data,
        directory=work / "data",
        device=choose_device("auto", ALONE),
        text=plan.text,
        only=plan.long,
        allow_pipes=plan.allow_pipes,
    )
    stages = []
    if isinstance(plan.model, FirstModel):
        features = FeatureOptions(sample_frequency=plan.model.sample_rate)
        job = replace(job, lang=work / "lang", features=features)
        stages = _training_stages(plan.model, job, work)
    stages.append(_segment_stage(job))
    with owned_directory(work):
        Runner(stages, work, summary=work / "results.json").run(range(len(stages)))
    return job.directory


def _training_stages(first: FirstModel, job: SegmentJob, work: Path) -> list[Stage]:
    """Train a GMM on the short utterances, and another on those and what the first one finds."""
    lang = Stage(
        name="lang",
        output="lang",
        run=lambda: prepare_lang(first.lexicon, None, work / "lang", first.lang),
        settings=changed_values(first.lang),
        inputs=lambda: [first.lexicon],
    )
    first_cut = replace(
        job,
        model=work / "gmm1",
        data=first.normalized,
        directory=work / "first_cut",
        text=TextSettings(normalize=False),
    )
    return [
        lang,
        _gmm_stage(first.short, first_cut),
        _segment_stage(first_cut),
        _gmm_stage(first_cut.directory, job),
    ]


def _gmm_stage(data: Path, job: SegmentJob) -> Stage:
    """Return the stage that trains the model which `job` cuts with."""
    lang, options = job.lang, job.features
    assert lang
    assert options

    def run() -> None:
        corpus = read_corpus(data, allow_pipes=job.allow_pipes)
        extract_features(corpus, job.model / "features", options, ALONE)
        features = read_corpus(job.model / "features")
        train_gmm(features, Lang(lang), job.model, GmmSettings(), seed=0)

    name = job.model.name
    return Stage(
        name=name, output=name, run=run, settings=changed_values(options), inputs=lambda: [data]
    )


def _segment_stage(job: SegmentJob) -> Stage:
    return Stage(
        name=job.directory.name,
        output=job.directory.name,
        run=partial(segment, job, ALONE),
        settings=[job.model.absolute(), job.data.absolute(), changed_values(job.text)],
        inputs=list,  # The runner notes all that is read.
    )
