#!/usr/bin/env bash
# Installs SeaweedFS in .store: the S3-compatible server that the tests start on loopback.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

if [ ! -x .store/bin/weed ]; then
  micromamba create --yes --quiet --prefix "$PWD/.store" --channel conda-forge seaweedfs=4.18
fi
