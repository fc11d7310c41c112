#!/usr/bin/env bash
set -euo pipefail
here=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)

usage="usage: $0 --train DATA [--test DATA] [--lexicon FILE] [--lm ARPA] [--language en] --dir WORK
Trains and scores a recogniser on your own corpus. Other options go to 'nnetbuild run'.
  --train DATA       a data directory, manifest, table or shard set, or audio with transcripts beside it
  --test DATA        without it, a tenth of the speakers are held out
  --lexicon FILE     'word phone ...' lines, such as CMUdict; without it, letters are the units
  --lm ARPA          without it, a trigram is estimated from the training transcripts
  --text FILE        more sentences for that trigram
  --model MODEL_DIR  cuts long recordings; without it, a model of the short ones does
  --language CODE    the language in which numbers are spelled out
  --normalize false  take the text's case, punctuation and numbers as they are written"
options="train test lexicon lm text model language normalize dir"
train='' test='' lexicon='' lm='' text='' model='' language='' normalize='' dir=''
. "$here/../parse_options.sh"
for name in train dir; do
  if [ -z "${!name}" ]; then
    printf '%s: give --%s\n%s\n' "$0" "$name" "$usage" >&2
    exit 2
  fi
done
. "$here/path.sh"

nnetbuild prepare --train "$train" ${test:+--test "$test"} ${lexicon:+--lexicon "$lexicon"} \
  ${lm:+--lm "$lm"} ${text:+--text "$text"} ${language:+--language "$language"} \
  ${model:+--model "$model"} ${normalize:+--normalize="$normalize"} --dir "$dir"
exec nnetbuild run "$dir/prepared/recipe.yaml" --dir "$dir" ${passed_on[@]+"${passed_on[@]}"}
