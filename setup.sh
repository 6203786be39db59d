#!/bin/sh
# Makes .venv/ with the pinned dependencies, or brings it up to date. The examples and `tests/run.sh` call it.
# Usage: setup.sh EXTRAS [servers] [browser] [cluster] [gaudi] [gptq] [triton] [lowest], where EXTRAS is worker or
# worker,dev. PYTHON chooses the interpreter.
set -eu
cd "$(dirname "$0")"

extras=${1:-worker}
asked=$*
stamp=".venv/installed-$extras"
wanted=$({ pwd; cat pyproject.toml constraints.txt docker/gaudi-constraints.txt; } | cksum)

make_environment() {
    for python in ${PYTHON:-python3 python3.13 python3.12 python3.11} ""; do
        [ -n "$python" ] || { echo "warmbatch needs Python 3.11 or newer; install it, or set PYTHON." >&2; exit 2; }
        "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null && break
    done
    "$python" -m venv .venv
}

install_packages() {
    [ "$(cat "$stamp" 2>/dev/null)" = "$wanted" ] && return
    echo "Installing warmbatch[$extras] into .venv/ ..." >&2
    # torch goes first and alone, so that pip takes a CPU build wherever one is on offer.
    .venv/bin/python -m pip install --quiet "$(grep '^torch==' constraints.txt)"
    .venv/bin/python -m pip install --quiet --constraint constraints.txt --editable ".[$extras]"
    echo "$wanted" >"$stamp"
}

# from_conda FOLDER PACKAGE...
from_conda() {
    conda=$(command -v micromamba || command -v mamba || command -v conda) || return
    folder=$1 && shift
    rm -rf "$folder"
    "$conda" create --yes --quiet --prefix "$PWD/$folder" --override-channels --channel conda-forge "$@"
}

# Valkey, which is a Redis, and MinIO, an S3 server. Those on the PATH will do.
install_servers() {
    PATH="$PWD/.venv/servers/bin:$PATH"
    { command -v valkey-server || command -v redis-server; } >/dev/null && command -v minio >/dev/null && return
    from_conda .venv/servers minio-server=2025.01.20.14.49.07 valkey-server=9.1.0 ||
        echo "The fleet needs valkey-server or redis-server, and minio, on the PATH; or micromamba to install them." >&2
}

# For the status page's tests. It needs many system libraries, so only where we may install packages.
install_browser() {
    { command -v chromium || command -v chromium-browser || command -v google-chrome; } >/dev/null && return
    { [ "$(id -u)" = 0 ] && apt-get -qq update &&
        DEBIAN_FRONTEND=noninteractive apt-get -qq install --no-install-recommends chromium >/dev/null; } ||
        echo "The status page's tests need chromium or google-chrome on the PATH." >&2
}

# What checks the chart and the images.
install_cluster() {
    [ -x .venv/cluster/bin/helm ] ||
        from_conda .venv/cluster kubernetes-helm=4.2.0 kubernetes-server=1.34.3 etcd=3.4.16 actionlint=1.7.12 \
            docker-compose=5.5.1 ||
        echo "The chart's tests need helm, kube-apiserver and etcd on the PATH; or micromamba to install them." >&2
    command -v promtool >/dev/null || [ -x .venv/cluster/bin/promtool ] || (unpack_promtool) ||
        echo "The alerts' tests need promtool on the PATH." >&2
}

# conda-forge's Prometheus lacks it. Debian's package is only unpacked, which needs no rights.
unpack_promtool() {
    command -v apt-get >/dev/null && mkdir -p .venv/cluster/bin .venv/cluster/apt/partial || return
    cd .venv/cluster/apt || return
    set -- -qq -o Dir::State::lists="$PWD" -o Dir::Cache="$PWD" -o APT::Sandbox::User="$(id -un)"
    apt-get "$@" update || return
    apt-get "$@" download promtool 2>/dev/null || apt-get "$@" download prometheus || return
    dpkg --extract ./*.deb files && mv files/usr/bin/promtool ../bin/ && cd .. && rm -rf apt
}

# optimum-habana pins transformers 4.55, so it has an environment of its own.
install_gaudi() {
    [ "$(cat .venv/gaudi/installed 2>/dev/null)" = "$wanted" ] && return
    echo "Installing warmbatch[gaudi] into .venv/gaudi/ ..." >&2
    .venv/bin/python -m venv .venv/gaudi
    .venv/gaudi/bin/python -m pip install --quiet "$(grep '^torch==' constraints.txt)"
    .venv/gaudi/bin/python -m pip install --quiet --constraint docker/gaudi-constraints.txt --editable ".[gaudi,peft,quantized]" \
        $(grep -E '^(deepspeed|hypothesis|jsonschema|numpy|openai|pytest|scipy|torchao)==' constraints.txt)
    echo "$wanted" >.venv/gaudi/installed
}

# The oldest release of each dependency that pyproject.toml allows. It has no torch, which keeps it small.
install_lowest() {
    [ "$(cat .venv/lowest/installed 2>/dev/null)" = "$wanted" ] && return
    echo "Installing the lowest versions into .venv/lowest/ ..." >&2
    .venv/bin/python -m venv --clear .venv/lowest
    .venv/lowest/bin/python tests/lowest_versions.py >.venv/lowest/constraints.txt
    .venv/lowest/bin/python -m pip install --quiet --constraint .venv/lowest/constraints.txt --editable ".[excel,hub]" \
        hypothesis openai pytest trustme
    ln -s ../servers .venv/lowest/servers # The tests look for them in their own environment.
    echo "$wanted" >.venv/lowest/installed
}

# install_layer NAME REQUIREMENT... makes an environment that sees the main one's packages, and adds some of its own.
install_layer() {
    layer=.venv/$1 && shift
    [ "$(cat "$layer/installed" 2>/dev/null)" = "$wanted" ] && return
    echo "Installing $1 into $layer/ ..." >&2
    .venv/bin/python -m venv "$layer"
    packages='import sysconfig; print(sysconfig.get_path("purelib"))'
    echo "import site; site.addsitedir(r'''$(.venv/bin/python -c "$packages")''')" \
        >"$("$layer/bin/python" -c "$packages")/main.pth"
    "$layer/bin/python" -m pip install --quiet "$@"
    echo "$wanted" >"$layer/installed"
}

# GPTQModel pins another NumPy.
install_gptq() {
    install_layer gptq gptqmodel==7.6.0 optimum==2.3.0 $(grep -E '^(torch|transformers)==' constraints.txt)
}

# Other libraries take Triton for a sign of a GPU, so it stays out of the main environment. It exists only for Linux.
install_triton() {
    [ "$(uname)" != Linux ] || install_layer triton triton==3.7.1
}

# install_asked PART...
install_asked() {
    for part; do
        case " packages $asked " in *" $part "*) "install_$part" ;; esac
    done
}

[ -x .venv/bin/pip ] || make_environment
install_asked servers browser cluster gaudi &
install_asked packages gptq triton lowest
wait $!
