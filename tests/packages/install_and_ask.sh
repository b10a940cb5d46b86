#!/usr/bin/env bash
# Installs hotops outside the checkout, and fails unless that copy answers a prompt with a read-only
# home and nothing on the PATH.
# Usage: install_and_ask.sh PYTHON MODEL PIP_ARGUMENT...
set -euo pipefail
python=$(realpath --no-symlinks "$1") model=$2

scratch=$(mktemp --directory)
trap 'rm -rf "$scratch"' EXIT
"$python" -m pip install --quiet --target "$scratch/site" "${@:3}"
mkdir --mode 555 "$scratch/home"
cd "$scratch"

# The model stays in the real home's cache.
export HF_HOME=${HF_HOME:-${XDG_CACHE_HOME:-$HOME/.cache}/huggingface}
bare() { HOME=$scratch/home PATH='' PYTHONPATH=$scratch/site "$@"; }

found=$(bare "$python" -c 'import importlib.util as u; print(u.find_spec("hotops").origin)')
[[ $found == "$scratch"/* ]] || { echo "Python finds another hotops: $found" >&2; exit 1; }
answer=$(bare site/bin/hotops generate "$model" "What is the capital of France?" \
  --temperature 0 --max-new-tokens 8)
echo "$answer"
[[ $answer == *Paris* ]]
