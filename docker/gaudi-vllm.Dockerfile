# A worker for `--engine vllm` on Intel Gaudi. It runs as root, as Intel's image does.
# docker build -f docker/gaudi-vllm.Dockerfile -t warmbatch-gaudi-vllm .
# The plugin needs a newer release of Intel's software than optimum-habana does, and so the nodes need a newer driver.
ARG BASE=vault.habana.ai/gaudi-docker/1.24.1/ubuntu24.04/habanalabs/pytorch-installer-2.11.0:latest
FROM ${BASE}
SHELL ["/bin/bash", "-o", "pipefail", "-c"]
ENV PIP_NO_CACHE_DIR=1 PIP_BREAK_SYSTEM_PACKAGES=1
WORKDIR /opt/warmbatch

# The bridge loads only beside the torch that it was built for. Held like this, pip fails rather than replace that.
RUN pip list --format=freeze | grep -iE '^(torch|torchvision|torchaudio|habana[a-z_-]*)==' >constraints.txt
ENV PIP_CONSTRAINT=/opt/warmbatch/constraints.txt

# vLLM without kernels for any device, built against that torch; then the plugin of the same number.
ARG VLLM=v0.26.0
RUN git clone --depth 1 --branch "$VLLM" https://github.com/vllm-project/vllm.git /tmp/vllm \
    && git clone --depth 1 --branch "$VLLM" https://github.com/vllm-project/vllm-gaudi.git /tmp/vllm-gaudi \
    && sed '/^torch/d' /tmp/vllm/requirements/build/cuda.txt >/tmp/build.txt \
    && pip install -r /tmp/build.txt \
    && VLLM_TARGET_DEVICE=empty pip install --no-build-isolation /tmp/vllm \
    && VLLM_TARGET_DEVICE=hpu pip install --no-build-isolation /tmp/vllm-gaudi \
    && rm -r /tmp/vllm /tmp/vllm-gaudi /tmp/build.txt

# vLLM pins some of our libraries, so they are held as it left them.
COPY pyproject.toml LICENSE README.md ./
COPY tasks tasks
COPY worker worker
# hadolint ignore=DL3013
RUN pip list --format=freeze | grep -iE '^(transformers|tokenizers|numpy|numba|llguidance|pydantic|fastapi)==' >>constraints.txt \
    && pip install ".[worker]"

# pip cannot tell whether these suit the NumPy beside them, so a mismatch is to fail the build and not the first job.
RUN TORCH_DEVICE_BACKEND_AUTOLOAD=0 python3 -c "import numba, pyarrow, torch; torch.zeros(1).numpy()"

ENV HOME=/cache HF_HUB_DISABLE_TELEMETRY=1 VLLM_NO_USAGE_STATS=1
WORKDIR /cache
ENTRYPOINT ["warmbatch"]
CMD ["--help"]
