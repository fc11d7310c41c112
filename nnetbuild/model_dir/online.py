"""What a model directory says about recognising a stream."""

from dataclasses import dataclass, field

from nnetbuild.search.endpoints import EndpointRules

SILENCE_WEIGHT = 0.001  # Vosk's, and ours.


@dataclass(frozen=True, kw_only=True)
class OnlineOptions:
    """The options of Kaldi's online decoder, beside those of the search.

    The defaults are for a model of our own.
    """

    endpoints: EndpointRules = field(default_factory=EndpointRules)
    silence_weight: float = SILENCE_WEIGHT  # What silence counts for in an i-vector. 1 is in full.
    weighted_phones: tuple[int, ...] = ()  # Its silence. If empty, that of the endpoints.
    max_state_duration: float = (
        -1
    )  # If above 0, so many output frames in one state are silence too.
    frames_per_chunk: int = 24  # Input frames that share an i-vector.
    extra_left_context_initial: int = 0
    final_lm_scale: float = 1.0  # Of the graph's costs, when an utterance's words are chosen.
    minimum_risk: bool = False  # Choose the words with the fewest expected errors, as Vosk does.
