"""Files of settings that say less than their writer meant."""

import pytest

from nnetbuild.errors import InputError
from nnetbuild.io.yaml_settings import read_yaml
from nnetbuild.recipe.settings import read_recipe
from tests.support.commands import run_ok
from tests.support.shards import one_recording

RECIPE = "net: n\ndata: {train: a, test: b, lexicon: l, lm: m}\n"


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ("train:\n  epochs:\n", ":4: epochs has no value"),
        ("seed: # 3\n", ":3: seed has no value"),
        ("device: gpu\n", ":3: device must be auto, cpu, cuda or cuda:N, not 'gpu'"),
    ],
)
def test_mistakes(lines, message, tmp_path):
    (tmp_path / "r.yaml").write_text(RECIPE + lines)
    with pytest.raises(InputError, match=message):
        read_recipe(tmp_path / "r.yaml", tmp_path)


def test_null_and_an_empty_section_are_the_default(tmp_path):
    (tmp_path / "r.yaml").write_text(RECIPE + "seed: null\ntrain:\n")
    assert read_recipe(tmp_path / "r.yaml", tmp_path).seed == 0


def test_an_empty_file_of_options_is_named(tmp_path, caplog):
    empty = tmp_path / "empty"
    empty.write_text("# Nothing\n")
    read_yaml(empty)
    assert f"{empty} is empty" in caplog.text
    data = one_recording(tmp_path / "data")
    result = run_ok("features", "--data", data, "--dir", tmp_path / "out", "--mfcc-config", empty)
    assert f"{empty} sets no option" in result.err
