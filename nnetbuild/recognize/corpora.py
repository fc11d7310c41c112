"""A corpus as a model needs it: with features and i-vectors, whether or not it came with any."""

from dataclasses import replace
from functools import partial

from nnetbuild.data.corpus import Corpus, read_corpus
from nnetbuild.features.extraction import extract_features
from nnetbuild.features.ivector.extraction import IvectorJob, extract_ivectors
from nnetbuild.features.ivector.options import IvectorTableOptions
from nnetbuild.features.ivector.tables import IvectorOptions, Ivectors
from nnetbuild.features.options import FeatureOptions
from nnetbuild.features.recorded import compare_options, frame_shift_seconds, recorded_options
from nnetbuild.model_dir.extractor import extractor_of
from nnetbuild.parallel.team import Team
from nnetbuild.piecework.kept import KeptWork, digest_of
from nnetbuild.recognize.acoustic_model import AcousticModel


def with_features(
    corpus: Corpus,
    model: AcousticModel,
    team: Team,
    kept: KeptWork,
    options: FeatureOptions | None = None,
) -> Corpus:
    """Return the corpus with features for the model, which last as long as the kept work.

    They are computed if the corpus has none, or if `options` take the place of the model's. They
    are stored first, because a speaker's mean needs all of that speaker's utterances.
    """
    if corpus.has_features and options is None:
        of_data, of_model = recorded_options(corpus.path), model.directory.feature_options_file
        if of_data and of_model:
            compare_options(of_data, of_model)
        return corpus
    options = options or model.directory.read_feature_options(model.input_dim)
    make = partial(extract_features, corpus, options=options, team=team)
    folder = kept.root / "features"
    kept.folder(folder, [options, digest_of(corpus.utterances)], None, make)
    extracted = read_corpus(folder)
    # Messages should point to the user's file, and not to the temporary one.
    utterances = tuple(
        replace(utterance, place=original.place)
        for utterance, original in zip(extracted.utterances, corpus.utterances, strict=True)
    )
    return replace(extracted, utterances=utterances)


def with_ivectors(
    corpus: Corpus, model: AcousticModel, team: Team, kept: KeptWork, given: IvectorOptions
) -> IvectorOptions:
    """Return where the i-vectors are: as given, or among the kept work, from the model's extractor.

    Those are stored first, because each rests on the speaker's earlier utterances, which may go
    to other workers. `model` reads them from there afterwards. The corpus must have features.
    """
    online = model.pipeline.extractor
    stored_extractor = extractor_of(model.directory) if online else None
    if not online or not stored_extractor:
        return given
    # Vosk starts each recording afresh.
    table = IvectorTableOptions(utts_per_spk_max=1 if model.directory.files.is_vosk else None)
    job = IvectorJob(online=online, extractor_id=stored_extractor.read_id(), table=table)
    make = partial(extract_ivectors, corpus, job=job, team=team)
    folder = kept.root / "ivectors"
    kept.folder(folder, [job.digest(), digest_of(corpus.utterances)], None, make)
    stored = IvectorOptions(online_ivector_dir=folder)
    model.use_table(Ivectors(stored))
    return stored


def output_frame_seconds(corpus: Corpus, model: AcousticModel) -> float:
    """Return the time from one of the model's output frames to the next, on this corpus."""
    recorded = recorded_options(corpus.path) or model.directory.feature_options_file
    return frame_shift_seconds(recorded) * model.subsampling
