#!/bin/sh
# Sets everything up and runs the tests. Arguments go to pytest: `-m "not slow"` is the quick subset.
set -eu
cd "$(dirname "$0")/.."
./setup.sh worker,dev

# The S3 tests start a real server. Without one they are skipped, and say so.
if [ ! -x .venv/servers/bin/minio ] && ! command -v minio >/dev/null; then
    if conda=$(command -v micromamba || command -v mamba || command -v conda); then
        "$conda" create --yes --quiet --prefix "$PWD/.venv/servers" \
            --override-channels --channel conda-forge minio-server=2025.01.20.14.49.07 ||
            echo "MinIO could not be installed from conda-forge." >&2
    else
        echo "The S3 tests need minio, or micromamba to install it, on the PATH." >&2
    fi
fi
exec .venv/bin/python -m pytest "$@"
