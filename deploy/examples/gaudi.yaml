# The target on Gaudi, a card for each scorer. Lookup drafts come from the CPU group.
config:
  max_model_len: 4096
  scorer:
    device: hpu
    resources: {HPU: 1}
    max_replicas: 2
    labels: {outrider/group: gaudi}
workers:
  gaudi: {minReplicas: 1, maxReplicas: 2}
