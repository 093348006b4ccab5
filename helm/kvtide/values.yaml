# A Hugging Face name, or a folder under /models, where `weights.volume` is mounted. Required without `daemonSet`.
model: ""

# Sizes need a unit: a bare number is bytes.

# Each worker's host tier. The worker's memory follows from it: see `worker.rankMemory`.
hostSize: 16Gi

# Each worker's disk tier. Off without a volume.
disk:
  # A volume source that outlives a pod and that no two pods share, such as `hostPath: {path: /mnt/nvme/kvtide}`.
  # The pods' user must be able to write to it.
  volume: {}
  size: 256Gi

# The store that all nodes and services share, under the disks. It needs an image built with EXTRA=store.
store:
  url: ""  # s3://BUCKET/PREFIX, gs://... or az://...
  existingSecret: ""  # whose keys become variables, such as AWS_ACCESS_KEY_ID. Or use `serviceAccountName`
  volume: {}  # in place of a URL, a volume source that the head and every worker can write

# RDMA between host tiers. It needs an image built with EXTRA=nixl, and nodes that let a container lock its whole arena.
rdma:
  resources: {}  # the devices of each worker, by your device plugin's name for them, such as `rdma/hca: 1`

# Seconds that open requests get to finish when a pod is stopped, in the coordinator, the gateways and vLLM.
drainSeconds: 30

# Other settings of `kvtide serve`, by their YAML keys, such as `kv_dtype: fp8`.
# `engine: vllm` runs vLLM's model runner in each rank, and needs an image built with EXTRA=vllm.
settings:
  log_format: json

image:
  repository: ""  # where you pushed the image of deploy/Dockerfile. Required.
  tag: ""  # by default the chart's appVersion
  digest: ""  # sha256:..., which then decides
  pullPolicy: IfNotPresent
  pullSecrets: []

worker:
  replicas: 1  # one pod for each node
  gpus: 1  # in each pod, with one rank for each. With 0, each pod has one rank on its CPUs.
  cpus: 4
  # What each rank needs beside the host tier: Python, torch, CUDA and, on CPUs, its weights and pool. At least 1Gi.
  # The pod's memory is (hostSize + ranks x rankMemory + 1.5Gi) / 0.95.
  rankMemory: 4Gi
  extraResources: {}  # more limits for Ray's container, such as `ephemeral-storage: 20Gi`
  runtimeClassName: ""
  # The head and the gateways have the rest too.
  nodeSelector: {}
  tolerations: []
  affinity: {}
  priorityClassName: ""
  podLabels: {}
  podAnnotations: {}
  env: {}  # as `env` below, over which it wins
  extraVolumes: []
  extraVolumeMounts: []  # for each container

# Serve the vLLM and SGLang Deployments that you have, with no KubeRay. The workers become a DaemonSet that holds only
# host tiers, so `worker.replicas`, `worker.gpus` and `worker.rankMemory` do not apply.
daemonSet:
  enabled: false
  socketFolder: /run/kvtide  # on each node, for one release alone. Its own name starts with kvtide
  group: 10002  # may open the socket, and so read and write all KV on its node
  maxUnavailable: 1  # or a share such as 25%: the workers that an upgrade replaces at a time

# Run `vllm serve` in each worker's pod, with the pod's GPUs, in place of kvtide's ranks. A frontend other than the
# gateway calls Admit, and then the address that it returns, with the key `vllm` of the Secret NAME-auth.
vllm:
  enabled: false
  image: vllm/vllm-openai:v0.33.0
  args: []  # for `vllm serve`, such as [--tensor-parallel-size, "4"]
  options: {}  # for the connector: `weights` and `wait_s`
  cpus: 4
  memory: 32Gi  # with /dev/shm, and without the host tier
  extraResources: {}

# `kvtide gateway`: OpenAI's API, in front of the ranks or of vLLM. An API key is a tenant's token.
gateway:
  enabled: true
  replicas: 2  # each uses about one core at the most
  service:
    type: ClusterIP
    port: 8080
    annotations: {}
  clients:  # the peers that the network policy lets call it
    - podSelector: {}  # this namespace
  extraNames: []  # DNS names for the certificate that the chart makes for it, beside its Service's
  tlsSecret: ""  # or a Secret with the keys `tls.crt` and `tls.key`. By default `tls.existingSecret`, if that is set
  clientSecret: ""  # with mutual TLS, the `tls.crt` and `tls.key` that it shows the coordinator
  engineKeySecret: ""  # under `daemonSet`, a Secret whose key `key` has your engines' --api-key
  tokenizer: ""  # a Hugging Face name, or a folder under /models. By default the model's
  chatTemplate: ""  # Jinja text, best given with --set-file. By default the tokenizer's
  resources:
    requests: {cpu: 1, memory: 2Gi}
    limits: {memory: 4Gi}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  priorityClassName: ""
  podLabels: {}
  podAnnotations: {}
  env: {}
  extraVolumes: []
  extraVolumeMounts: []

# The pod with Ray's head and the coordinator.
head:
  rayResources:
    requests: {cpu: 500m, memory: 2Gi}
    limits: {memory: 2Gi}
  coordinatorResources:
    requests: {cpu: 1, memory: 4Gi}
    limits: {memory: 4Gi}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  priorityClassName: ""
  podLabels: {}
  podAnnotations: {}
  env: {}
  extraVolumes: []
  extraVolumeMounts: []

weights:
  # Any volume source, such as `persistentVolumeClaim: {claimName: models}`. Every pod mounts it at /models, and
  # downloads go to /models/huggingface. Without one, each pod downloads for itself each time that it is created.
  volume: {}

huggingFace:
  token: ""
  existingSecret: ""  # or a Secret with the key `token`

auth:
  tenants: [default]  # each gets a token, and so does the operator. Upgrades keep them.
  weights: {}  # tenants' shares when they compete, such as `batch: 1` and `chat: 4`. By default 1
  existingSecret: ""  # or a Secret with the keys `tokens.yaml`, `operator`, for Ray `auth_token`, and any `vllm`

tls:
  enabled: true  # turn it off only where a mesh encrypts the traffic
  extraNames: []  # DNS names for the chart's own certificate, beside the Service's
  existingSecret: ""  # or a Secret with the keys `tls.crt`, `tls.key` and `ca.crt`, as cert-manager writes
  clientCASecret: ""  # mutual TLS: a Secret with the key `ca.crt`
  testClientSecret: ""  # with mutual TLS, the `tls.crt` and `tls.key` that `helm test` shows

service:
  type: ClusterIP
  port: 50051
  annotations: {}

networkPolicy:
  enabled: true
  clients:  # the peers that may call gRPC
    - podSelector: {}  # this namespace
  scrapers:  # and those that may read /metrics
    - namespaceSelector: {}  # any namespace
  extraEgress: []  # more rules, such as one for the address that gives a pod its cloud credentials

disruptionBudget:
  enabled: true
  maxUnavailable: 1  # of the head and the workers together. With 0, node drains wait for you.

serviceMonitor:
  enabled: false
  labels: {}

# More variables for every container, as `NAME: text`, or as `NAME: {secretKeyRef: ...}` or any other `valueFrom`.
env: {}
labels: {}  # for every object and pod
podAnnotations: {}
serviceAccountName: ""

# Within the restricted pod security level.
podSecurityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
