# BASE_IMAGE has Qualcomm's Cloud AI SDK for the nodes' driver, and QEfficient 1.22 in the PYTHON that is first on PATH.
ARG BASE_IMAGE
FROM ${BASE_IMAGE}
ARG PYTHON=3.12
USER root
RUN --mount=target=/source sh /source/deploy/docker/install.sh "$PYTHON" torch numpy transformers
ENV HOME=/home/outrider RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=""
USER 1000
WORKDIR /home/outrider
CMD ["outrider", "--help"]
