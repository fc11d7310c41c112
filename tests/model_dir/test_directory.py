"""Finding a model directory, in each layout, from whatever a user names."""

import shutil

import pytest

from nnetbuild import InputError
from nnetbuild.features.options import CmvnOptions, FeatureOptions
from nnetbuild.io.text import read_symbols
from nnetbuild.model_dir import layouts
from nnetbuild.model_dir.directory import ModelDirectory, read_names
from nnetbuild.search.settings import SearchSettings
from tests.support.commands import refused, run_ok
from tests.support.paths import FIXTURES


@pytest.fixture
def stored(tmp_path):
    return shutil.copytree(FIXTURES / "v1", tmp_path / "v1", symlinks=True)


def decoded(model, stored):
    """Each utterance's words with their cost, which every option changes."""
    paths = f"--graph={stored}/graph", f"--data={stored}/data", f"--dir={stored}/out"
    run_ok("decode", "--model", model, *paths, "--threads=1", "--nbest=1")
    return (stored / "out/nbest.jsonl").read_text()


@pytest.mark.parametrize(
    ("named", "root", "model", "graph"),
    [
        ("work", "work/model", "work/model/final.mdl", "work/model/graph"),
        ("work/model", "work/model", "work/model/final.mdl", "work/model/graph"),
        ("work/model/final.mdl", "work/model", "work/model/final.mdl", "work/model/graph"),
        ("work/train/final.mdl", "work/train", "work/train/final.mdl", "work/graph"),
        ("work/train/checkpoints/best", "work/train", "work/train/checkpoints/best", "work/graph"),
        ("ali", "ali", "ali/final.mdl", "ali/graph"),
    ],
)
def test_what_a_user_names_leads_to_its_directory(named, root, model, graph, stored):
    directory = ModelDirectory.find(stored / named)
    assert directory.root == stored / root
    assert directory.model_file == stored / model
    assert directory.files.graph == stored / graph
    assert directory.read_transitions().num_pdfs == 8


def test_a_models_own_folder_may_be_named_checkpoints(stored):
    folder = (stored / "work/model").rename(stored / "checkpoints")
    assert ModelDirectory.find(folder / "final.mdl").root == folder


def test_a_parent_is_taken_after_following_a_link(stored):
    (stored / "link").symlink_to(stored / "work/decode")
    assert ModelDirectory.find(stored / "link/../model/final.mdl").root == stored / "work/model"


def test_a_folders_own_model_comes_before_one_below_it(stored):
    shutil.copy(stored / "ali/final.mdl", stored / "work")
    assert ModelDirectory.find(stored / "work").root == stored / "work"


def test_compute_takes_a_directory(stored):
    outputs = [
        run_ok("compute", stored / model, f"ark:{stored}/data/feats.ark", "ark,t:-").out
        for model in ("work", "work/model/final.mdl")
    ]
    assert outputs[0] == outputs[1]


def test_what_is_written_is_read_back(tmp_path):
    directory = ModelDirectory.at(tmp_path / "new")
    options = FeatureOptions(type="mfcc", num_ceps=20)
    directory.write_feature_options(FeatureOptions())
    directory.write_feature_options(options)
    directory.write_cmvn(CmvnOptions(norm_vars=True))
    directory.write_subsampling(3)
    directory.write_search_options(SearchSettings(beam=9))

    again = ModelDirectory.find(tmp_path / "new")
    assert again.read_feature_options(dim=20) == options
    assert again.read_cmvn() == CmvnOptions(norm_vars=True)
    assert again.read_subsampling() == 3
    assert again.read_search_options()["beam"] == 9
    directory.write_subsampling(1)
    assert again.read_subsampling() == 1


def test_kaldis_feature_options_are_found_above_the_model_by_their_dimension(tmp_path):
    (tmp_path / "conf").mkdir()
    (tmp_path / "conf/mfcc.conf").write_text("--use-energy=false\n")
    (tmp_path / "conf/mfcc_hires.conf").write_text("--num-mel-bins=40\n--num-ceps=40\n")
    directory = ModelDirectory.at(tmp_path / "exp/chain/tdnn")
    assert directory.read_feature_options(dim=40).num_ceps == 40
    assert directory.read_feature_options(dim=13).use_energy is False
    with pytest.raises(InputError, match="give --mfcc-config or --fbank-config"):
        directory.read_feature_options(dim=24)


class NestedLayout(layouts.Layout):
    """Like Vosk's, it keeps the model and the options in folders of their own."""

    def __init__(self, root):
        super().__init__(root)
        self.model = root / "am/final.mdl"
        self.cmvn_options = root / "conf/cmvn.conf"
        self.search_options = root / "conf/model.conf"


@pytest.mark.parametrize("named", ["", "am/final.mdl"])
def test_a_new_layout_is_one_class(named, stored, monkeypatch):
    monkeypatch.setattr(layouts, "LAYOUTS", [NestedLayout, *layouts.LAYOUTS])
    flat, nested = layouts.Layout(stored / "work/model"), NestedLayout(stored / "nested")
    before = decoded(flat.model, stored)
    flat.cmvn_options.write_text("--norm-vars=true\n")
    flat.search_options.write_text("--word-ins-penalty=7\n")
    expected = decoded(flat.model, stored)
    assert expected != before

    for part in ("model", "cmvn_options", "search_options"):
        getattr(nested, part).parent.mkdir(parents=True, exist_ok=True)
        getattr(flat, part).rename(getattr(nested, part))
    assert decoded(nested.root / named, stored) == expected


def test_a_folder_without_a_model_is_refused(stored):
    arguments = f"--graph={stored}/graph", f"--data={stored}/data", f"--dir={stored}/out"
    assert "data/final.mdl: cannot be read" in refused(
        "decode", "--model", stored / "data", *arguments
    )


@pytest.mark.parametrize("order", [1, -1])
def test_a_word_that_is_there_composed_and_decomposed_keeps_both_ids(order, tmp_path):
    lines = ["caf\u00e9 1\n", "cafe\u0301 2\n", "ne\u0301 3\n"][::order]
    table = tmp_path / "words.txt"
    table.write_text("".join(lines))
    assert read_names(table) == {1: "caf\u00e9", 2: "caf\u00e9", 3: "n\u00e9"}
    assert read_symbols(table)["caf\u00e9"] == 1
