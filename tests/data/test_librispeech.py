"""Reading a part of LibriSpeech."""

import shutil

import pytest

from nnetbuild.data.corpus import read_corpus
from nnetbuild.errors import InputError
from tests.support.librispeech import write_part
from tests.support.paths import DEMO


def test_a_part_has_its_readers_as_speakers(tmp_path):
    write_part(tmp_path, DEMO / "corpus/train", 13)
    first, *_, last = read_corpus(tmp_path).utterances
    assert (first.id, first.words) == ("synth_adam-1-00", ("THREE", "TWO", "FOUR", "FOUR"))
    assert (first.speaker, last.speaker) == ("synth_adam", "synth_alex")
    assert first.audio.source.is_file()

    shutil.copytree(tmp_path / "synth_adam/1", tmp_path / "synth_adam/2")
    with pytest.raises(InputError, match=r"2/synth_adam-1.trans.txt:1: .* is repeated from"):
        read_corpus(tmp_path)
