"""What the trainer needs of an objective."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import ClassVar, NamedTuple, Self

from torch import Tensor

from nnetbuild.arrays import Array
from nnetbuild.data.batches import Batch
from nnetbuild.data.corpus import Utterance
from nnetbuild.errors import InputError
from nnetbuild.hmm.transitions import TransitionModel
from nnetbuild.model_dir.directory import ModelDirectory
from nnetbuild.nnet.components.softmax import LogSoftmaxComponent
from nnetbuild.nnet.graph.nodes import ComponentNode, Node, OutputNode
from nnetbuild.nnet.network import Network
from nnetbuild.train.alignments import Alignments
from nnetbuild.train.objectives.sources import Material, Sources, TrainedModel
from nnetbuild.train.settings import TrainSettings


class Loss(NamedTuple):
    """The score of one minibatch."""

    total: Tensor  # To be minimized, with its regularizers.
    objective: Tensor  # A log probability, summed over the frames.
    frames: int  # The output frames that were scored.


class Quality(NamedTuple):
    """The score of a network on whole utterances."""

    objective: float  # For each output frame.
    accuracy: float | None = None
    mean_posteriors: Array | None = None  # (pdfs,)

    def figures(self) -> dict[str, float]:
        """Return the numbers that the training log records, by name."""
        accuracy = {} if self.accuracy is None else {"accuracy": self.accuracy}
        return {"objective": self.objective, **accuracy}

    def __str__(self) -> str:
        accuracy = "" if self.accuracy is None else f", accuracy {self.accuracy:.1%}"
        return f"held-out objective {self.objective:.3f}{accuracy}"


class Evaluated(NamedTuple):
    """The network's output for one whole utterance, as decoding would see it."""

    output: Tensor  # (output frames, pdfs)
    labels: Array  # (output frames,), or empty if there are no alignments.
    target: Array


class Objective(ABC):
    """What a network is trained for.

    It is made before the network, since it says how many outputs that needs, and it must pickle.
    The methods are called in the order in which they stand here.
    """

    normalized: ClassVar[bool] = True  # Whether the network must end in a log-softmax.
    is_sequential: ClassVar[bool] = True  # Whether it scores sequences, and not single frames.
    continues_any_model: ClassVar[bool] = False  # Even one that another objective trained.

    transitions: TransitionModel
    subsampling: int  # Input frames for each output frame.
    origin: str  # Where its pdfs come from, as a clause for messages.
    alignments: Alignments | None = None

    # Choosing and making it.

    @classmethod
    def recognises(cls, model: TrainedModel) -> bool:
        """Return whether a model was trained for this objective, which is then its default."""
        return False

    @classmethod
    def check_sources(cls, name: str, settings: TrainSettings, sources: Sources) -> None:
        """Refuse sources that are missing or of no use. `name` is the objective's in the table."""
        if sources.lang:
            raise InputError(f"--lang applies to LF-MMI only, and the objective is {name}")

    @classmethod
    def with_defaults(cls, settings: TrainSettings, sources: Sources) -> TrainSettings:
        """Return the settings with this objective's defaults for those that are unset."""
        return settings

    @classmethod
    @abstractmethod
    def make(cls, settings: TrainSettings, sources: Sources, material: Material) -> Self:
        """Return the objective for a corpus. Only the leader calls this, and sends it on."""

    # Before the first step.

    def prepare(self, network: Network) -> tuple[str, ...]:
        """Check the network, give it what decoding needs, and return the outputs to train."""
        self.check_output(network, network.graph.main_output, self.normalized)
        network.transitions = self.transitions
        network.priors = self.priors(None)
        return (network.graph.main_output,)

    def check_output(self, network: Network, name: str, normalized: bool) -> None:
        """Refuse an output of the wrong size or kind. A normalized one reads a log-softmax."""
        output = network.graph.nodes[name]
        dim = network.graph.dims[name]
        if dim != self.transitions.num_pdfs:
            raise InputError(
                f"the {name} has dimension {dim}, but {self.origin}; "
                "write $num_targets in the config",
                output.place,
            )
        is_linear = isinstance(output, OutputNode) and output.objective == "linear"
        if not is_linear or (normalized and not _reads_log_softmax(network, output)):
            reads = " that reads a LogSoftmaxComponent" if normalized else ""
            raise InputError(f"training needs an {name} with objective=linear{reads}", output.place)

    @abstractmethod
    def target(self, utterance: Utterance, frames: int) -> Array:
        """Return the integers that `loss` needs for an utterance of so many input frames.

        An InputError without a place leaves the utterance out.
        """

    def unknown_words(self, utterance: Utterance) -> list[str]:
        """Return the words that `target` replaces by the lexicon's word for unknown words."""
        return []

    @abstractmethod
    def save(self, directory: ModelDirectory) -> None:
        """Write what decoding and fine-tuning look for beside the model."""

    # In training.

    @abstractmethod
    def loss(self, outputs: Sequence[Tensor], batch: Batch) -> Loss:
        """Score the outputs that `prepare` named, each of shape (frames, chunks, pdfs)."""

    @abstractmethod
    def evaluate(self, utterances: Iterable[Evaluated]) -> Quality:
        """Score the outputs for whole utterances, without regularizers."""

    def priors(self, quality: Quality | None) -> Array | None:
        """Return what decoding divides the posteriors by, (pdfs,), if it is to divide them."""
        return None


def _reads_log_softmax(network: Network, output: Node) -> bool:
    sources = [network.graph.nodes[term.node] for term in output.input.terms()]
    if len(sources) != 1 or not isinstance(sources[0], ComponentNode):
        return False
    return isinstance(network.components[sources[0].component], LogSoftmaxComponent)
