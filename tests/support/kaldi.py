"""Comparing with Kaldi's programs."""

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
