#!/usr/bin/env bash
# Usage: download.sh URL DIR. Fetches what DIR still lacks of OpenSLR 31 and 11, each part whole.
set -euo pipefail
url=$1
corpus=$2

mkdir -p "$corpus/LibriSpeech"
partial=$(mktemp -d "$corpus/partial.XXXXXX")
trap 'rm -rf "$partial"' EXIT

# Usage: fetch RESOURCE NAME. An archive holds NAME, and any other resource is saved as NAME.
fetch() {
  local from=$url/$1 name=$2
  [ -e "$corpus/$name" ] && return
  echo "Downloading $from" >&2
  if ! curl --fail --location --silent --show-error --output "$partial/download" "$from"; then
    echo "$from: the download failed; get the corpus yourself, and give --corpus DIR" >&2
    exit 1
  fi
  if [[ $from == *.tar.gz ]]; then
    tar -xzf "$partial/download" -C "$partial"
    mv "$partial/$name" "$corpus/$name"
  else
    mv "$partial/download" "$corpus/$name"
  fi
}

fetch 31/train-clean-5.tar.gz LibriSpeech/train-clean-5
fetch 31/dev-clean-2.tar.gz LibriSpeech/dev-clean-2
fetch 11/librispeech-lexicon.txt librispeech-lexicon.txt
fetch 11/3-gram.pruned.3e-7.arpa.gz lm_tgsmall.arpa.gz
fetch 11/3-gram.arpa.gz lm_tglarge.arpa.gz
