#!/usr/bin/env bash
# Sets up .venv with what the tests need, and runs them. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

NNETBUILD_EXTRAS="test"
. recipes/path.sh
nnetbuild_venv test
exec python -m pytest --numprocesses=auto --maxprocesses=4 --dist=loadgroup "$@"
