#!/usr/bin/env bash
set -euo pipefail
here=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)

usage="usage: $0 --train DATA --test DATA --lexicon FILE [--lm ARPA] --dir WORK
Trains and scores a recogniser on your own corpus. Other options go to 'nnetbuild run'.
  --train, --test  Kaldi data directories, JSON Lines manifests or shard sets
  --lexicon FILE   'word phone ...' lines, such as CMUdict
  --lm ARPA        without it, a trigram is estimated from the training transcripts"
options="train test lexicon lm dir"
train='' test='' lexicon='' lm='' dir=''
. "$here/../parse_options.sh"
for name in train test lexicon dir; do
  if [ -z "${!name}" ]; then
    printf '%s: give --%s\n%s\n' "$0" "$name" "$usage" >&2
    exit 2
  fi
done
. "$here/path.sh"

nnetbuild prepare --train "$train" --test "$test" --lexicon "$lexicon" ${lm:+--lm "$lm"} --dir "$dir"
exec nnetbuild run "$dir/prepared/recipe.yaml" --dir "$dir" ${passed_on[@]+"${passed_on[@]}"}
