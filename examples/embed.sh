#!/bin/sh
# Embeds examples/tickets.csv into Parquet. Further arguments go to `warmbatch run`.
set -eu
cd "$(dirname "$0")/.."
[ -n "${WARMBATCH:-}" ] || ./setup.sh worker
mkdir -p out
"${WARMBATCH:-.venv/bin/warmbatch}" run examples/tickets.csv -o out/vectors.parquet \
    --model sentence-transformers/all-MiniLM-L6-v2 --embed text "$@"
