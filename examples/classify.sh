#!/bin/sh
# Classifies examples/tickets.csv into a JSON schema. Further arguments go to `warmbatch run`.
set -eu
cd "$(dirname "$0")/.."
[ -n "${WARMBATCH:-}" ] || ./setup.sh worker
mkdir -p out
"${WARMBATCH:-.venv/bin/warmbatch}" run examples/tickets.csv -o out/topics.csv \
    --model HuggingFaceTB/SmolLM2-135M-Instruct --json-schema examples/ticket.schema.json \
    --prompt 'A customer wrote: "{{ text }}" Is the topic payment, software or delivery, and is it urgent?' "$@"
cat out/topics.csv
