#!/bin/sh
# Installs Outrider into an image that already has its device's torch.
set -eu

# Every node of a cluster needs the same Ray and Python. The chart's rayVersion names this Ray.
RAY_VERSION=2.61.0
python3 -c 'import sys; sys.exit(sys.version_info[:2] != (3, 12) and "the base image needs Python 3.12")'

# Pinned, so that a conflict fails the build and does not replace a vendor's torch.
torch=$(python3 -c 'import importlib.metadata as m; print(m.version("torch"))')
cp -r /source /tmp/source
python3 -m pip install --no-cache-dir --break-system-packages \
    "torch==$torch" "ray[default]==$RAY_VERSION" '/tmp/source[s3]'
rm -r /tmp/source

useradd --non-unique --uid 1000 --create-home outrider
# Without this file, Ray's head asks the cloud metadata addresses which provider it is on.
echo '{}' >/home/outrider/ray_bootstrap_config.yaml
