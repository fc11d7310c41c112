#!/usr/bin/env bash
set -euo pipefail
here=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)

usage="usage: $0 [--corpus DIR] [--dir WORK] [--seed N] [--stage S] [--stop-stage S]
Trains and scores a recogniser on Mini LibriSpeech. Other options go to 'nnetbuild run'.
  --corpus DIR  has LibriSpeech/train-clean-5, LibriSpeech/dev-clean-2, librispeech-lexicon.txt,
                lm_tgsmall.arpa.gz and lm_tglarge.arpa.gz. Without it, they are downloaded
                from OpenSLR, at --url, into downloads/ (1.2 GB)
  --dir WORK    the default is exp/mini_librispeech"
options="corpus dir url"
corpus=
dir=exp/mini_librispeech
url=
. "$here/../parse_options.sh"

if [ -z "$corpus" ]; then
  corpus=downloads/mini_librispeech
  "$here/local/download.sh" "${url:-https://www.openslr.org/resources}" "$corpus"
elif [ -n "$url" ]; then
  echo "$0: nothing is downloaded with --corpus, so --url does not apply" >&2
  exit 2
fi
for name in LibriSpeech/{train-clean-5,dev-clean-2} librispeech-lexicon.txt lm_tg{small,large}.arpa.gz; do
  if [ ! -e "$corpus/$name" ]; then
    echo "$corpus: there is no $name; see --help for what --corpus must hold" >&2
    exit 2
  fi
done
. "$here/path.sh"

# The recipe finds the corpus through this link, so 'nnetbuild run' and 'submit' can go on from here.
corpus=$(cd "$corpus" && pwd -P)
link=$dir/corpus
if [ -L "$link" ] || [ ! -e "$link" ]; then
  mkdir -p -- "$dir"
  ln -sfn -- "$corpus" "$link"
elif [ ! "$link" -ef "$corpus" ]; then
  echo "$link: this is not the corpus, which would be linked here; choose another --dir" >&2
  exit 2
fi
exec nnetbuild run "$here/../../conf/mini_librispeech/cnn_tdnnf.yaml" --dir "$dir" ${passed_on[@]+"${passed_on[@]}"}
