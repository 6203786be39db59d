# A worker for Intel Gaudi. It runs as root, as Intel's image does.
# docker build -f docker/gaudi.Dockerfile -t warmbatch-gaudi .
# The software's version must suit the nodes' driver. Intel's Ubuntu 22.04 image has Python 3.10, which is too old.
# The path names the release, and `latest` is its last build. To pin that too, give BASE with its digest.
ARG BASE=vault.habana.ai/gaudi-docker/1.24.0/ubuntu24.04/habanalabs/pytorch-installer-2.10.0:latest
FROM ${BASE}
SHELL ["/bin/bash", "-o", "pipefail", "-c"]
ENV PIP_NO_CACHE_DIR=1 PIP_BREAK_SYSTEM_PACKAGES=1
WORKDIR /opt/warmbatch

# The bridge loads only beside the torch that it was built for. Held like this, pip fails rather than replace that.
COPY docker/gaudi-constraints.txt constraints.txt
RUN pip list --format=freeze | grep -iE '^(torch|torchvision|torchaudio|habana[a-z_-]*)==' >>constraints.txt
ENV PIP_CONSTRAINT=/opt/warmbatch/constraints.txt

# The release that optimum-habana names. Its set-up looks for the bridge, so it is not built in isolation.
ARG DEEPSPEED=git+https://github.com/HabanaAI/DeepSpeed.git@1.23.0
# hadolint ignore=DL3013
RUN pip install --no-build-isolation "$DEEPSPEED"

# The dependencies go in around an empty package, so that a change to the code leaves their layer in the cache.
COPY pyproject.toml LICENSE ./
# hadolint ignore=DL3013
RUN mkdir -p tasks/warmbatch worker/warmbatch_worker && touch README.md && pip install ".[gaudi,4bit,offload,peft]"
# This is the extra `quantized`. It asks for torch 2.10 or later, which a build that is numbered 2.10.0a0 would not meet.
# hadolint ignore=DL3013
RUN pip install --no-deps compressed-tensors loguru

COPY README.md ./
COPY tasks tasks
COPY worker worker
# pip cannot tell whether these suit the NumPy beside them, so a mismatch is to fail the build and not the first job.
RUN pip install --no-deps --force-reinstall . \
    && TORCH_DEVICE_BACKEND_AUTOLOAD=0 python3 -c "import numba, pyarrow, torch; torch.zeros(1).numpy()"

ENV HOME=/cache HF_HUB_DISABLE_TELEMETRY=1
WORKDIR /cache
ENTRYPOINT ["warmbatch"]
CMD ["--help"]
