# One image for the head, the workers, or a server on its own. It has never been built.
#   docker build -f cluster/Dockerfile -t roundhouse:0.2.0 .
#   docker build -f cluster/Dockerfile -t roundhouse:0.2.0-cuda --build-arg TORCH_BACKEND=cu130 .
#   docker build -f cluster/Dockerfile -t roundhouse:0.2.0-offline --build-arg PULL=serve_config.yaml .
FROM python:3.11-slim-bookworm

# `cpu`, or a CUDA build of torch. That brings its own libraries, and needs only the host's driver.
ARG TORCH_BACKEND=cpu

# KubeRay's probes use wget, `ray up` uses ssh and rsync, and compiling for a GPU takes a C++ compiler.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends openssh-client procps rsync wget \
    && if [ "$TORCH_BACKEND" != cpu ]; then apt-get install --yes --no-install-recommends g++; fi \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --create-home --uid 1000 --shell /bin/bash roundhouse \
    && install -d -o roundhouse -g roundhouse /home/roundhouse/.cache /home/roundhouse/.ray /data \
    && pip install --no-cache-dir uv==0.13.8

# No virtual environment: Ray's launchers use login shells, which reset PATH.
WORKDIR /opt/roundhouse
COPY pyproject.toml constraints.txt ./
RUN uv pip install --system --no-cache --compile-bytecode --torch-backend "$TORCH_BACKEND" \
    --constraints constraints.txt --requirements pyproject.toml

COPY LICENSE README.md serve_config.yaml ./
COPY demos demos
COPY app app
COPY roundhouse roundhouse
RUN uv pip install --system --no-cache --no-deps --editable . && python -m compileall -q app

USER 1000:1000
# With ROUNDHOUSE_IN_CONTAINER, the server refuses changes unless its `state_dir` is on a volume.
ENV HOME=/home/roundhouse RAY_USAGE_STATS_ENABLED=0 ROUNDHOUSE_DATA=/data ROUNDHOUSE_IN_CONTAINER=1

# A config whose models are to be in the image. A cluster leaves it out, and shares one download.
ARG PULL=
RUN if [ -n "$PULL" ]; then roundhouse pull "$PULL"; fi

EXPOSE 8000
CMD ["roundhouse", "serve"]
