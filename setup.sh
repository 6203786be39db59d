#!/bin/sh
# Makes .venv/ with the pinned dependencies, or brings it up to date. The examples and `tests/run.sh` call it.
# Usage: setup.sh EXTRAS [servers] [gaudi] [gptq], where EXTRAS is worker or worker,dev. PYTHON chooses the interpreter.
set -eu
cd "$(dirname "$0")"

extras=${1:-worker}
stamp=".venv/installed-$extras"
wanted=$({ pwd; cat pyproject.toml constraints.txt; } | cksum)

install_packages() {
    if [ ! -x .venv/bin/pip ]; then
        for python in ${PYTHON:-python3 python3.13 python3.12 python3.11} ""; do
            [ -n "$python" ] || { echo "warmbatch needs Python 3.11 or newer; install it, or set PYTHON." >&2; exit 2; }
            "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null && break
        done
        "$python" -m venv .venv
    fi
    echo "Installing warmbatch[$extras] into .venv/ ..." >&2
    # torch goes first and alone, so that pip takes a CPU build wherever one is on offer.
    .venv/bin/python -m pip install --quiet "$(grep '^torch==' constraints.txt)"
    .venv/bin/python -m pip install --quiet --constraint constraints.txt --editable ".[$extras]"
    echo "$wanted" >"$stamp"
}

# Valkey, which is a Redis, and MinIO, an S3 server. Those on the PATH will do.
install_servers() {
    PATH="$PWD/.venv/servers/bin:$PATH"
    { command -v valkey-server || command -v redis-server; } >/dev/null && command -v minio >/dev/null && return
    if conda=$(command -v micromamba || command -v mamba || command -v conda); then
        rm -rf .venv/servers
        "$conda" create --yes --quiet --prefix "$PWD/.venv/servers" --override-channels --channel conda-forge \
            minio-server=2025.01.20.14.49.07 valkey-server=9.1.0 ||
            echo "Valkey and MinIO could not be installed from conda-forge." >&2
    else
        echo "The fleet needs valkey-server or redis-server, and minio, on the PATH; or micromamba to install them." >&2
    fi
}

# optimum-habana pins transformers 4.55, so it has an environment of its own.
install_gaudi() {
    [ "$(cat .venv/gaudi/installed 2>/dev/null)" = "$wanted" ] && return
    echo "Installing warmbatch[gaudi] into .venv/gaudi/ ..." >&2
    .venv/bin/python -m venv .venv/gaudi
    .venv/gaudi/bin/python -m pip install --quiet "$(grep '^torch==' constraints.txt)"
    .venv/gaudi/bin/python -m pip install --quiet --editable ".[gaudi]" transformers==4.55.4 'huggingface-hub<1' \
        $(grep -E '^(deepspeed|hypothesis|neural_compressor_pt|numba|numpy|peft|pytest|scipy|torchao)==' constraints.txt)
    echo "$wanted" >.venv/gaudi/installed
}

# GPTQModel pins another NumPy, so it lies in a layer over the main environment.
install_gptq() {
    [ "$(cat .venv/gptq/installed 2>/dev/null)" = "$wanted" ] && return
    echo "Installing GPTQModel into .venv/gptq/ ..." >&2
    .venv/bin/python -m venv .venv/gptq
    packages='import sysconfig; print(sysconfig.get_path("purelib"))'
    echo "import site; site.addsitedir(r'''$(.venv/bin/python -c "$packages")''')" \
        >"$(.venv/gptq/bin/python -c "$packages")/main.pth"
    .venv/gptq/bin/python -m pip install --quiet gptqmodel==7.6.0 optimum==2.3.0 \
        $(grep -E '^(torch|transformers)==' constraints.txt)
    echo "$wanted" >.venv/gptq/installed
}

[ "$(cat "$stamp" 2>/dev/null)" = "$wanted" ] || install_packages
case " $* " in *" servers "*) install_servers ;; esac
case " $* " in *" gaudi "*) install_gaudi ;; esac
case " $* " in *" gptq "*) install_gptq ;; esac
