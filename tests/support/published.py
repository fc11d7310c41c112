"""Model directories in the forms that are published, made from Kaldi's chain model of AN4.

That model was trained with each speaker's mean taken out, which an online decoder cannot do. So its
first layer is given an i-vector input, with weights that predict the mean from the i-vector. The
result decodes well with no training, and its words depend on the i-vectors as a real model's do.
"""

import shutil
import subprocess
from functools import cached_property
from pathlib import Path

import numpy as np
import pytest
import soundfile

from nnetbuild.data.corpus import read_corpus
from nnetbuild.io.atomic import write_lines
from nnetbuild.io.objects import writing_object
from nnetbuild.io.tables import read_entry, read_table
from nnetbuild.model_dir.directory import read_names
from nnetbuild.search.scoring import score
from nnetbuild.search.settings import ScoreSettings
from tests.support.commands import run_ok
from tests.support.ivectors import train_with_kaldi
from tests.support.kaldi import write_carpa
from tests.support.lookahead import make_lookahead_graph
from tests.support.paths import ROOT

MODEL_CONF = [
    "--min-active=200",
    "--max-active=3000",
    "--beam=10.0",
    "--lattice-beam=2.0",
    "--acoustic-scale=1.0",
    "--frame-subsampling-factor=3",
    "--endpoint.silence-phones=1:2:3:4:5",
    "--endpoint.rule2.min-trailing-silence=0.5",
    "--endpoint.rule3.min-trailing-silence=0.75",
    "--endpoint.rule4.min-trailing-silence=1.0",
]
OTHER_MACHINE = "/export/a11/egs/an4/s5/exp/chain/tdnn_online"
_EXTRACTOR_FILES = ("final.ie", "final.dubm", "final.mat", "global_cmvn.stats", "online_cmvn.conf")
_SPLICE_CONF = ["--left-context=3", "--right-context=3"]
_IVECTOR_PERIOD = 10
_SPLICED_FRAMES = 3


class Published:
    """Builds each directory when it is first asked for. Tests must not change them.

    v1            Vosk's flat layout, a static graph, i-vectors
    v2_static     Vosk's usual layout, a static graph, i-vectors and online CMVN
    v2_lookahead  The same layout, HCLr.fst and Gr.fst with no words.txt, i-vectors
    v2_rescore    A static graph, i-vectors, and rescore/ with a trigram
    v2_pitch      A static graph, i-vectors, and pitch features, which count for a little
    kaldi_online  What prepare_online_decoding.sh writes, with a graph/ added

    `data` has the feats.ark and utt2spk that the extractor and the new weights are estimated on.
    No conf file has dither, so that every decoder sees the same features.
    """

    def __init__(self, kaldi, an4, folder, data, num_gaussians=8, ivector_dim=20):
        self._kaldi = kaldi
        self._an4 = an4
        self._folder = folder
        self._data = data
        self._sizes = num_gaussians, ivector_dim

    @cached_property
    def v1(self):
        root = self._folder / "v1"
        self._copy_static_graph(root)
        _copy(self._an4 / "lang/phones/word_boundary.int", root / "word_boundary.int")
        _copy(self._plain_model, root / "final.mdl")
        _copy(self._an4 / "conf/mfcc_hires_test.conf", root / "mfcc.conf")
        self._copy_extractor(root / "ivector")
        write_lines(root / "ivector/splice.conf", _SPLICE_CONF)
        return root

    @cached_property
    def v2_static(self):
        root = self._vosk_directory("v2_static", self._model_with_ivectors(has_cmvn=True))
        _copy(self._extractor / "global_cmvn.stats", root / "am/global_cmvn.stats")
        self._copy_graph_folder(root / "graph")
        return root

    @cached_property
    def v2_lookahead(self):
        root = self._vosk_directory("v2_lookahead", self._plain_model)
        lang, tree = self._an4 / "lang", self._an4 / "chain/tree"
        make_lookahead_graph(self._kaldi, lang, tree, self._plain_model, root / "graph")
        return root

    @cached_property
    def v2_rescore(self):
        root = self._vosk_directory("v2_rescore", self._plain_model)
        self._copy_graph_folder(root / "graph")
        _copy(self._an4 / "lang/G.fst", root / "rescore/G.fst")
        trigram = self._folder / "work/trigram.arpa"
        run_ok("lm", self._an4 / "train/text", trigram, "--order=3")
        write_carpa(self._kaldi, trigram, self._an4 / "lang", trigram.with_name("G.carpa"))
        _copy(trigram.with_name("G.carpa"), root / "rescore/G.carpa")
        return root

    @cached_property
    def v2_pitch(self):
        root = self._vosk_directory("v2_pitch", self._model_with_ivectors(False, pitch_dim=3))
        write_lines(root / "conf/pitch.conf", ["--delta-pitch-noise-stddev=0"])
        self._copy_graph_folder(root / "graph")
        return root

    @cached_property
    def kaldi_online(self):
        root = self._folder / "kaldi_online"
        _copy(self._plain_model, root / "final.mdl")
        _copy(self._an4 / "chain/tree", root / "tree")
        _copy(self._an4 / "lang/phones.txt", root / "phones.txt")
        write_lines(root / "frame_subsampling_factor", ["3"])
        self._copy_graph_folder(root / "graph")
        self._copy_extractor(root / "ivector_extractor")
        _copy(self._extractor / "splice_opts", root / "ivector_extractor/splice_opts")
        _copy(self._an4 / "conf/mfcc_hires_test.conf", root / "conf/mfcc.conf")
        _copy(self._extractor / "online_cmvn.conf", root / "conf/online_cmvn.conf")
        write_lines(root / "conf/splice.conf", _SPLICE_CONF)
        write_online_confs(root, OTHER_MACHINE)
        return root

    def _vosk_directory(self, name, model):
        root = self._folder / name
        _copy(model, root / "am/final.mdl")
        features = (self._an4 / "conf/mfcc_hires_test.conf").read_text().split()
        write_lines(root / "conf/mfcc.conf", [*features, "--allow-downsample=true"])
        write_lines(root / "conf/model.conf", MODEL_CONF)
        self._copy_extractor(root / "ivector")
        write_lines(root / "ivector/splice.conf", _SPLICE_CONF)
        return root

    def _copy_extractor(self, folder):
        for name in _EXTRACTOR_FILES:
            _copy(self._extractor / name, folder / name)

    def _copy_static_graph(self, folder):
        for name in ("HCLG.fst", "words.txt"):
            _copy(self._an4 / "chain/graph" / name, folder / name)

    def _copy_graph_folder(self, folder):
        self._copy_static_graph(folder)
        _copy(self._an4 / "lang/phones/word_boundary.int", folder / "phones/word_boundary.int")

    @cached_property
    def _extractor(self):
        folder = self._folder / "work"
        folder.mkdir(parents=True, exist_ok=True)
        return train_with_kaldi(self._kaldi, self._data, folder, *self._sizes, num_rounds=2)

    @cached_property
    def _plain_model(self):
        return self._model_with_ivectors(has_cmvn=False)

    @cached_property
    def _ivectors(self):
        """Each utterance's online i-vectors, as a new speaker's."""
        work = self._extractor
        write_lines(work / "splice.conf", _SPLICE_CONF)
        keys = [line.split()[0] for line in (self._data / "utt2spk").read_text().splitlines()]
        write_lines(work / "alone", [f"{key} {key}" for key in keys])
        options = """--splice-config=splice.conf --cmvn-config=online_cmvn.conf --max-count=100
            --lda-matrix=final.mat --global-cmvn-stats=global_cmvn.stats --diag-ubm=final.dubm
            --ivector-extractor=final.ie"""
        tables = "ark:alone", f"ark:{self._data}/feats.ark", "ark:ivectors"
        self._kaldi("ivector-extract-online2", *options.split(), *tables, cwd=work)
        return dict(read_table(f"ark:{work}/ivectors"))

    def _excess_from_ivector(self, has_cmvn):
        """Return the affine map from an i-vector to what the input has beyond what it should."""
        work, table = self._extractor, f"ark:{self._data}/feats.ark"
        given = features = dict(read_table(table))
        if has_cmvn:
            self._kaldi("apply-cmvn-online", "global_cmvn.stats", table, "ark:online", cwd=work)
            given = dict(read_table(f"ark:{work}/online"))
        speakers = dict(map(str.split, (self._data / "utt2spk").read_text().splitlines()))
        means = {
            name: np.vstack([features[key] for key in features if speakers[key] == name]).mean(0)
            for name in set(speakers.values())
        }
        excess = [
            (given[key] - features[key] + means[speakers[key]])[::_IVECTOR_PERIOD]
            for key in self._ivectors
        ]
        ivectors = np.vstack(list(self._ivectors.values()))
        inputs = np.column_stack([ivectors, np.ones(len(ivectors))])
        return np.linalg.lstsq(inputs, np.vstack(excess), rcond=None)[0].T

    def _model_with_ivectors(self, has_cmvn, pitch_dim=0):
        work = self._extractor
        lda = read_entry(str(self._an4 / "chain/lda.mat"))
        weights, bias = lda[:, :-1], lda[:, -1]
        correction = -weights @ np.tile(self._excess_from_ivector(has_cmvn), (_SPLICED_FRAMES, 1))
        by_frame = weights.reshape(len(weights), _SPLICED_FRAMES, -1)
        for_pitch = np.random.default_rng(0).normal(0, 0.03, (*by_frame.shape[:2], pitch_dim))
        weights = np.dstack([by_frame, for_pitch]).reshape(len(weights), -1)
        with writing_object(work / "lda.mat") as writer:
            writer.matrix(np.column_stack([weights, correction[:, :-1], bias + correction[:, -1]]))
        spliced = "Offset(input, -1), input, Offset(input, 1), ReplaceIndex(ivector, t, 0)"
        config = [
            f"input-node name=input dim={by_frame.shape[2] + pitch_dim}",
            f"input-node name=ivector dim={self._sizes[1]}",
            "component name=lda type=FixedAffineComponent matrix=lda.mat",
            f"component-node name=lda component=lda input=Append({spliced})",
        ]
        write_lines(work / "ivector.config", config)
        model = work / f"{'cmvn' if has_cmvn else 'plain'}{pitch_dim}.mdl"
        original = self._an4 / "chain/final.mdl"
        self._kaldi("nnet3-am-copy", "--nnet-config=ivector.config", original, model, cwd=work)
        return model


def write_online_confs(root, as_if_at):
    """Write the two files of a Kaldi online directory that hold paths."""
    conf, extractor = f"{as_if_at}/conf", f"{as_if_at}/ivector_extractor"
    online = [
        "--feature-type=mfcc",
        f"--mfcc-config={conf}/mfcc.conf",
        f"--ivector-extraction-config={conf}/ivector_extractor.conf",
        "--endpoint.silence-phones=1:2:3:4:5",
    ]
    write_lines(root / "conf/online.conf", online)
    extraction = [
        f"--splice-config={conf}/splice.conf",
        f"--cmvn-config={conf}/online_cmvn.conf",
        f"--lda-matrix={extractor}/final.mat",
        f"--global-cmvn-stats={extractor}/global_cmvn.stats",
        f"--diag-ubm={extractor}/final.dubm",
        f"--ivector-extractor={extractor}/final.ie",
        "--num-gselect=5",
        "--min-post=0.025",
        "--posterior-scale=0.1",
        "--max-remembered-frames=1000",
        "--max-count=100",
        "--ivector-period=10",
    ]
    write_lines(root / "conf/ivector_extractor.conf", extraction)


def _copy(source, target):
    target.parent.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(source, target)


def kaldi_online_words(kaldi, online_conf, model, graph, recordings, scratch, *options):
    """Return the words that Kaldi's online decoder finds in each audio file, as a new speaker's."""
    keys = [f"u{number:04}" for number in range(len(recordings))]
    for key, path in zip(keys, recordings, strict=True):
        soundfile.write(scratch / f"{key}.wav", *soundfile.read(path, dtype="int16"))
    write_lines(scratch / "wav.scp", [f"{key} {key}.wav" for key in keys])
    write_lines(scratch / "spk2utt", [f"{key} {key}" for key in keys])
    decoder = "online2-wav-nnet3-latgen-faster", f"--config={online_conf}", *options
    kaldi(*decoder, model, graph / "HCLG.fst", "ark:spk2utt", "scp:wav.scp", "ark:lat", cwd=scratch)
    names = read_names(graph / "words.txt")
    paths = kaldi("lattice-best-path", "ark:lat", "ark,t:-", cwd=scratch).splitlines()
    return [[names[int(number)] for number in path.split()[1:]] for path in paths]


def share_of_same_words(references, hypotheses):
    """Return the share of the references' words that the hypotheses have too, with O as OH."""
    as_tables = (dict(enumerate(each)) for each in (references, hypotheses))
    result = score(*as_tables, ScoreSettings(same_words=("O=OH",)))
    return 1 - result.errors / result.words


@pytest.fixture(scope="session")
def published(kaldi, an4, tmp_path_factory):
    """A `Published`. Its statistics come from AN4's test set, so it shows no accuracy."""
    return Published(kaldi, an4, tmp_path_factory.mktemp("published"), an4 / "test_hires")


@pytest.fixture(scope="session")
def an4_test(shared, tmp_path_factory):
    """The data directory of AN4's test audio."""
    folder = tmp_path_factory.mktemp("an4")
    script = ROOT / "recipes/an4/local/prepare_data.sh"
    subprocess.run([script, shared / "data/an4", folder], check=True)
    return folder / "test"


def recordings_in(data):
    """Return each utterance's audio file, by its id."""
    return {each.id: Path(each.audio.source) for each in read_corpus(data).utterances}
