"""The arguments of `adapt`."""

from pathlib import Path

from nnetbuild.adapt.settings import FineTuningSettings, MixingSettings
from nnetbuild.cli.arguments import Parser
from nnetbuild.cli.commands.registry import DATA, command
from nnetbuild.search.settings import ScoreSettings
from nnetbuild.text.settings import TextSettings


@command("adapt", "adapting", "Adapt a finished model to your audio, text and words")
def _adapt(parser: Parser) -> None:
    parser.add_argument(
        "model",
        type=Path,
        metavar="MODEL_DIR",
        help="A work directory, a Vosk model or its zip, or a Kaldi chain or online directory",
    )
    parser.path("dir", "Where to write model/, which is of the same kind")
    parser.path("data", f"Audio and transcripts to fine-tune on. {DATA}", required=False)
    parser.path("text", "Sentences for the language model, one a line", required=False)
    parser.path(
        "lexicon",
        "New words, each with its phones or with words that sound like it",
        required=False,
    )
    parser.path("graph", "The graph directory, if the model has none", required=False)
    parser.channel()
    parser.runtime(seed=True)
    parser.settings("with --data", FineTuningSettings)
    parser.settings("scoring, with --data", ScoreSettings)
    parser.settings("with --text", MixingSettings)
    parser.settings("transcripts and text", TextSettings)
