# docker build --target operator -t gossipjob-operator:0.1.0 .
# docker build --target worker -t gossipjob-worker:0.1.0 .
#
# BASE is any image with Python 3.11 or later and pip. If it has torch, as the pytorch/pytorch CUDA images
# do, the worker keeps that torch.
ARG BASE=python:3.11-slim

FROM ${BASE} AS base
ENV PIP_NO_CACHE_DIR=1 PIP_BREAK_SYSTEM_PACKAGES=1 PIP_ROOT_USER_ACTION=ignore PYTHONUNBUFFERED=1
COPY pyproject.toml constraints.txt /opt/gossipjob/

FROM base AS wheel
COPY README.md /opt/gossipjob/
COPY worker /opt/gossipjob/worker
COPY operator /opt/gossipjob/operator
RUN python -m pip wheel --no-deps --wheel-dir /wheel /opt/gossipjob

# In both images the requirements come before the wheel, so that a change of code does not install them again.

FROM base AS operator
# Only the extra's own: the package's would bring torch.
RUN python -c 'import sys, tomllib; project = tomllib.load(sys.stdin.buffer)["project"]; \
print(*project["optional-dependencies"]["operator"], sep="\n")' </opt/gossipjob/pyproject.toml >/opt/requirements.txt \
 && python -m pip install -r /opt/requirements.txt -c /opt/gossipjob/constraints.txt
COPY --from=wheel /wheel /opt/gossipjob/
RUN python -m pip install --no-deps /opt/gossipjob/*.whl
USER 1000:1000
ENV USER=gossip
ENTRYPOINT ["python", "-m", "gossipjob_operator"]

FROM base AS worker
# https://download.pytorch.org/whl/cpu gives a torch without CUDA, which is several GB smaller.
ARG PIP_EXTRA_INDEX_URL
# /opt/gossipjob/constraints.txt gives the versions that the tests ran on, torch's included.
ARG PIP_CONSTRAINT
RUN python -c 'import sys, tomllib; project = tomllib.load(sys.stdin.buffer)["project"]; \
extras = project["optional-dependencies"]; \
print(*project["dependencies"], *extras["s3"], *extras["gcs"], sep="\n")' </opt/gossipjob/pyproject.toml >/opt/requirements.txt \
 && python -m pip install -r /opt/requirements.txt
# On a GPU, Triton needs a C compiler to fuse the kernels that mix weights.
RUN if python -m pip show --quiet triton && ! command -v cc && command -v apt-get; then \
      apt-get update && apt-get install --yes --no-install-recommends gcc libc6-dev && rm -rf /var/lib/apt/lists/*; \
    fi
COPY --from=wheel /wheel /opt/gossipjob/
RUN python -m pip install --no-deps /opt/gossipjob/*.whl
USER 1000:1000
ENV HOME=/tmp USER=gossip
WORKDIR /tmp
CMD ["python", "-m", "gossipjob.examples.gpt"]
