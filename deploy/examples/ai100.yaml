# The target and a draft model on one AI100 device, whose cores they split.
config:
  placement: fused
  speculative_config:
    model: HuggingFaceTB/SmolLM2-135M-Instruct
  scorer:
    device: qaic
    device_options: {num_cores: 11}
    resources: {QAIC: 1}
    max_replicas: 1
    labels: {outrider/group: ai100}
  proposer:
    device: qaic
    device_options: {num_cores: 5}
    labels: {outrider/group: ai100}
volumes:
  modelCache: outrider-models # which keeps the compiled programs too
image:
  tag: 0.1.0-py3.12 # the vendor's stack stops at Python 3.12, so the cpu image is built with PYTHON=3.12 too
workers:
  cpu: {minReplicas: 0, maxReplicas: 0}
  ai100: {minReplicas: 1, maxReplicas: 1}
