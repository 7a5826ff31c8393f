# From the repository's root: docker build -f clusters/Dockerfile -t YOUR_REGISTRY/automed:0.1.0 .
# PyTorch's wheels include the CUDA libraries, and the host provides the driver.
FROM python:3.14-slim

# KubeRay's probes call wget, and Ray's autoscaler calls ssh and rsync to set up workers.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends openssh-client procps rsync wget \
    && rm -rf /var/lib/apt/lists/*

COPY pyproject.toml constraints.txt README.md /src/
COPY automed /src/automed
COPY search_spaces /src/search_spaces
RUN pip install --no-cache-dir --only-binary=:all: --constraint /src/constraints.txt /src \
    && rm -rf /src

ENV RAY_AUTH_MODE=token \
    RAY_USAGE_STATS_ENABLED=0 \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility

# `ray up` mounts the token with mode 0600 and the SSH user as its owner. Ubuntu's user has UID 1000.
RUN useradd --create-home --uid 1000 ray
USER ray
# `ray up` reads HOME from the image's configuration, and uses /root if it is not there.
ENV HOME=/home/ray
# Docker would create the token's directory with root as its owner.
RUN mkdir /home/ray/.ray
WORKDIR /home/ray
