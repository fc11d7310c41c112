#!/usr/bin/env bash
set -euo pipefail
here=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)

usage="usage: $0 [--corpus DIR] [--model NAME] [--dir WORK] [--seed N] [--stage S] [--stop-stage S]
Trains and scores a recogniser on CMU's AN4. Other options go to 'nnetbuild run'.
  --corpus DIR  AN4's etc/ and wav/. Without it, AN4 is downloaded from --url into downloads/
  --model NAME  a recipe in conf/an4; the default is tdnn_3dcnn
  --dir WORK    the default is exp/an4/NAME"
options="corpus model dir url"
corpus=
model=tdnn_3dcnn
dir=
url=https://github.com/cmusphinx/an4/archive/refs/heads/main.tar.gz
. "$here/../parse_options.sh"

recipe=$here/../../conf/an4/$model.yaml
if [ ! -f "$recipe" ]; then
  models=$(cd "$here/../../conf/an4" && echo *.yaml)
  echo "$0: there is no model '$model'; expected one of: ${models//.yaml/}" >&2
  exit 2
fi
. "$here/path.sh"

dir=${dir:-exp/an4/$model}
if [ -z "$corpus" ]; then
  corpus=downloads/an4
  "$here/local/download.sh" "$url" "$corpus"
fi
"$here/local/prepare_data.sh" "$corpus" "$dir/corpus"
exec nnetbuild run "$recipe" --dir "$dir" ${passed_on[@]+"${passed_on[@]}"}
