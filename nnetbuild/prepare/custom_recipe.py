"""`nnetbuild prepare`: a recipe and a network that suit a user's own corpus."""

import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from nnetbuild.data.held_out import held_out_ids
from nnetbuild.graph.grammar import arpa_words
from nnetbuild.io.atomic import write_lines
from nnetbuild.lm.estimation import arpa_lines
from nnetbuild.prepare.survey import Survey, report_problems, survey
from nnetbuild.text.lexicon import read_lexicon
from nnetbuild.train.settings import TrainSettings

log = logging.getLogger(__name__)

_LM_ORDER = 3
_SMALL_LEXICON = 5000  # All of its words can be recognised, even those that are never said.
_SPEEDS, _MOST_PERTURBED_HOURS = [0.9, 1.0, 1.1], 300
_FRAMES_IN_A_MINIBATCH = 4000
_FEWEST_STEPS_IN_AN_EPOCH = 100


class _Size(NamedTuple):
    hours: float  # Up to this much speech.
    dim: int
    bottleneck: int
    layers: int
    l2: float
    epochs: int
    phone_lm_order: int


_SIZES = (
    _Size(0.5, 192, 48, 4, 0.03, 10, 1),
    _Size(2, 256, 64, 5, 0.03, 6, 1),
    _Size(20, 512, 96, 9, 0.02, 6, 4),
    _Size(200, 1024, 128, 12, 0.01, 4, 4),
    _Size(float("inf"), 1536, 160, 15, 0.008, 4, 4),
)


def prepare(
    train: Path, test: Path, lexicon: Path, lm: Path | None, work: Path, *, allow_pipes: bool
) -> None:
    """Write recipe.yaml, net.xconfig, lexicon.txt and perhaps lm.arpa, in WORK/prepared."""
    folder, entries = work / "prepared", read_lexicon(lexicon)
    known = {entry.word for entry in entries}
    modelled = arpa_words(lm) if lm else known if len(known) <= _SMALL_LEXICON else set()
    training = survey(train, known, allow_pipes=allow_pipes)
    testing = survey(test, known, allow_pipes=allow_pipes)
    problems = [*training.mistakes, *testing.mistakes, *training.unusable, *testing.unusable]
    write_lines(folder / "problems.txt", dict.fromkeys(problems))
    report_problems(training, testing, known, folder / "problems.txt")

    # The rest of a large dictionary would only make the graphs slow to build.
    kept = modelled | {word for u in training.corpus.utterances for word in u.words or ()}
    write_lines(
        folder / "lexicon.txt",
        (f"{word} {share:g} {' '.join(phones)}" for word, phones, share in entries if word in kept),
    )
    if not lm:
        utterances = training.corpus.utterances
        trainable = [u for u in utterances if u.words is not None and known.issuperset(u.words)]
        # Their error rate is for tuning, and would mean nothing if the model knew their text.
        held_out = held_out_ids(trainable, TrainSettings().held_out_fraction)
        sentences = (u.words for u in utterances if u.words and u.id not in held_out)
        write_lines(folder / "lm.arpa", arpa_lines(sentences, _LM_ORDER, kept & known))
    size = next(size for size in _SIZES if training.hours <= size.hours)
    write_lines(folder / "net.xconfig", _network(size))
    data = {"train": _named(train), "test": _named(test), "lexicon": "lexicon.txt"}
    recipe = {
        "net": "net.xconfig",
        "data": data | {"lm": _named(lm) if lm else "lm.arpa"},
        **_settings(training, size),
    }
    heading = "# Written anew by 'nnetbuild prepare'. To change it, copy this folder, or use --set."
    write_lines(folder / "recipe.yaml", [heading, yaml.safe_dump(recipe, sort_keys=False).rstrip()])
    log.info(
        "%.1f minutes of usable speech; the recipe is %s",
        60 * training.hours,
        folder / "recipe.yaml",
    )


def _named(path: Path) -> str:
    return str(path.absolute()).replace("$", "$$")


def _settings(training: Survey, size: _Size) -> dict[str, Any]:
    has_audio, sections = not training.corpus.has_features, dict[str, Any]()
    copies = len(_SPEEDS) if has_audio and training.hours <= _MOST_PERTURBED_HOURS else 1
    if has_audio:
        # The band that nearly all the speech has: a tenth at 8 kHz makes it a telephone model.
        narrow = sum(s for rate, s in training.seconds_by_rate.items() if rate < 16000)
        rate, bins, margin = (8000, 30, 200) if narrow > 360 * training.hours else (16000, 40, 400)
        sections["features"] = {
            "sample_frequency": rate,
            "num_mel_bins": bins,
            "high_freq": -margin,
        }
    if copies > 1:
        sections["perturb"] = {"speeds": _SPEEDS}
    frames = 360_000 * training.hours
    chunk = min(frames / max(len(training.usable), 1), 300)
    in_minibatch = min(
        _FRAMES_IN_A_MINIBATCH * max(1, size.dim // 512),
        copies * frames / _FEWEST_STEPS_IN_AN_EPOCH,
    )
    sections["train"] = {
        "objective": "lfmmi",
        "phone_lm_order": size.phone_lm_order,
        "epochs": size.epochs * (1 if copies > 1 or size.hours > 200 else 2),
        "minibatch_size": max(4, round(in_minibatch / chunk)),
        "learning_rate": 0.003 if size.hours <= 2 else 0.001,
        **({"frequency_warp": 1.5, "frequency_mask": 5} if has_audio else {}),
    }
    return sections


def _network(size: _Size) -> Iterator[str]:
    dim, small, l2 = size.dim, 3 * size.bottleneck // 2, f"l2-regularize={size.l2}"
    yield "input name=input dim=$feat_dim"
    yield "batchnorm-component name=input-norm"
    yield f"relu-batchnorm-layer name=tdnn1 input=Append(-2,-1,0,1,2) dim={dim} {l2}"
    strides = [1, 1, 0] * (size.layers > 8) + [3] * size.layers
    for number, stride in enumerate(strides[: size.layers], 2):
        sizes = f"dim={dim} bottleneck-dim={size.bottleneck}"
        yield f"tdnnf-layer name=tdnnf{number} {sizes} time-stride={stride} {l2}"
    yield f"linear-component name=prefinal-l dim={small} orthonormal-constraint=-1 {l2}"
    for head, output in (
        ("chain", "output include-log-softmax=false"),
        ("xent", "output-xent learning-rate-factor=5"),
    ):
        sizes = f"small-dim={small} big-dim={dim}"
        yield f"prefinal-layer name=prefinal-{head} input=prefinal-l {sizes} {l2}"
        yield f"output-layer name={output} dim=$num_targets l2-regularize={size.l2 / 2}"
