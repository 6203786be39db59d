#!/bin/sh
# Makes a dataset in out/ from examples/recipes/NAME.yaml.
# Usage: recipe.sh [questions|arithmetic|self-consistency] [FLAG...]
set -eu
cd "$(dirname "$0")/.."
[ -n "${WARMBATCH:-}" ] || ./setup.sh worker
name=${1:-questions}
[ $# -eq 0 ] || shift
mkdir -p out
"${WARMBATCH:-.venv/bin/warmbatch}" recipe run "examples/recipes/$name.yaml" -o "out/$name" "$@"
