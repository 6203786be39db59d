#!/bin/sh
# Sets everything up and starts a trial fleet on loopback. Further arguments go to `warmbatch up`.
set -eu
cd "$(dirname "$0")/.."
./setup.sh worker servers
exec .venv/bin/warmbatch up --s3 "$@"
