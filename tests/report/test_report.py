"""The page about a work directory, and the drawing of a network."""

import json
import shutil
from html.parser import HTMLParser

import pytest

from tests.support.commands import refused, run_ok
from tests.support.paths import DEMO, FIXTURES, ROOT


@pytest.fixture
def work(tmp_path):
    return shutil.copytree(FIXTURES / "v1/work", tmp_path / "work")


def tags_and_attributes(page):
    names = set()
    parser = HTMLParser()
    parser.handle_starttag = lambda tag, attributes: names.update([tag, *dict(attributes)])
    parser.feed(page)
    return names


def report_of(work):
    run_ok("report", work)
    return (work / "report.html").read_text()


def test_the_report_is_self_contained_and_keeps_transcripts_as_text(work, tmp_path):
    (tmp_path / "said").write_text("<i>u <script>x</script> B\n")
    (tmp_path / "heard").write_text("<i>u <img> B\n")
    (tmp_path / "speakers").write_text("<i>u <a>\n")
    details = f"--details={work}/decode/details.json", f"--utt2spk={tmp_path}/speakers"
    run_ok("score", tmp_path / "said", tmp_path / "heard", *details)
    limited = {"global_max_change": 0.5, "max_change": {"<i>": 0.5}}
    with (work / "train/log.jsonl").open("a") as log:
        print(json.dumps({"event": "train", "step": 20, "objective": -1, **limited}), file=log)
    page = report_of(work)
    names = tags_and_attributes(page)
    assert {"svg", "meter", "table", "del"} <= names
    assert not {"script", "img", "i", "a", "src", "href"} & names
    assert "&lt;script&gt;" in page


def test_the_report_shows_the_shapes_of_convolutions(work):
    sizes = "--set=feat_dim=40", "--set=num_targets=9"
    run_ok("init", DEMO / "net.config", work / "model/final.mdl", *sizes)
    assert "filters=" in report_of(work)


def test_a_folder_with_no_model_is_refused(tmp_path):
    assert "there is no model here" in refused("report", tmp_path)


@pytest.mark.parametrize(
    ("name", "text", "line"),
    [
        ("train/log.jsonl", '{}\n{"step" 1}', ":2"),
        ("train/log.jsonl", '{"event": "train"}', ""),
        ("train/log.jsonl", '{"event": "held_out", "step": 1, "objective": NaN}', ""),
        ("results.json", '{"note": 1}', ""),
        ("decode/results.json", '{"wer": "low"}', ""),
        ("decode/held_out/results.json", "{", ":1"),
        ("decode/details.json", '{"version": 1}', ""),
    ],
)
def test_a_damaged_file_is_named(name, text, line, work):
    (work / name).write_text(text)
    assert f"{work / name}{line}: this file is damaged" in refused("report", work)
    assert not (work / "report.html").exists()


def test_a_drawing_has_every_link():
    dot = run_ok("info", ROOT / "conf/an4/deepspeech2.xconfig", "--set=num_targets=9", "--dot").out
    assert '"backward1.m_trunc" -> "backward1.W_all" [label="3"];' in dot
