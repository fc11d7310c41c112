"""What a model directory says about recognising a stream."""

from dataclasses import dataclass, field, replace

from nnetbuild.config.limits import MAX_CONTEXT
from nnetbuild.errors import located
from nnetbuild.model_dir.kaldi_conf import KaldiConf
from nnetbuild.model_dir.layouts import Layout
from nnetbuild.search.endpoints import EndpointRules, parse_phones

SILENCE_WEIGHT = 0.001  # Vosk's, and ours.
VOSK_FINAL_LM_SCALE = 0.9
_WEIGHTING = "ivector-silence-weighting."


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


def online_options_of(files: Layout) -> OnlineOptions:
    """Return the options that Vosk, or Kaldi's online decoder, has for a directory of its own."""
    usual = OnlineOptions()
    if not files.is_deployed:
        return usual
    flags = files.decoder_flags()
    options = OnlineOptions(
        endpoints=_endpoint_rules(flags),
        frames_per_chunk=flags.number("frames-per-chunk", usual.frames_per_chunk, 1, MAX_CONTEXT),
        extra_left_context_initial=flags.number("extra-left-context-initial", 0, 0, MAX_CONTEXT),
    )
    if files.is_vosk:
        weight = SILENCE_WEIGHT if options.endpoints.silence_phones else 1.0
        return replace(
            options, silence_weight=weight, final_lm_scale=VOSK_FINAL_LM_SCALE, minimum_risk=True
        )
    name = f"{_WEIGHTING}silence-phones"
    with located(flags.place_of(name)):
        phones = parse_phones(flags.value(name, str, ""), f"--{name}")
    return replace(
        options,
        weighted_phones=phones,
        silence_weight=flags.number(f"{_WEIGHTING}silence-weight", 1.0, 0, 1) if phones else 1.0,
        max_state_duration=flags.value(f"{_WEIGHTING}max-state-duration", float, -1),
    )


def _endpoint_rules(flags: KaldiConf) -> EndpointRules:
    rules = EndpointRules()
    for name, text in flags.texts().items():
        if name.startswith("endpoint."):
            with located(flags.place_of(name)):
                rules = rules.with_flags({f"--{name}": text})
    return rules
