"""A cut or altered file is refused by name, leaving no output, or else gives a sound result.

Most of these formats have no checksum, so an altered number is simply another number. What a
command writes must then still be readable, finite and complete. A cut can be held to more: the
result is that of the whole file, or of the whole lines or entries that are left.
"""

import gzip
import json
import re
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import soundfile
from hypothesis import given, settings
from hypothesis import strategies as st

from nnetbuild.errors import InputError
from nnetbuild.graph.operations import Transducer
from nnetbuild.io.fst import read_fst
from nnetbuild.io.tables import read_table
from nnetbuild.lm.arpa import arpa_words
from nnetbuild.recipe.settings import read_recipe
from nnetbuild.text.lexicon import read_lexicon
from tests.support.commands import run, run_ok
from tests.support.files import write_matrices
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
NOT_FINITE = re.compile(r"(?<![\w'/])(nan|inf|infinity)(?![\w'/])", re.IGNORECASE)
OUT = Path("out")
REPORT = Path("work/report.html")


def places_in(content):
    # Headers hold the sizes and the tags, so half the places fall there.
    return st.integers(0, len(content)) | st.integers(0, min(len(content), 60))


def line_and_entry_ends(content):
    """Return the sizes at which a cut is hardest to notice."""
    ends = [match.start() for match in re.finditer(rb"\n|u\d{3} \0B|\Z", content)]
    return [end + shift for end in ends for shift in (-1, 0, 1) if end + shift >= 0]


@st.composite
def altered(draw, content):
    start = draw(places_in(content))
    end = start + draw(st.integers(0, 4))
    return content[:start] + draw(PIECES | st.binary(max_size=4)) + content[end:]


class Output(NamedTuple):
    """What a command gave, once it has been read back and found finite."""

    utterances: list[str]
    content: object


def read_summary(printed):
    assert re.search(r"^num-parameters: \d+$", printed, re.MULTILINE)
    assert not NOT_FINITE.search(printed)
    return Output([], printed)


def read_matrices(printed):
    table = dict(read_table(f"scp:{OUT}/feats.scp"))
    assert all(np.isfinite(matrix).all() for matrix in table.values())
    return Output(list(table), {key: matrix.tolist() for key, matrix in table.items()})


def read_decoding(printed):
    hypotheses = (OUT / "text").read_text().splitlines()
    utterances = [line.split()[0] for line in hypotheses]
    lattices = gzip.decompress((OUT / "lat.1.gz").read_bytes())
    assert all(f"{key} ".encode() in lattices for key in utterances)
    scores = json.loads((OUT / "results.json").read_text(), parse_constant=pytest.fail)
    return Output(utterances, (hypotheses, lattices, scores))


def read_settings(printed):
    recipe = read_recipe(Path("recipe.yaml"), OUT)
    assert not NOT_FINITE.search(repr(recipe))
    return Output([], recipe)


def read_report(printed):
    page = REPORT.read_text()
    assert page.rstrip().endswith("</html>")
    assert not NOT_FINITE.search(page)
    return Output([], page)


def whole_file(content, size):
    return content


def whole_entries(content, size):
    """An archive has no mark at its end, so a cut between entries leaves a shorter archive."""
    is_between_entries = size == 0 or re.match(rb"u\d{3} \0B", content[size:])
    return content[:size] if is_between_entries else content


def whole_lines(still_valid=None):
    """Return the rule for a file of lines.

    A last line needs no ending, so the stump of a line counts if it means something by itself, as
    `--beam=1` does. The pattern `still_valid` matches those that may.
    """

    def equivalent(content, size):
        start = content.rfind(b"\n", 0, size) + 1
        stump = content[start:size]
        is_complete = content[size:].startswith(b"\n")
        if is_complete or (still_valid and re.fullmatch(still_valid, stump)):
            return content[:size] + b"\n"
        return content[:start]

    return equivalent


class Case(NamedTuple):
    """A command that reads a file, and what may be expected of it.

    `equivalent` takes the file's content and the size of a cut, and gives the one undamaged content
    that the cut file may pass for. `other_refusal` matches messages that need not name the file.
    """

    command: str
    read_output: Callable
    equivalent: Callable = whole_file
    holds_keys: bool = False
    other_refusal: str | None = None


INFO = "info FILE --set=feat_dim=8 --set=num_targets=9"
COMPUTE = "compute {model} ark:data/feats.ark ark,scp:out/feats.ark,out/feats.scp"
DECODE = "decode --model=work/model/final.mdl --graph=graph --data=data --dir=out --lattices"
FEATURES = Case(
    "features --data=. --dir=out",
    read_matrices,
    other_refusal=r"wav\.scp:1: .* shorter than a frame",
)
CASES = {
    "net.config": Case(INFO, read_summary, whole_lines(rb"output-node .*input=\w+")),
    "net.xconfig": Case(INFO, read_summary, whole_lines(rb"output-layer .*")),
    "work/model/final.mdl": Case(DECODE, read_decoding),
    "text.mdl": Case(COMPUTE.format(model="FILE"), read_matrices),
    "work/train/checkpoints/last": Case("info FILE", read_summary),
    "data/feats.ark": Case(
        COMPUTE.format(model="work/model/final.mdl"), read_matrices, whole_entries, holds_keys=True
    ),
    "graph/HCLG.fst": Case(DECODE, read_decoding),
    "graph/words.txt": Case(DECODE, read_decoding, whole_lines()),
    "work/model/decode.conf": Case(DECODE, read_decoding, whole_lines(rb"--[a-z-]+=[0-9.]+")),
    # The offset 5965 can be cut to 5, where another matrix starts.
    "data/feats.scp": Case(
        DECODE,
        read_decoding,
        whole_lines(rb".*\.ark:5"),
        holds_keys=True,
        other_refusal="data: there are no utterances",
    ),
    "recipe.yaml": Case(
        "run FILE --dir=out --stop-stage=features",
        read_settings,
        whole_lines(rb"train: *"),
        other_refusal="there is no such",
    ),
    "work/train/log.jsonl": Case(
        "report work",
        read_report,
        whole_lines(),
    ),
}


def output_with(content, name, case):
    """Run a command on a file with this content. Return its Output, or None if it refuses."""
    shutil.rmtree(OUT, ignore_errors=True)
    REPORT.unlink(missing_ok=True)
    Path(name).write_bytes(content)
    result = run(*case.command.replace("FILE", name).split())
    if result.status == 0:
        return case.read_output(result.out)
    assert result.status == 2, result.err
    is_named = Path(name).name in result.err
    assert is_named or (case.other_refusal and re.search(case.other_refusal, result.err))
    assert {path.name for path in OUT.rglob("*")} <= {".lock"}
    assert not REPORT.exists()
    return None


def read_or_refuse(read, path, content):
    """Return what a reader makes of a file with this content, or None if it refuses by name."""
    path.write_bytes(content)
    try:
        return read(path)
    except InputError as error:
        message = str(error)
    assert message.startswith(str(path))
    return None


@pytest.fixture
def released_work(tmp_path, monkeypatch):
    """Makes the current directory one that has every file of CASES."""
    monkeypatch.chdir(shutil.copytree(FIXTURES / "v1", tmp_path / "v1"))
    shutil.copyfile(ROOT / "conf/examples/tdnn_lstm.xconfig", "net.xconfig")
    run_ok("copy", "work/model/final.mdl", "text.mdl", "--binary=false")


@pytest.mark.usefixtures("released_work")
@pytest.mark.parametrize("name", CASES)
def test_a_cut_file_is_refused_or_means_what_is_left(name):
    case = CASES[name]
    content = Path(name).read_bytes()
    assert output_with(content, name, case)

    @settings(max_examples=settings().max_examples // 2)
    @given(places_in(content) | st.sampled_from(line_and_entry_ends(content)))
    def check(size):
        if output := output_with(content[:size], name, case):
            assert output == output_with(case.equivalent(content, size), name, case)

    check()


@pytest.mark.usefixtures("released_work")
def test_huge_features_are_refused_or_give_a_finite_output():
    write_matrices(Path("huge.ark"), {"u": np.full((5, 8), 3e38)})
    output_with(Path("huge.ark").read_bytes(), "data/feats.ark", CASES["data/feats.ark"])


@pytest.mark.usefixtures("released_work")
@pytest.mark.parametrize("name", CASES)
def test_an_altered_file_is_refused_or_gives_a_sound_result(name):
    case = CASES[name]
    content = Path(name).read_bytes()
    expected = output_with(content, name, case).utterances

    @given(altered(content))
    def check(altered_content):
        output = output_with(altered_content, name, case)
        if output and case.holds_keys:  # The damage may have renamed an utterance.
            assert len(output.utterances) == len(expected)
            assert len(set(expected) - set(output.utterances)) <= 1
        elif output:
            assert output.utterances == expected

    check()


@settings(max_examples=settings().max_examples // 2)
@given(data=st.data())
def test_a_language_model_with_other_words_and_numbers_compiles_or_is_refused(
    data, tmp_path_factory
):
    """Damage to the bytes is nearly always caught by the reader. This gets past it."""
    folder = tmp_path_factory.mktemp("lm")
    fields = re.split(r"(\s+)", ARPA)
    numbers = "0", "5", "-99", "1e29", "-1e29", "-inf", "1e-40"
    for pattern, replacements in (
        (r"-[0-9.]+", numbers),
        ("[A-Z]+", ("<s>", "</s>", "A", "#0", "<eps>")),
    ):
        places = [index for index, field in enumerate(fields) if re.fullmatch(pattern, field)]
        for index in data.draw(st.lists(st.sampled_from(places), max_size=2)):
            fields[index] = data.draw(st.sampled_from(replacements))
    result = run(*lang_command(folder, arpa="".join(fields)))
    assert result.status == 0 or (result.status == 2 and f"{folder}/lm.arpa" in result.err)
    if result.status == 0:
        lexicon, grammar = (
            Transducer.of(read_fst(folder / f"lang/{name}.fst")) for name in ("L_disambig", "G")
        )
        assert lexicon.with_grammar(grammar).arrays().num_states


@pytest.fixture(params=["WAV", "FLAC", "OGG", "MP3", "NIST"])
def recording(request, tmp_path, monkeypatch):
    """The bytes of the file noise.audio, which is all of the corpus in the current directory."""
    monkeypatch.chdir(tmp_path)
    noise = np.random.default_rng(0).normal(size=4000) / 10
    soundfile.write("noise.audio", noise, 16000, format=request.param)
    Path("wav.scp").write_text("a noise.audio\n")
    return Path("noise.audio").read_bytes()


def test_cut_audio_is_refused_or_gives_the_first_frames_with_a_warning(recording, caplog):
    is_mp3 = soundfile.info("noise.audio").format == "MP3"  # A cut between frames may not show.
    all_frames = output_with(recording, "noise.audio", FEATURES).content["a"]

    @settings(max_examples=settings().max_examples // 2)
    @given(places_in(recording))
    def check(size):
        caplog.clear()
        if output := output_with(recording[:size], "noise.audio", FEATURES):
            frames = output.content["a"]
            assert frames == all_frames[: len(frames)]
            assert frames == all_frames or is_mp3 or "noise.audio is truncated" in caplog.text

    check()


def test_altered_audio_is_refused_or_gives_sound_features(recording):
    @given(altered(recording))
    def check(content):
        if output := output_with(content, "noise.audio", FEATURES):
            assert output.utterances == ["a"]

    check()


@pytest.mark.parametrize(
    ("name", "read", "equivalent"),
    [
        ("lm.arpa", arpa_words, whole_file),
        ("lexicon.txt", read_lexicon, whole_lines(rb"\S+\s+\S.*")),
    ],
)
@given(data=st.data())
def test_a_cut_language_file_is_refused_or_means_what_is_left(
    name, read, equivalent, data, tmp_path_factory
):
    path = tmp_path_factory.getbasetemp() / name
    content = (DEMO / "corpus" / name).read_bytes()
    size = data.draw(places_in(content))
    result = read_or_refuse(read, path, content[:size])
    assert result is None or result == read_or_refuse(read, path, equivalent(content, size))


@pytest.mark.parametrize(("name", "read"), [("lm.arpa", arpa_words), ("lexicon.txt", read_lexicon)])
@given(data=st.data())
def test_an_altered_language_file_is_refused_or_keeps_its_other_lines(
    name, read, data, tmp_path_factory
):
    path = tmp_path_factory.getbasetemp() / name
    content = (DEMO / "corpus" / name).read_bytes()
    expected = set(read_or_refuse(read, path, content))
    result = read_or_refuse(read, path, data.draw(altered(content)))
    assert result is None or len(expected - set(result)) <= 2  # A change can touch two lines.
