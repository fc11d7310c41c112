# shellcheck shell=bash
# Source this after setting defaults and `usage`, as with Kaldi's script of the same name.
# --name value and --name=value set the variables listed in `options`. Every other argument is
# left in the array `passed_on`, for nnetbuild to use or refuse.

passed_on=()
while [ $# -gt 0 ]; do
  name=${1%%=*}
  variable=${name#--}
  variable=${variable//-/_}
  if [ "$1" = -h ] || [ "$1" = --help ]; then
    echo "${usage:?}"
    exit 0
  elif [[ $name != --* || " ${options:?} " != *" $variable "* ]]; then
    passed_on+=("$1")
  elif [ "$name" != "$1" ]; then
    printf -v "$variable" %s "${1#*=}"
  elif [ $# -ge 2 ]; then
    printf -v "$variable" %s "$2"
    shift
  else
    echo "$0: $1 needs a value" >&2
    exit 2
  fi
  shift
done
