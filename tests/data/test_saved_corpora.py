"""Each form in which a corpus is downloaded or saved gives the utterances of its manifest."""

import csv
import gzip
import io
import json
import re

import av
import numpy as np
import pytest
import soundfile
from hypothesis import given
from hypothesis import strategies as st

from nnetbuild.data.audio import AudioReader
from nnetbuild.data.corpus import Audio, read_corpus
from nnetbuild.data.formats.selection import write_selection
from nnetbuild.data.shards.members import pack_audio
from nnetbuild.errors import InputError
from nnetbuild.io.documents import read_document
from nnetbuild.io.timed_text import Word, textgrid_lines
from nnetbuild.recipe.stage_inputs import files_of_corpus
from tests.support.paths import ROOT

FIRST, SECOND = '"Good morning," she said; the café is open.', 'He said "no & never'
WHOLE = [
    {"audio_filepath": "clips/ann/a 1.wav", "speaker": "ann", "text": FIRST},
    {"audio_filepath": "clips/bo/b.wav", "speaker": "bo", "text": SECOND},
]
TIMED = [
    WHOLE[0] | {"offset": 0.5, "duration": 1.0},
    WHOLE[0] | {"offset": 61.25, "duration": 2.0, "text": SECOND},
]


def table(rows, delimiter=",", **options):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator="\n", **options).writerows(rows)
    return text.getvalue()


def lines(*records):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)


def textgrid(**tiers):
    words = {name: [Word(*item) for item in items] for name, items in tiers.items()}
    return "\n".join(textgrid_lines(words, 70)) + "\n"


def short_form(grid):
    values = re.findall(r"^(?:.*? = (.*)|tiers\? (.*))$", grid, re.MULTILINE)
    return "\n".join(map("".join, values))


ROWS = [["clips/ann/a 1.wav", FIRST, "ann"], ["clips/bo/b.wav", SECOND, "bo"]]
VOICE = [
    ["client_id", "path", "sentence_id", "sentence", "up_votes"],
    ["ann", "ann/a 1.wav", "f0", FIRST, "2"],
    ["bo", "bo/b.wav", "f1", SECOND, "3"],
]
SOURCE = {"type": "file", "channels": [0], "source": "clips/ann/a 1.wav"}
RECORDING = {"id": "r", "sources": [SOURCE], "duration": 70.0}
SUPERVISION = {"recording_id": "r", "channel": 0, "speaker": "ann"}
SUPERVISIONS = [
    SUPERVISION | {"id": "a_1-0000050", "start": 0.5, "duration": 1.0, "text": FIRST},
    SUPERVISION | {"id": "a_1-0006125", "start": 61.25, "duration": 2.0, "text": SECOND},
]
CUTS = [
    {"start": s["start"] - 0.25, "recording": RECORDING, "supervisions": [s | {"start": 0.25}]}
    for s in SUPERVISIONS
]
PAIR = {
    "m/x_supervisions_all.jsonl": lines(*SUPERVISIONS),
    "m/x_recordings_all.jsonl": lines(RECORDING),
}
GRID = textgrid(
    phones=[("g", 0.5, 0.6)],
    utterances=[(FIRST, 0.5, 1.5), (SECOND, 61.25, 63.25)],
    x=[("y", 0, 1)],
)
SRT = f"""1
00:00:00,500 --> 00:00:01,500
{{\\an8}}<i>{FIRST[:15]}</i>
{FIRST[16:]}

2
00:01:01,250 --> 00:01:03,250
{SECOND}
"""
VTT = f"""WEBVTT - a title

00:00.500 --> 00:01.500 align:start
<v.loud ann>{FIRST}</v>

NOTE not said

the second
01:01.250 --> 01:03.250
<c.red>{SECOND.replace("&", "&amp;<00:01:02.000>")}</c>
"""

# By name: the manifest, the path that is read, and the files.
FORMS = {
    "csv": (WHOLE, "t.csv", {"t.csv": table([["file_name", "transcription", "speaker"], *ROWS])}),
    "csv with a title": (
        WHOLE,
        "t.CSV",
        {
            "t.CSV": "sep=;\nRecording;;\n"
            + table([["Audio File ", "Text", "Speaker ID", ""], [""] * 3, *ROWS], ";").replace(
                "/", "\\"
            )
        },
    ),
    "tsv with times": (
        TIMED,
        "t.tsv",
        {
            "t.tsv": table(
                [
                    ["wav", "text", "speaker", "start (s)", "end (s)"],
                    [*ROWS[0], "0,5", "1,5"],
                    [ROWS[0][0], SECOND.replace(" ", "\n"), "ann", "1:01.25", "0:01:03.25"],
                ],
                "\t",
            )
        },
    ),
    "common voice": (WHOLE, "t.tsv", {"t.tsv": "".join("\t".join(row) + "\n" for row in VOICE)}),
    "common voice, saved again": (WHOLE, "t.tsv", {"t.tsv": table(VOICE, "\t")}),
    "lhotse cuts": (TIMED, "cuts.jsonl", {"cuts.jsonl": lines(*CUTS)}),
    "lhotse list": (TIMED, "cuts.json", {"cuts.json": json.dumps(CUTS, indent=1)}),
    "lhotse supervisions": (TIMED, "m/x_supervisions_all.jsonl", PAIR),
    "lhotse recordings": (TIMED, "m/x_recordings_all.jsonl", PAIR),
    "lhotse folder": (TIMED, "m", PAIR),
    "txt and lab": (
        WHOLE,
        "clips",
        {"clips/ann/a 1.wav.TXT": FIRST.replace("; ", ";\n"), "clips/bo/b.lab": SECOND},
    ),
    "aligned words": (
        WHOLE,
        "clips",
        {
            "clips/ann/a 1.TextGrid": textgrid(
                words=[(word, n, n + 0.5) for n, word in enumerate(FIRST.split())]
            ),
            "clips/bo/b.lab": "".join(f"0 100 {word}\n" for word in ["sil", *SECOND.split()]),
        },
    ),
    "textgrid": (TIMED, "clips", {"clips/ann/a 1.TextGrid": GRID}),
    "short textgrid": (TIMED, "clips", {"clips/ann/a 1.textgrid": short_form(GRID)}),
    "srt": (TIMED, "clips", {"clips/ann/a 1.srt": SRT, "clips/ann/a 1.txt": "untimed"}),
    "vtt": (TIMED, "clips", {"clips/ann/a 1.en.vtt": VTT, "clips/ann/._a 1.wav": ""}),
}
SAVINGS = [
    ("utf-8", "\n"),
    ("utf-8-sig", "\r\n"),
    ("utf-16", "\r\n"),
    ("cp1252", "\r\n"),
    ("utf-8", "\r"),
]


def write(folder, files, encoding="utf-8", newline="\n"):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text, encoding, newline=newline)


def utterances(path):
    return [(u.id, u.speaker, u.words, u.audio) for u in read_corpus(path).utterances]


@pytest.mark.parametrize("form", FORMS)
def test_a_form_equals_its_manifest_however_it_is_saved(form, tmp_path):
    manifest, name, files = FORMS[form]
    if form.startswith(("csv", "tsv")):  # Or the folder's name would mean Common Voice.
        manifest = json.loads(json.dumps(manifest).replace("clips", "wav"))
        files = {name: text.replace("clips", "wav") for name, text in files.items()}
    write(tmp_path, {"m.jsonl": lines(*manifest)} | {m["audio_filepath"]: "" for m in manifest})
    for encoding, newline in SAVINGS:
        if encoding != "cp1252" or "lhotse" not in form:  # JSON is always Unicode.
            write(tmp_path, files, encoding, newline)
            assert utterances(tmp_path / name) == utterances(tmp_path / "m.jsonl"), encoding
    inputs = files_of_corpus(read_corpus(tmp_path / name))
    assert {tmp_path / file for file in files if not file.endswith((".txt", ".wav"))} <= {*inputs}


@given(st.text(st.characters(categories=["L", "M", "N", "P", "S", "Zs"]), min_size=1))
def test_utf8_is_never_taken_for_another_encoding(tmp_path_factory, text):
    path = tmp_path_factory.getbasetemp() / "document"
    path.write_text(text, "utf-8")
    assert read_document(path) == [text]


def test_tiers_and_folders_are_speakers(tmp_path):
    grid = textgrid(Ann=[("yes", 0, 1)], Bo=[("no", 0, 2)], notes=[("loud", 0, 1)])
    write(tmp_path, {"x/1/a.wav": "", "x/1/a.TextGrid": grid, "x/b.mp3": "", "y/b.m4a": ""})
    assert [row[:3] for row in utterances(tmp_path)] == [
        ("a-0000000", "Ann", ("yes",)),
        ("a-0000000-2", "Bo", ("no",)),
        ("x-b", "x", None),
        ("y-b", "y", None),
    ]


def test_librispeech_from_its_root_and_through_links(tmp_path):
    write(tmp_path, {"LibriSpeech/part/19/198/19-198.trans.txt": "19-198-0 YES\n"})
    (tmp_path / "some").mkdir()
    (tmp_path / "some/19").symlink_to(tmp_path / "LibriSpeech/part/19")
    for name in ("LibriSpeech", "some"):
        assert [row[:3] for row in utterances(tmp_path / name)] == [("19-198-0", "19", ("YES",))]


def test_lhotses_channels_and_commands(tmp_path):
    source = {"type": "command", "channels": [0, 1], "source": "cat a.wav"}
    whole = {"id": "u", "start": 0, "duration": 70.0, "channel": 1}
    cut = {"start": 0, "recording": RECORDING | {"sources": [source]}, "supervisions": [whole]}
    (tmp_path / "c.jsonl.gz").write_bytes(gzip.compress(lines(cut).encode()))
    [utterance] = read_corpus(tmp_path / "c.jsonl.gz", allow_pipes=True).utterances
    assert utterance.audio == Audio("cat a.wav |", channel=1)
    with pytest.raises(InputError, match=r"gz:1: .*command"):
        read_corpus(tmp_path / "c.jsonl.gz")


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"t.csv": "a.wav,hello\n"}, "t.csv:1: the table needs a header"),
        ({"t.csv": "audio,text\n\na.wav,yes, no\n"}, "t.csv:3: 'no' is under no heading"),
        ({"t.csv": 'audio,text\na.wav,"yes\nb.wav,no\n'}, "t.csv:2: .*in quotes"),
        ({"t.csv": "audio,text\n,yes\n"}, "t.csv:2: this row names no audio"),
        ({"t.csv": "audio,start,end\na.wav,2,1\n"}, "t.csv:2: .*from 2.0 to 1.0"),
        ({"t.jsonl": lines(*SUPERVISIONS)}, "t.jsonl:1: no manifest of recordings"),
        ({"t.jsonl": lines(CUTS[0], {"tracks": []})}, "t.jsonl:2: .*not mixed"),
        ({"t.jsonl": lines(CUTS[0], {"supervisions": []})}, "t.jsonl:2: .*has no 'start'"),
        ({"t.jsonl": lines(CUTS[0], CUTS[0])}, "t.jsonl:2: .*repeated from line 1"),
        ({"t/a.wav": "", "t/a.srt": "1\n0:01 --> soon\nyes\n"}, "a.srt:2: expected times"),
        ({"t/a.wav": "", "t/a.srt": "just\ntext\n"}, "a.srt: these are not subtitles"),
        ({"t/a.wav": "", "t/a.TextGrid": GRID[:400]}, "a.TextGrid: this is not a whole"),
        ({"t/a.wav": "", "t/a.en.vtt": VTT, "t/a.de.vtt": VTT}, "could be the transcript"),
    ],
)
def test_mistakes(files, message, tmp_path):
    write(tmp_path, files)
    with pytest.raises(InputError, match=message):
        read_corpus(next(tmp_path.iterdir()))


def test_a_selection_has_its_own_transcripts(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(tmp_path, {"m.jsonl": lines(*WHOLE)})
    stored = ROOT / "tests/fixtures/selection_v1"
    [utterance] = read_corpus(stored).utterances
    assert (utterance.id, utterance.speaker, utterance.words) == ("b", "bo", ("other", "words"))
    write_selection(tmp_path / "part", tmp_path / "m.jsonl", [utterance])
    assert utterances(tmp_path / "part") == utterances(stored)
    assert tmp_path / "part/text" in files_of_corpus(read_corpus(tmp_path / "part"))
    write(tmp_path, {"m.jsonl": lines(WHOLE[0])})
    with pytest.raises(InputError, match="no longer has 'b'"):
        read_corpus(tmp_path / "part")


def write_media(path, codec, samples, *, has_picture):
    with av.open(str(path), "w") as container:
        picture = container.add_stream("mpeg4", 10, width=16, height=16) if has_picture else None
        sound = container.add_stream(codec, 16000, layout="stereo") if codec else None
        if picture:
            frame = av.VideoFrame.from_ndarray(np.zeros((16, 16, 3), np.uint8))
            container.mux(picture.encode(frame) + picture.encode())
        if sound:
            frame = av.AudioFrame.from_ndarray(samples.reshape(1, -1), "s16", "stereo")
            frame.rate, frame.pts = 16000, 0
            container.mux(sound.encode(frame) + sound.encode())


@pytest.mark.parametrize(
    ("name", "codec", "tolerance"),
    [("a.m4a", "alac", 0), ("a.m4a", "aac", 300), ("a.mp4", "aac", 300), ("a.mkv", "flac", 0)],
)
def test_m4a_and_video(name, codec, tolerance, tmp_path):
    samples = (8000 * np.sin(np.outer(np.arange(16000), [0.1, 0.23]))).astype(np.int16)
    write_media(tmp_path / name, codec, samples, has_picture=name != "a.m4a")
    heard, rate = AudioReader().read(Audio(tmp_path / name, 0.25, 0.75, channel=1))
    assert rate == 16000
    assert np.abs(heard - samples[4000:12000, 1]).mean() <= tolerance
    packed = pack_audio(Audio(tmp_path / name), AudioReader())
    assert (packed.suffix, soundfile.info(io.BytesIO(packed.data)).channels) == ("wav", 2)


def test_media_without_sound(tmp_path):
    write_media(tmp_path / "a.mp4", None, None, has_picture=True)
    with pytest.raises(InputError, match=r"a\.mp4: .*no sound track"):
        AudioReader().read(Audio(tmp_path / "a.mp4"))
    (tmp_path / "a.mp4").write_bytes((tmp_path / "a.mp4").read_bytes()[:60])
    with pytest.raises(InputError, match=r"a\.mp4: this is not readable audio"):
        AudioReader().read(Audio(tmp_path / "a.mp4"))
