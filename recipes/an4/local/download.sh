#!/usr/bin/env bash
# Usage: download.sh URL DIR. Unpacks AN4 as DIR, unless it is there already.
set -euo pipefail
url=$1
corpus=$2

[ -d "$corpus/etc" ] && exit 0
if [ -e "$corpus" ]; then
  echo "$corpus: this is not AN4, which would be downloaded here; move it" >&2
  exit 2
fi
mkdir -p "$(dirname "$corpus")"
partial=$(mktemp -d "$corpus.partial.XXXXXX")
trap 'rm -rf "$partial"' EXIT
echo "Downloading AN4 from $url" >&2
if ! curl --fail --location --silent --show-error "$url" | tar -xz --strip-components=1 -C "$partial"; then
  echo "$url: the download failed; get AN4 yourself, and give --corpus DIR" >&2
  exit 1
fi
mv "$partial" "$corpus"
