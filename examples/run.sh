#!/bin/sh
# Sets everything up, runs the example batch, and shows its answers. Further arguments go to `warmbatch run`.
set -eu
cd "$(dirname "$0")/.."
./setup.sh worker
mkdir -p out
.venv/bin/warmbatch run examples/batch.jsonl -o out/results.jsonl "$@"
.venv/bin/python examples/show_answers.py out/results.jsonl
