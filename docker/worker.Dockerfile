# A worker for CPUs, or with PyPI's torch, which brings CUDA's libraries, for NVIDIA cards.
# docker build -f docker/worker.Dockerfile -t warmbatch-cpu .
# docker build -f docker/worker.Dockerfile -t warmbatch-cuda --build-arg TORCH_INDEX= .
# That needs driver 580. For an older one, or a V100, give TORCH_INDEX=https://download.pytorch.org/whl/cu126.
FROM python:3.11.13-slim-bookworm

# With libgomp, the CPU's kernels share torch's threads. On CUDA, Triton needs a C compiler to launch its kernels.
# Debian drops old versions, so they cannot be pinned.
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
# hadolint ignore=DL3008,SC2046
RUN apt-get update && apt-get install --yes --no-install-recommends libgomp1 \
    $([ "${TORCH_INDEX##*/}" = cpu ] || echo gcc libc6-dev) && rm -rf /var/lib/apt/lists/*
RUN useradd --uid 10001 --user-group --create-home --home-dir /cache warmbatch

ENV PIP_NO_CACHE_DIR=1 PIP_CONSTRAINT=/opt/warmbatch/constraints.txt
WORKDIR /opt/warmbatch
# hadolint ignore=DL3013
RUN PIP_CONSTRAINT='' pip install ${TORCH_INDEX:+--index-url="$TORCH_INDEX"} torch==2.13.0

# The dependencies go in around an empty package, so that a change to the code leaves their layer in the cache.
ARG EXTRAS=worker,4bit,offload,peft,quantized
COPY pyproject.toml constraints.txt LICENSE ./
# hadolint ignore=DL3013
RUN mkdir -p tasks/warmbatch worker/warmbatch_worker && touch README.md && pip install ".[$EXTRAS]"

COPY README.md ./
COPY tasks tasks
COPY worker worker
# A pod on a common processor then compiles no kernels. An image for CUDA needs none of them.
RUN pip install --no-deps --force-reinstall . && if [ "${TORCH_INDEX##*/}" = cpu ]; then \
    python -m warmbatch_worker.engines.planned.cpu.kernels.precompile; fi

# Models and compiled kernels are kept below the home folder.
ENV HOME=/cache HF_HUB_DISABLE_TELEMETRY=1 NVIDIA_DRIVER_CAPABILITIES=compute,utility
# GKE mounts the driver's libraries here, and expects the image to look for them.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64
USER 10001:10001
WORKDIR /cache
ENTRYPOINT ["warmbatch"]
CMD ["--help"]
