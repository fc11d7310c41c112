#!/usr/bin/env bash
set -euo pipefail
here=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)

usage="usage: $0 [--dir WORK] [--stage S] [--seed N] [other options of 'nnetbuild demo']
Trains and scores a recogniser on the synthetic digits in the package. WORK is exp/demo."
options="dir"
dir=exp/demo
. "$here/../parse_options.sh"
. "$here/path.sh"

exec nnetbuild demo --dir "$dir" ${passed_on[@]+"${passed_on[@]}"}
