#!/usr/bin/env bash
# Sets up .venv with what the tests need, and runs them. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

NNETBUILD_EXTRAS=test${CI:+,lint} # .ci/run has installed the linters too.
. recipes/path.sh
nnetbuild_venv "$NNETBUILD_EXTRAS"
exec python -m pytest --numprocesses=auto --maxprocesses=4 --dist=loadgroup "$@"
