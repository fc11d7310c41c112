"""Word error rates."""

from nnetbuild.search.scoring import score
from nnetbuild.search.settings import ScoreSettings
from tests.support.commands import run_ok


def test_scoring():
    references = {"a": ["O", "B", "C"], "b": ["D"], "c": []}
    hypotheses = {"a": ["OH", "X", "C", "Y"], "c": ["Z"]}
    result = score(references, hypotheses, ScoreSettings(same_words=("O=OH",)))
    assert str(result) == "%WER 100.00 [ 4 / 4, 2 ins, 1 del, 1 sub ]"


def test_ignored_words_count_on_neither_side():
    settings = ScoreSettings(ignored_words=("<UNK>",))
    result = score({"a": ["A", "<UNK>", "B"]}, {"a": ["<UNK>", "A", "<UNK>"]}, settings)
    assert str(result) == "%WER 50.00 [ 1 / 2, 0 ins, 1 del, 0 sub ]"


def test_scoring_equals_kaldi(an4):
    result = run_ok("score", an4 / "test_hires/text", an4 / "cnn/hyp.txt")
    assert result.out.startswith("%WER 8.93 [ 69 / 773")
