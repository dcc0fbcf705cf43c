# The target on Gaudi, a card for each scorer. Lookup drafts come from the CPU group.
config:
  max_model_len: 4096
  scorer:
    device: hpu
    resources: {HPU: 1}
    max_replicas: 2
    labels: {outrider/group: gaudi}
image:
  tag: 0.1.0-py3.12 # the vendor's stack stops at Python 3.12, so the cpu image is built with PYTHON=3.12 too
workers:
  gaudi: {minReplicas: 1, maxReplicas: 2}
