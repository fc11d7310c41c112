"""What an adaptation did and measured, as it is printed and as adaptation.json stores it."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from nnetbuild.errors import InputError
from nnetbuild.io.atomic import write_json
from nnetbuild.io.records import blaming, read_record
from nnetbuild.search.scoring import Score

OUTCOME_VERSION = 1
_FEWEST_TELLING_WORDS = 200


@dataclass(frozen=True, kw_only=True)
class Outcome:
    """The scores are of the held-out utterances. Those that were not measured are None."""

    inputs: str  # A digest of all that the run was given.
    before: Score | None = None
    with_new_graph: Score | None = None  # And the original network.
    fine_tuned: Score | None = None  # Whether or not that network was kept.
    after: Score | None = None
    original_weight: float = 1.0  # The original's share of the network that was written.
    held_out_speakers: int = 0  # Those of whom nothing was trained on.
    withheld_lines: int = 0  # Of the text, which the scores were measured without.

    def write(self, path: Path) -> None:
        """Write it as JSON."""
        values = {
            name: value.as_json() if isinstance(value, Score) else value
            for name, value in vars(self).items()
        }
        write_json(path, {"version": OUTCOME_VERSION, **values})

    @classmethod
    def read(cls, path: Path) -> Self:
        """Read what `write` wrote."""
        values = read_record(path)
        with blaming(path):
            if values.pop("version") != OUTCOME_VERSION:
                raise InputError("a later nnetbuild wrote this; upgrade to read it", path)
            scores = {name: value for name, value in values.items() if isinstance(value, dict)}
            values.update({name: Score.from_json(one) for name, one in scores.items()})
            return cls(**values)

    def lines(self) -> Iterator[str]:
        """Yield the report for the user."""
        before, after = self.before, self.after
        if not before or not after:
            yield "Nothing was measured: that takes --data."
            return
        speakers = f"{self.held_out_speakers} speakers who were not trained on"
        whose = speakers if self.held_out_speakers else "speakers who may have been trained on"
        yield f"Held out: {before.utterances} utterances, of {whose}"
        yield f"before           {before}"
        if self.with_new_graph:
            yield f"new graph alone  {self.with_new_graph}"
        yield f"after            {after}"
        if self.withheld_lines:
            yield (
                f"{self.withheld_lines} lines of the text repeat held-out transcripts. The figures "
                "were measured without them, and the model that is written has them."
            )
        if before.words < _FEWEST_TELLING_WORDS:
            yield f"With only {before.words} words held out, a small difference may be chance."
        if self.fine_tuned and self.original_weight == 1:
            wer = f"{self.fine_tuned.wer:.2f}%"
            yield f"Fine-tuning did not help ({wer}), so the original network is kept."
        if after.errors > before.errors:
            yield "The new graph makes the model WORSE on this data; try a lower --text-weight."
