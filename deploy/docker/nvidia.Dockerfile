# torch's wheels bring CUDA's libraries. The node brings the driver. TORCH_INDEX may name another CUDA's index.
# All images of a cluster need one PYTHON, which is 3.12 if it has Gaudi or AI100.
ARG PYTHON=3.14
FROM python:${PYTHON}-slim
ARG PYTHON
# Triton builds its driver module from C when it first starts.
RUN apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev && rm -r /var/lib/apt/lists
ARG TORCH=torch==2.16.0
ARG TORCH_INDEX
RUN pip install --no-cache-dir ${TORCH_INDEX:+--index-url "$TORCH_INDEX"} "$TORCH"
RUN --mount=target=/source sh /source/deploy/docker/install.sh "$PYTHON" torch
ENV HOME=/home/outrider RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=""
USER 1000
WORKDIR /home/outrider
CMD ["outrider", "--help"]
