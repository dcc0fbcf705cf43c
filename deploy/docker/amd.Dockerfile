# TORCH_INDEX is PyTorch's wheel index for the ROCm release that the nodes' driver supports.
FROM python:3.12-slim
ARG TORCH=torch==2.13.0
ARG TORCH_INDEX
RUN pip install --no-cache-dir --index-url "${TORCH_INDEX:?}" "$TORCH"
RUN --mount=target=/source sh /source/deploy/docker/install.sh
ENV HOME=/home/outrider RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=""
USER 1000
WORKDIR /home/outrider
CMD ["outrider", "--help"]
