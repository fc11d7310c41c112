"""No file, however cut or altered, gives a traceback. A command exits with 0 or with 2."""

import re
import shutil

import numpy as np
import pytest
import soundfile
from hypothesis import given, settings
from hypothesis import strategies as st

from nnetbuild.errors import InputError
from nnetbuild.graph.grammar import arpa_words
from nnetbuild.graph.operations import Transducer
from nnetbuild.io.fst import read_fst
from nnetbuild.text.lexicon import read_lexicon
from tests.support.commands import run
from tests.support.language import ARPA, lang_command
from tests.support.paths import DEMO, FIXTURES, ROOT

PIECES = st.sampled_from(
    [
        b"",
        b"\n",
        b" ",
        b"=",
        b"(",
        b")",
        b"-1",
        b"0",
        b"99999999999",
        b"nan",
        b"\xff\xff\xff\x7f",
        b"\0",
        b"$",
        b"[",
    ]
)
INFO = "info FILE --set=feat_dim=8 --set=num_targets=9"
DECODE = "decode --model=work/model/final.mdl --graph=graph --data=data --dir=out --lattices"
CASES = {
    "net.config": INFO,
    "net.xconfig": INFO,
    "work/model/final.mdl": DECODE,
    "text.mdl": "compute FILE ark:data/feats.ark ark:/dev/null",
    "work/train/checkpoints/last": "info FILE",
    "data/feats.ark": "compute work/model/final.mdl ark:FILE ark:/dev/null",
    "graph/HCLG.fst": DECODE,
    "graph/words.txt": DECODE,
    "work/model/decode.conf": DECODE,
    "data/feats.scp": DECODE,
    "recipe.yaml": "run FILE --dir=new --stop-stage=features",
    "work/train/log.jsonl": "report work",
}


@st.composite
def damaged(draw, content):
    # Headers hold the sizes and the tags, so half the changes fall there.
    start = draw(st.integers(0, len(content)) | st.integers(0, min(len(content), 60)))
    if draw(st.integers(0, 4)) == 0:
        return content[:start]
    return (
        content[:start]
        + draw(PIECES | st.binary(max_size=4))
        + content[start + draw(st.integers(0, 4)) :]
    )


@pytest.mark.parametrize("name", CASES)
def test_commands(name, tmp_path, monkeypatch):
    monkeypatch.chdir(folder := shutil.copytree(FIXTURES / "v1", tmp_path / "v1"))
    shutil.copyfile(ROOT / "conf/examples/tdnn_lstm.xconfig", "net.xconfig")
    run("copy", "work/model/final.mdl", "text.mdl", "--binary=false")
    command = CASES[name].replace("FILE", name).split()
    assert run(*command).status == 0

    @given(damaged((folder / name).read_bytes()))
    def check(content):
        (folder / name).write_bytes(content)
        assert run(*command).status in (0, 2)

    check()


@settings(max_examples=settings().max_examples // 2)
@given(data=st.data())
def test_a_language_model_with_other_words_and_numbers_compiles_or_is_refused(
    data, tmp_path_factory
):
    """Damage to the bytes is nearly always caught by the reader. This gets past it."""
    folder, fields = tmp_path_factory.mktemp("lm"), re.split(r"(\s+)", ARPA)
    numbers = "0", "5", "-99", "1e29", "-1e29", "-inf", "1e-40"
    for pattern, others in (
        (r"-[0-9.]+", numbers),
        ("[A-Z]+", ("<s>", "</s>", "A", "#0", "<eps>")),
    ):
        places = [index for index, field in enumerate(fields) if re.fullmatch(pattern, field)]
        for index in data.draw(st.lists(st.sampled_from(places), max_size=2)):
            fields[index] = data.draw(st.sampled_from(others))
    result = run(*lang_command(folder, arpa="".join(fields)))
    assert result.status == 0 or (result.status == 2 and f"{folder}/lm.arpa" in result.err)
    if result.status == 0:
        lexicon, grammar = (
            Transducer.of(read_fst(folder / f"lang/{name}.fst")) for name in ("L_disambig", "G")
        )
        assert lexicon.with_grammar(grammar).arrays().num_states


@pytest.mark.parametrize("container", ["WAV", "FLAC", "OGG", "MP3", "NIST"])
def test_audio(container, tmp_path):
    noise = np.random.default_rng(0).normal(size=4000) / 10
    soundfile.write(tmp_path / "audio", noise, 16000, format=container)
    (tmp_path / "wav.scp").write_text("a audio\n")

    @given(damaged((tmp_path / "audio").read_bytes()))
    def check(content):
        (tmp_path / "audio").write_bytes(content)
        assert run("features", "--data", tmp_path, "--dir", tmp_path / "out").status in (0, 2)

    check()


@pytest.mark.parametrize(("name", "read"), [("lm.arpa", arpa_words), ("lexicon.txt", read_lexicon)])
@given(data=st.data())
def test_readers(name, read, data, tmp_path_factory):
    path = tmp_path_factory.getbasetemp() / name
    path.write_bytes(data.draw(damaged((DEMO / "corpus" / name).read_bytes())))
    try:
        outcome = bool(read(path))
    except InputError as error:
        outcome = str(error).startswith(str(path))
    assert outcome
