name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  tests:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    env:
      # PyPI's torch brings gigabytes of CUDA libraries.
      PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        id: python
        with:
          python-version: "3.11"
      - name: Cache the environments, and the downloads that the tests of the images repeat
        uses: actions/cache@v4
        with:
          path: |
            .venv
            ~/.cache/pip
          key: environments-${{ steps.python.outputs.python-version }}-${{ hashFiles('setup.sh', 'pyproject.toml', 'constraints.txt', 'docker/gaudi-constraints.txt') }}
      - name: Cache the compiled kernels and the downloaded models
        uses: actions/cache@v4
        with:
          path: |
            ~/.cache/warmbatch/kernels
            ~/.cache/huggingface/hub
          key: kernels-${{ hashFiles('constraints.txt', 'worker/warmbatch_worker/engines/planned/**/*.py') }}
      - run: .ci/run

  images:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        include:
          - {image: services, file: services, arguments: ""}
          - {image: cpu, file: worker, arguments: ""}
          - {image: cuda, file: worker, arguments: "--build-arg=TORCH_INDEX="}
          - {image: gaudi, file: gaudi, arguments: ""}
          - {image: gaudi-vllm, file: gaudi-vllm, arguments: ""}
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - name: Make room for the large images
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet /opt/ghc
      - run: docker build --file docker/${{ matrix.file }}.Dockerfile --tag warmbatch-${{ matrix.image }} ${{ matrix.arguments }} .
      - run: docker run --rm warmbatch-${{ matrix.image }} --version
