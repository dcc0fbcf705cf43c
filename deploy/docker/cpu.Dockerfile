# For the head, the HTTP server and CPU workers.
# All images of a cluster need one PYTHON, which is 3.12 if it has Gaudi or AI100.
ARG PYTHON=3.14
FROM python:${PYTHON}-slim
ARG PYTHON
ARG TORCH=torch==2.16.0
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
RUN pip install --no-cache-dir --index-url "${TORCH_INDEX:?}" "$TORCH"
RUN --mount=target=/source sh /source/deploy/docker/install.sh "$PYTHON" torch
ENV HOME=/home/outrider RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=""
USER 1000
WORKDIR /home/outrider
CMD ["outrider", "--help"]
