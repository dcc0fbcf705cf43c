# Adds a worker group for each accelerator. Outrider has only a CPU backend, so no role can use these devices yet.
workers:
  nvidia: {maxReplicas: 2}
  amd: {maxReplicas: 2}
  gaudi: {maxReplicas: 2}
  ai100: {maxReplicas: 2}
