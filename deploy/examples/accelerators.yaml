# Adds a worker group for each accelerator. A role moves to one by its device and labels, as in gaudi.yaml.
image:
  tag: 0.1.0-py3.12 # Gaudi's and the AI100's stacks stop at Python 3.12, so all images are built with PYTHON=3.12
workers:
  nvidia: {maxReplicas: 2}
  amd: {maxReplicas: 2}
  gaudi: {maxReplicas: 2}
  ai100: {maxReplicas: 2}
