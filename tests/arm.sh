#!/bin/sh
# Runs the kernels' tests for Arm under QEMU, on a Debian 12 host. It takes many minutes, so CI leaves it out.
# Usage: tests/arm.sh [CPU [PYTEST ARGUMENTS]]. neoverse-n1 is Graviton 2, and cortex-a72 has no dot products.
set -eu
cd "$(dirname "$0")/.."
home=$PWD/.venv/arm
cpu=${1:-neoverse-n1}
[ $# -gt 0 ] && shift
[ $# -gt 0 ] || set -- tests/engines/test_kernels.py tests/engines/test_paged_attention.py tests/engines/test_invariance.py \
    -k "kernels or paged or llama-wide or gpt2"

# unpack ARCHITECTURE PACKAGE...: the packages and what they need, without installing them.
unpack() {
    folder=$home/$1
    mkdir -p "$folder/apt/lists/partial" "$folder/apt/archives/partial" && : >"$folder/apt/status"
    apt="apt-get -qq -o APT::Architecture=$1 -o APT::Architectures=$1 -o APT::Sandbox::User=$(id -un) -o Debug::NoLocking=1
        -o Dir::State::lists=$folder/apt/lists -o Dir::State::status=$folder/apt/status -o Dir::Cache=$folder/apt"
    shift
    $apt update
    $apt install --download-only --no-install-recommends "$@"
    for package in "$folder"/apt/archives/*.deb; do dpkg --extract "$package" "$folder"; done
}

if [ ! -e "$home/installed" ]; then
    ./setup.sh worker,dev
    unpack "$(dpkg --print-architecture)" qemu-user-static
    unpack arm64 python3.11 libstdc++6 libgomp1
    # Later releases of torch for Arm bring CUDA's libraries.
    grep -v '^torch' constraints.txt >"$home/constraints.txt"
    .venv/bin/python -m pip install --quiet --target "$home/packages" --only-binary :all: --python-version 3.11 \
        --platform manylinux_2_31_aarch64 --platform manylinux_2_28_aarch64 --platform manylinux_2_27_aarch64 \
        --platform manylinux2014_aarch64 --constraint "$home/constraints.txt" \
        torch==2.9.1 async-timeout peft pytest hypothesis ".[worker]"
    touch "$home/installed"
fi
PYTHONPATH=$PWD/tasks:$PWD/worker:$home/packages exec "$home/$(dpkg --print-architecture)/usr/bin/qemu-aarch64-static" \
    -cpu "$cpu" -L "$home/arm64" "$home/arm64/usr/bin/python3.11" -m pytest -q -o faulthandler_timeout=0 "$@"
