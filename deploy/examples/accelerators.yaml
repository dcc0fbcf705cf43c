# Adds a worker group for each accelerator. A role moves to one by its device and labels, as in gaudi.yaml.
workers:
  nvidia: {maxReplicas: 2}
  amd: {maxReplicas: 2}
  gaudi: {maxReplicas: 2}
  ai100: {maxReplicas: 2}
