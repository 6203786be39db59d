# The controller, the API and the commands for jobs. It has no torch.
# docker build -f docker/services.Dockerfile -t warmbatch-services .
FROM python:3.11.13-slim-bookworm
ENV PIP_NO_CACHE_DIR=1 PIP_CONSTRAINT=/opt/warmbatch/constraints.txt
WORKDIR /opt/warmbatch

# The dependencies go in around an empty package, so that a change to the code leaves their layer in the cache.
COPY pyproject.toml constraints.txt LICENSE ./
# hadolint ignore=DL3013
RUN mkdir -p tasks/warmbatch worker/warmbatch_worker && touch README.md && pip install ".[excel,hub]"

COPY README.md ./
COPY tasks tasks
COPY worker worker
RUN pip install --no-deps --force-reinstall .

ENV HOME=/tmp
USER 10001:10001
WORKDIR /tmp
ENTRYPOINT ["warmbatch"]
CMD ["--help"]
