"""Comparing with Kaldi's programs."""

import re

from nnetbuild.data.corpus import read_transcripts
from nnetbuild.io.text import read_symbols


def kaldi_decodes(kaldi, folder, model, graph, data, scale, subsampling=1):
    """Return the words that Kaldi finds in each utterance of `data`/feats.ark.

    `kaldi` is the fixture, `folder` is for scratch files, and `scale` is the acoustic scale.
    """
    tables = f"'--utt2spk=ark:{data}/utt2spk' 'ark:{data}/cmvn.ark' 'ark:{data}/feats.ark'"
    kaldi(
        "nnet3-latgen-faster",
        f"--acoustic-scale={scale}",
        f"--frame-subsampling-factor={subsampling}",
        "--beam=15",
        "--lattice-beam=1",
        "--allow-partial=true",
        model,
        graph / "HCLG.fst",
        f"ark:apply-cmvn {tables} ark:- |",
        "ark:/dev/null",
        f"ark,t:{folder}/words",
    )
    word_of = {str(number): word for word, number in read_symbols(graph / "words.txt").items()}
    return {
        utterance: tuple(word_of[number] for number in numbers)
        for utterance, numbers in read_transcripts(folder / "words").items()
    }


def write_carpa(kaldi, arpa, lang, path):
    """Do as Kaldi's build_const_arpa_lm.sh does."""
    ids = read_symbols(lang / "words.txt")
    text = re.sub(
        r"(?m)^(\S+\t)([^\t\n]+)",
        lambda ngram: ngram[1] + " ".join(str(ids[word]) for word in ngram[2].split()),
        arpa.read_text(),
    )
    path.with_suffix(".int").write_text(text)
    symbols = f"--bos-symbol={ids['<s>']}", f"--eos-symbol={ids['</s>']}"
    kaldi("arpa-to-const-arpa", *symbols, path.with_suffix(".int"), path)
