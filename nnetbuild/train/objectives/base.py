"""What the trainer needs of an objective."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from torch import Tensor

from nnetbuild.arrays import Array
from nnetbuild.data.batches import Batch
from nnetbuild.data.corpus import Utterance
from nnetbuild.errors import InputError
from nnetbuild.hmm.transitions import TransitionModel
from nnetbuild.model_dir.directory import ModelDirectory
from nnetbuild.nnet.components.softmax import LogSoftmaxComponent
from nnetbuild.nnet.graph.nodes import ComponentNode, OutputNode
from nnetbuild.nnet.network import Network
from nnetbuild.train.alignments import Alignments


class Loss(NamedTuple):
    total: Tensor  # To be minimized, with its regularizers.
    objective: Tensor  # A log probability, summed over the frames.
    frames: int


class Quality(NamedTuple):
    objective: float  # For each output frame.
    accuracy: float | None = None
    mean_posteriors: Array | None = None

    def figures(self) -> dict[str, float]:
        accuracy = {} if self.accuracy is None else {"accuracy": self.accuracy}
        return {"objective": self.objective, **accuracy}

    def __str__(self) -> str:
        accuracy = "" if self.accuracy is None else f", accuracy {self.accuracy:.1%}"
        return f"held-out objective {self.objective:.3f}{accuracy}"


class Evaluated(NamedTuple):
    """One whole utterance, as decoding would see it."""

    output: Tensor
    labels: Array
    target: Array


class Objective(ABC):
    """It is made before the network, since it says how many outputs that needs."""

    transitions: TransitionModel
    subsampling: int
    alignments: Alignments | None = None
    origin: str  # Where its pdfs come from, for messages.
    normalized = True  # Whether the network must end in a log-softmax.
    is_sequential = True  # Whether it scores sequences, rather than single frames.

    def prepare(self, network: Network) -> tuple[str, ...]:
        """Check the network, give it what decoding needs, and return the outputs to train."""
        self.check_output(network, network.graph.main_output, self.normalized)
        network.transitions, network.priors = self.transitions, self.priors(None)
        return (network.graph.main_output,)

    def check_output(self, network: Network, name: str, normalized: bool) -> None:
        graph, pdfs = network.graph, self.transitions.num_pdfs
        output = graph.nodes[name]
        if graph.dims[name] != pdfs:
            raise InputError(
                f"the {name} has dimension {graph.dims[name]}, but {self.origin}; "
                "write $num_targets in the config",
                output.place,
            )
        sources = [graph.nodes[term.node] for term in output.input.terms()]
        is_normalized = len(sources) == 1 and all(
            isinstance(node, ComponentNode)
            and isinstance(network.components[node.component], LogSoftmaxComponent)
            for node in sources
        )
        is_linear = isinstance(output, OutputNode) and output.objective == "linear"
        if not is_linear or (normalized and not is_normalized):
            reads = " that reads a LogSoftmaxComponent" if normalized else ""
            raise InputError(f"training needs an {name} with objective=linear{reads}", output.place)

    def priors(self, quality: Quality | None) -> Array | None:
        return None

    def unknown_words(self, utterance: Utterance) -> list[str]:
        """Those that `target` replaces by the lexicon's word for unknown words."""
        return []

    @abstractmethod
    def target(self, utterance: Utterance, frames: int) -> Array:
        """Integers for `loss`. An InputError without a place leaves the utterance out."""

    @abstractmethod
    def loss(self, outputs: Sequence[Tensor], batch: Batch) -> Loss:
        """The outputs are time-major."""

    @abstractmethod
    def evaluate(self, utterances: Iterable[Evaluated]) -> Quality: ...

    @abstractmethod
    def save(self, directory: ModelDirectory) -> None:
        """Write what decoding and fine-tuning look for beside the model."""
