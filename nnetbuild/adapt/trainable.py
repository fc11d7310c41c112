"""Making a finished network safe to train on little data, whatever state it was left in."""

from typing import Any

from nnetbuild.nnet.components.affine import AffineComponent, NaturalGradientAffineComponent
from nnetbuild.nnet.components.batch_norm import BatchNormComponent
from nnetbuild.nnet.components.nonlinear import NonlinearOptions
from nnetbuild.nnet.components.updatable import LearningOptions, TrainedComponent
from nnetbuild.nnet.edit.draft import Draft, keep_acoustic_model
from nnetbuild.nnet.network import Network
from nnetbuild.optim.norms import joint_norm

_LARGEST_STEP = 0.02  # Of a component's norm.


def made_trainable(network: Network) -> Network:
    """Return a network that computes the same, with tensors of the same names.

    It takes over the components of the given one, and changes their options. So its tensors are
    to be copied back into the original, and it is never to be saved as the result.
    """
    draft = Draft(network)
    for name, component in draft.components.items():
        # Kaldi merges LDA into such a layer for inference. Its inputs are then far from white.
        if type(component) is AffineComponent:
            record = component.to_record()
            draft.components[name] = NaturalGradientAffineComponent.from_record(record)
    trainable = draft.build("the model")
    keep_acoustic_model(network, trainable, "the model")

    for part in trainable.modules():
        if isinstance(part, TrainedComponent):
            _limit_steps(part)
        elif isinstance(part, BatchNormComponent):
            part.options.test_mode = True
        options = getattr(part, "options", None)
        if isinstance(options, NonlinearOptions):
            options.self_repair_scale = 0
    return trainable


def _limit_steps(component: TrainedComponent[Any]) -> None:
    """Let only the gradient move a component, in steps that are small beside its weights.

    With batch norm held still, L2 or the orthonormal constraint would change what it computes.
    """
    options = component.options
    options.learning_rate = LearningOptions.learning_rate
    options.learning_rate_factor = 1.0
    options.l2_regularize = 0.0
    if component.orthonormal_constraint:
        options.orthonormal_constraint = 0.0
    norm = joint_norm([value.detach() for value in component.parameters()])
    limits = [options.max_change, _LARGEST_STEP * float(norm)]
    options.max_change = min(filter(None, limits), default=0.0)
