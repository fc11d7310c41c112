"""Comparing with Kaldi's programs."""

from nnetbuild.data.corpus import read_transcripts
from nnetbuild.io.text import read_symbols


def kaldi_decodes(kaldi, folder, model, graph, data, scale, subsampling=1):
    tables = f"'--utt2spk=ark:{data}/utt2spk' 'ark:{data}/cmvn.ark' 'ark:{data}/feats.ark'"
    kaldi(
        *("nnet3-latgen-faster", f"--acoustic-scale={scale}", "--beam=15", "--allow-partial=true"),
        *(f"--frame-subsampling-factor={subsampling}", "--lattice-beam=1"),
        *(model, graph / "HCLG.fst", f"ark:apply-cmvn {tables} ark:- |"),
        *("ark:/dev/null", f"ark,t:{folder}/words"),
    )
    names = {str(number): word for word, number in read_symbols(graph / "words.txt").items()}
    return {k: tuple(names[n] for n in v) for k, v in read_transcripts(folder / "words").items()}
