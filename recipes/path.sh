# shellcheck shell=bash
# Source this to put nnetbuild on the PATH. Unless it is there already, it is installed in .venv.

NNETBUILD_ROOT=$(cd "$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")/.." && pwd)

# Usage: nnetbuild_venv [EXTRAS]. Makes and activates .venv, installing only after a change.
nnetbuild_venv() {
  local venv=$NNETBUILD_ROOT/.venv extras=${1:-all} wanted
  wanted=$(cat "$NNETBUILD_ROOT/pyproject.toml" "$NNETBUILD_ROOT/constraints.txt" | cksum)
  if [ "$(cat "$venv/.installed-$extras" 2>/dev/null)" != "$wanted $venv" ]; then
    echo "Installing nnetbuild in $venv" >&2
    if ! "${PYTHON:-python3}" -I -c 'import sys; sys.exit(sys.version_info < (3, 11))'; then
      echo "nnetbuild needs Python 3.11 or later; set PYTHON to such an interpreter" >&2
      return 2
    fi
    # A working one keeps its interpreter: another's would not find the packages that it has.
    { "$venv/bin/python" -P -m pip --version >/dev/null 2>&1 || "${PYTHON:-python3}" -P -m venv --clear "$venv"; } &&
      "$venv/bin/python" -P -m pip install --quiet --constraint "$NNETBUILD_ROOT/constraints.txt" \
        --editable "${NNETBUILD_ROOT}[$extras]" >&2 || return 1
    echo "$wanted $venv" >"$venv/.installed-$extras"
  fi
  export PATH=$venv/bin:$PATH
}

command -v nnetbuild >/dev/null || nnetbuild_venv "${NNETBUILD_EXTRAS:-all}"
