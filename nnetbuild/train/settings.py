"""Settings of training. Each is a key of a YAML file and a flag of `nnetbuild train`."""

from dataclasses import dataclass

from nnetbuild.config.limits import MAX_CONTEXT
from nnetbuild.errors import InputError
from nnetbuild.settings import setting
from nnetbuild.train.dropout_schedule import parse_schedule


@dataclass(frozen=True, kw_only=True)
class TrainSettings:
    epochs: int = setting(4, at_least=1, aliases=("num-epochs",))
    minibatch_size: int = setting(16, "Chunks in a minibatch", at_least=1, at_most=100_000)
    chunk_width: int = setting(
        32, "Frames in a chunk, without context", at_least=1, at_most=100_000
    )
    chunk_left_context: int = setting(
        0,
        "Further frames before each chunk, for a recurrence to start on",
        at_least=0,
        at_most=MAX_CONTEXT,
    )
    chunk_right_context: int = setting(
        0, "Likewise after it, for a backward recurrence", at_least=0, at_most=MAX_CONTEXT
    )
    label_stride: int = setting(
        1, "Train on every nth frame of a chunk, from a random first one", at_least=1
    )
    frequency_mask: int = setting(0, "Zero up to this many dimensions of each chunk", at_least=0)
    time_mask: int = setting(0, "Zero up to this many frames of each chunk", at_least=0)
    learning_rate: float = setting(
        0.002,
        "At the start, for a loss summed over frames",
        above=0,
        aliases=("initial-effective-lrate", "lr"),
    )
    final_learning_rate: float | None = setting(
        None,
        "Reached by exponential decay. Default: a tenth of the first",
        above=0,
        aliases=("final-effective-lrate",),
    )
    warmup_steps: int = setting(0, "Steps over which the rate rises from zero", at_least=0)
    momentum: float = setting(0.0, at_least=0, below=1)
    max_param_change: float = setting(2.0, "Largest norm of one update; 0 for no limit", at_least=0)
    component_max_change: bool = setting(True, "Apply each component's max-change")
    natural_gradient: bool = setting(True, "Use natural gradient in the components that have it")
    l2_regularize_factor: float = setting(1.0, "Multiplies each l2-regularize", at_least=0)
    dropout_schedule: str = setting("", "Proportions over time, such as 0,0@0.20,0.5@0.50,0")
    freeze: tuple[str, ...] = setting((), "Components to leave as they are; * matches any text")
    replace_output: bool = setting(False, "Give a trained model a new output layer, for a new tree")
    norm_means: bool | None = setting(None, "Subtract each speaker's mean. Default: true")
    norm_vars: bool | None = setting(None, "Divide by each speaker's deviation. Default: false")
    held_out_fraction: float = setting(
        0.05,
        "Of the utterances, up to 300; whole speakers if there are enough",
        at_least=0,
        below=1,
    )
    average_fraction: float = setting(
        0.2, "Average the models of this last part of the steps", at_least=0, at_most=1
    )
    checkpoint_steps: int = setting(
        1000, "Steps between checkpoints; each epoch ends with one too", at_least=0
    )
    keep_checkpoints: int = setting(5, "Keep this many of the latest, and the best", at_least=1)
    log_steps: int = setting(50, "Steps between lines of log.jsonl", at_least=1)

    def __post_init__(self) -> None:
        parse_schedule(self.dropout_schedule)
        if self.norm_vars and self.norm_means is False:
            raise InputError("norm_vars=true needs norm_means=true")
        if self.chunk_width % self.label_stride:
            raise InputError(
                f"label_stride={self.label_stride} must divide chunk_width={self.chunk_width}"
            )
