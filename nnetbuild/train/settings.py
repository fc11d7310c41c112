"""Settings of training. Each is a key of a YAML file and a flag of `nnetbuild train`."""

from dataclasses import dataclass

from nnetbuild.config.limits import MAX_CONTEXT
from nnetbuild.errors import InputError
from nnetbuild.settings import changed_values, setting
from nnetbuild.train.dropout_schedule import parse_schedule
from nnetbuild.train.objectives.table import OBJECTIVES, settings_refused_by

CHAIN_SUBSAMPLING = 3
USUAL_RATE = 0.002
FINE_TUNING_RATE = 0.0001
_NEEDING_ALIGNMENTS = {"chunk_width", "left_tolerance", "right_tolerance"}


@dataclass(frozen=True, kw_only=True)
class TreeSettings:
    """How a context-dependent tree is built."""

    context: str | None = setting(
        None,
        "monophone, biphone (the phone before) or triphone. Default: biphone for the chain "
        "topology, else triphone",
        choices=("monophone", "biphone", "triphone"),
    )
    leaves: int = setting(
        0, "The most pdfs. Default: by the amount of speech", at_least=1, aliases=("num-leaves",)
    )
    min_frames: int = setting(50, "The fewest frames that a pdf may be split down to", at_least=1)
    max_utterances: int = setting(
        20_000, "Grow it from at most this many, from all over the corpus", at_least=1
    )
    topology: str | None = setting(
        None,
        "chain, or the same as the alignments'. Default: same, or chain in a recipe for LF-MMI",
        choices=("same", "chain"),
    )
    frame_subsampling_factor: int = setting(
        0, "For the chain topology. Default: 3", at_least=1, at_most=100
    )


@dataclass(frozen=True, kw_only=True)
class TrainSettings:
    """How a network is trained. `objectives.choice` fills in the defaults that vary."""

    objective: str | None = setting(
        None,
        "xent (cross-entropy), lfmmi or ctc. Default: a trained model's own, else xent",
        choices=OBJECTIVES.keys(),
    )
    epochs: int = setting(4, at_least=1, aliases=("num-epochs",))
    minibatch_size: int = setting(
        16, "Chunks or utterances in one worker's minibatch", at_least=1, at_most=100_000
    )
    accumulation: int = setting(
        1, "Minibatches that each worker adds up for one step", at_least=1, at_most=10_000
    )
    averaging_period: int = setting(
        0,
        "Let workers train apart, as in Kaldi, and average their models after this many steps. "
        "Default: they share every step",
        at_least=1,
    )
    chunk_width: int = setting(
        0,
        "Frames in a chunk, without context. Default: 32; for LF-MMI from alignments, at most 300",
        at_least=1,
        at_most=100_000,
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
    frame_subsampling_factor: int = setting(
        0,
        "Input frames for each output frame. Default: that of the model or the alignments, else "
        "3 for LF-MMI and 2 for CTC",
        at_least=1,
        at_most=100,
    )
    shortest_first: bool = setting(False, "Take the first epoch's utterances in order of length")
    frequency_warp: float = setting(0.0, "Move each chunk's filters by up to this many", at_least=0)
    colouring: float = setting(
        0.0,
        "Give each chunk's log filters a random gain and response, of about this deviation",
        at_least=0,
    )
    gain: float = setting(
        0.0, "Make each chunk's log filters louder or quieter by up to this many dB", at_least=0
    )
    lowest_snr: float | None = setting(
        None, "Add noise to each chunk's log filters, from this many dB below it to 40 more"
    )
    frequency_mask: int = setting(0, "Mask up to this many dimensions of each chunk", at_least=0)
    time_mask: int = setting(0, "Mask up to this many frames of each chunk", at_least=0)
    mask_count: int = setting(
        1, "Frequency masks in a chunk, and time masks in a second", at_least=1, at_most=100
    )
    learning_rate: float = setting(
        0.0,
        f"At the start, for a loss summed over frames. Default: {USUAL_RATE}, or "
        f"{FINE_TUNING_RATE} in fine-tuning",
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
    numerators: str | None = setting(
        None,
        "LF-MMI: from alignments or transcripts. Default: alignments, if there are any",
        choices=("alignments", "transcripts"),
    )
    left_tolerance: int = setting(
        5, "LF-MMI: frames by which a phone may be early", at_least=0, at_most=100_000
    )
    right_tolerance: int = setting(5, "LF-MMI: likewise, late", at_least=0, at_most=100_000)
    leaves: int = setting(
        0,
        "LF-MMI: the most pdfs, if a tree must be built. Default: by the amount of speech",
        at_least=1,
    )
    phone_lm_order: int = setting(
        4, "LF-MMI: of the denominator's phone LM", at_least=1, at_most=6, aliases=("ngram-order",)
    )
    phone_lm_states: int = setting(
        2000, "LF-MMI: its states beyond a trigram's", at_least=0, aliases=("num-extra-lm-states",)
    )
    leaky_hmm_coefficient: float = setting(
        0.1, "LF-MMI: the chance of a jump within the denominator", at_least=0, below=1
    )
    xent_regularize: float | None = setting(
        None, "LF-MMI: the weight of output-xent. Default: 0.1, if there is one", at_least=0
    )
    output_l2_regularize: float = setting(
        0.0,
        "LF-MMI: the weight of half the squared outputs",
        at_least=0,
        aliases=("l2-regularize",),
    )
    precision: str = setting(
        "float32",
        "Of the network's products. tf32 is for GPUs, and auto is bf16 on a processor that has "
        "it. Weights and natural gradient's estimates stay float32",
        choices=("float32", "tf32", "bf16", "auto"),
    )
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
        if self.mask_count > 1 and not (self.frequency_mask or self.time_mask):
            raise InputError("mask_count needs frequency_mask or time_mask")
        self._refuse_unused()

    def _refuse_unused(self) -> None:
        """Raise an InputError for a setting that is given and would have no effect."""
        given = changed_values(self).keys()
        if self.objective:
            for name in settings_refused_by(self.objective):
                if name in given:
                    raise InputError(f"{name} does not apply to objective={self.objective}")
        unused = given & _NEEDING_ALIGNMENTS
        if self.numerators == "transcripts" and unused:
            raise InputError(
                f"{min(unused)} needs numerators from alignments; transcripts are taken whole"
            )


@dataclass(frozen=True, kw_only=True)
class GmmSettings:
    """How the GMM is trained."""

    iterations: int = setting(20, "Rounds of alignment and re-estimation", at_least=1)
    leaves: int = setting(
        0, "Go on to triphones, with up to this many pdfs. Default: monophones", at_least=1
    )
    gaussians_per_pdf: int = setting(8, "The most that a pdf gets", at_least=1, at_most=1024)
    max_utterances: int = setting(2000, "Train on at most this many, held in memory", at_least=1)
    position_frames: int = setting(
        0,
        "With this many frames, a phone at one position in the word gets its own pdfs; 0: never",
        at_least=0,
    )
