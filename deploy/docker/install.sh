#!/bin/sh
# Installs Outrider into an image that already has its device's torch.
# Usage: install.sh PYTHON PACKAGE..., with the version of Python to expect and the packages to leave as they are.
set -eu

# Every node of a cluster needs the same Ray and Python. The chart's rayVersion names this Ray.
RAY_VERSION=2.61.0
python3 -V | grep -qwF "Python $1" || { echo "the base image has $(python3 -V), and PYTHON is $1" >&2; exit 1; }
shift

# Pinned, so that a conflict fails the build and does not replace a vendor's package. QEfficient's fsspec is
# replaced, since S3 needs a newer one.
kept=$(python3 -c 'import importlib.metadata as m, sys; print(*(f"{p}=={m.version(p)}" for p in sys.argv[1:]))' "$@")
cp -r /source /tmp/source
python3 -m pip install --no-cache-dir --break-system-packages $kept "ray[default]==$RAY_VERSION" '/tmp/source[s3]'
rm -r /tmp/source

useradd --non-unique --uid 1000 --create-home outrider
# Without this file, Ray's head asks the cloud metadata addresses which provider it is on.
echo '{}' >/home/outrider/ray_bootstrap_config.yaml
