# BASE_IMAGE is Intel's Gaudi PyTorch image for the nodes' driver, and PYTHON is the version that it has.
ARG BASE_IMAGE
FROM ${BASE_IMAGE}
ARG PYTHON=3.12
USER root
RUN --mount=target=/source sh /source/deploy/docker/install.sh "$PYTHON" torch
ENV HOME=/home/outrider RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=""
USER 1000
WORKDIR /home/outrider
CMD ["outrider", "--help"]
