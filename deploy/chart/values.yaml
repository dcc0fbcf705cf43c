# serve: a RayCluster, the HTTP server and its Service. batch: a RayJob with a cluster of its own.
mode: serve

# Outrider's config file, as it is. A role picks its worker group by the label outrider/group.
config:
  model: HuggingFaceTB/SmolLM2-1.7B-Instruct
  placement_timeout: 1200 # long enough for a new machine to start and pull the image
  recovery_timeout: 1200
  scheduler: {num_cpus: 1, labels: {outrider/group: head}}
  sampler: {num_cpus: 1, labels: {outrider/group: head}}
  scorer: {num_cpus: 6, replicas: 1, max_replicas: 4, labels: {outrider/group: cpu}}
  proposer: {num_cpus: 2, labels: {outrider/group: cpu}}

# A pod's image is REPOSITORY:TAG-FAMILY, built from deploy/docker/FAMILY.Dockerfile.
# All images of one TAG need one Python. With a gaudi or ai100 group, build the others with --build-arg PYTHON=3.12.
image:
  repository: outrider
  tag: "" # by default, the chart's appVersion
  pullSecrets: []
rayVersion: 2.61.0

# The names of Secrets that you create.
secrets:
  rayToken: outrider-ray-token # key: auth_token
  apiKey: outrider-api-key # key: api_key. Only for serve
  environment: "" # optional: each key becomes a variable, such as HF_TOKEN or AWS_ACCESS_KEY_ID

# The names of ReadWriteMany claims that you create.
volumes:
  modelCache: "" # at /models. Without one, each pod downloads for itself
  data: "" # at /data, for batch files and model folders

head:
  family: cpu
  rayResources: {CPU: 2}
  limits: {cpu: 2, memory: 8Gi}

# rayResources are what roles may ask for. limits are what Kubernetes gives the pod.
# A group may also have a nodeSelector and tolerations. One with maxReplicas 0 is left out.
workers:
  cpu:
    family: cpu
    minReplicas: 1
    maxReplicas: 4
    rayResources: {CPU: 8}
    limits: {cpu: 8, memory: 24Gi}
  nvidia:
    family: nvidia
    minReplicas: 0
    maxReplicas: 0
    rayResources: {CPU: 8, GPU: 1}
    limits: {cpu: 8, memory: 48Gi, nvidia.com/gpu: 1}
    tolerations: [{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]
  amd:
    family: amd
    minReplicas: 0
    maxReplicas: 0
    rayResources: {CPU: 8, GPU: 1}
    limits: {cpu: 8, memory: 48Gi, amd.com/gpu: 1}
    tolerations: [{key: amd.com/gpu, operator: Exists, effect: NoSchedule}]
  gaudi:
    family: gaudi
    minReplicas: 0
    maxReplicas: 0
    rayResources: {CPU: 8, HPU: 1}
    limits: {cpu: 8, memory: 48Gi, habana.ai/gaudi: 1}
    tolerations: [{key: habana.ai/gaudi, operator: Exists, effect: NoSchedule}]
  ai100:
    family: ai100
    minReplicas: 0
    maxReplicas: 0
    rayResources: {CPU: 8, QAIC: 1}
    limits: {cpu: 8, memory: 48Gi, qualcomm.com/qaic: 1}
    tolerations: [{key: qualcomm.com/qaic, operator: Exists, effect: NoSchedule}]

autoscaling:
  enabled: true
  idleTimeoutSeconds: 300

server:
  port: 8000
  drainSeconds: 300
  startupSeconds: 1800 # for pods to come and the model to download and load
  limits: {cpu: 2, memory: 4Gi}

batch:
  input: "" # a path under /data, or a URL
  output: ""
  flags: [] # such as --max-tokens=512
  backoffLimit: 3 # each try gets a new cluster, and resumes from the output

networkPolicy:
  enabled: true
  operatorNamespace: kuberay # the operator asks the head how a job is going
  clients: [podSelector: {}] # who may reach the HTTP server: by default, this namespace

monitoring:
  dashboard: true # a ConfigMap for Grafana's sidecar
  serviceMonitor: false # needs the Prometheus operator
