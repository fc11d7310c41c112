"""The objectives, by the name that a user gives.

Settings are checked against this table without torch, so it names classes and imports none.
"""

from typing import NamedTuple


class Listing(NamedTuple):
    """Where an objective's class is, and which settings it takes that others refuse."""

    class_path: str
    settings: tuple[str, ...] = ()
    takes_alignments: bool = True  # Whether a recipe makes them for it.


_LFMMI_SETTINGS = (
    "chunk_width",
    "shortest_first",
    "leaky_hmm_coefficient",
    "leaves",
    "left_tolerance",
    "numerators",
    "output_l2_regularize",
    "phone_lm_order",
    "phone_lm_states",
    "right_tolerance",
    "xent_regularize",
)

DEFAULT_OBJECTIVE = "xent"

# A trained model belongs to the last one here that recognises it.
OBJECTIVES = {
    "xent": Listing(
        "nnetbuild.train.objectives.cross_entropy:CrossEntropy", ("label_stride", "chunk_width")
    ),
    "lfmmi": Listing("nnetbuild.train.objectives.lfmmi:Lfmmi", _LFMMI_SETTINGS),
    "ctc": Listing(
        "nnetbuild.train.objectives.ctc:Ctc", ("shortest_first",), takes_alignments=False
    ),
}


def settings_refused_by(objective: str) -> list[str]:
    """Return the names of the settings that are only for other objectives."""
    listed = (name for listing in OBJECTIVES.values() for name in listing.settings)
    return [name for name in listed if name not in OBJECTIVES[objective].settings]
