# The values of kvtide's chart. docs/deployment.md explains the modes, the security defaults and upgrades.
# NAME stands for the release's name, with `kvtide-` in front unless it starts with `kvtide`.
# Write sizes with a unit, such as 16Gi. A bare number means bytes.

# The model to serve: a Hugging Face name, or a folder under /models (see `weights`). Required, except with `daemonSet`.
model: ""

# The host memory that each worker uses for cached KV. It also sets the worker pod's memory request and limit:
#   (hostSize + ranks in the pod x worker.rankMemory + 1.5Gi) / 0.95
# The 1.5Gi is for Ray and the host tier's process, and Ray kills processes at 95% of the limit. With `vllm` or
# `daemonSet` the pod has no ranks. If the node has less free memory, the cache is smaller and the coordinator logs why.
hostSize: 16Gi

# A disk cache on each worker, below the host tier. It is off until you set a volume.
disk:
  # A volume source that outlives the pod and belongs to one worker, such as `hostPath: {path: /mnt/nvme/kvtide}`.
  # The pods' user must be able to write to it. The chart then puts at most one worker on a node.
  # The restricted pod security level forbids `hostPath`. It allows `ephemeral`, which survives only container restarts.
  volume: {}
  size: 256Gi

# A cache that all nodes and services share, in a bucket or a folder. It needs an image built with EXTRA=store.
store:
  url: ""  # s3://BUCKET/PREFIX, gs://... or az://...
  # A Secret whose keys become environment variables of the head and the workers, such as AWS_ACCESS_KEY_ID.
  # For workload identity, set `serviceAccountName` and `networkPolicy.extraEgress` instead.
  existingSecret: ""
  volume: {}  # instead of `url`: a volume that the head and every worker can write, such as a ReadWriteMany claim

# Copy KV between nodes over RDMA, with NIXL. It needs an image built with EXTRA=nixl.
# RDMA locks the whole host tier in memory, so set LimitMEMLOCK=infinity in the container runtime's systemd unit. If
# `podSecurityContext.runAsUser` is 0, the chart adds the capability IPC_LOCK instead.
# Attach a second network with `worker.podAnnotations`, and set UCX_NET_DEVICES in `worker.env`.
rdma:
  resources: {}  # each worker's devices, as your device plugin names them, such as `rdma/hca: 1`

# How long open requests may run on when a pod stops. It applies to the coordinator, the gateways and vLLM.
# The gateways and vLLM first accept new requests for 5 more seconds, while their addresses are withdrawn.
drainSeconds: 30

# Other settings of `kvtide serve`, by their YAML keys, such as `kv_dtype: fp8`. See docs/configuration.md.
# `engine: vllm` runs vLLM's model runner in each rank, with `vllm_args`. It needs an image built with EXTRA=vllm.
settings:
  log_format: json

image:
  repository: ""  # required: where you pushed the image that deploy/Dockerfile builds
  tag: ""  # the default is the chart's appVersion
  digest: ""  # sha256:..., which takes precedence over the tag
  pullPolicy: IfNotPresent
  pullSecrets: []

# The pods that hold the ranks and the host tiers. The coordinator is ready once all have joined and loaded the model.
worker:
  replicas: 1  # use one pod for each node, because ranks share a host tier only within a pod
  gpus: 1  # for each pod, which runs one rank on each GPU. With 0, a pod runs one rank on its CPUs
  cpus: 4
  # The host memory of one rank's own process: Python, torch, CUDA and, for a CPU rank, its weights and KV pool.
  # It must be at least 1Gi. If the ranks use more, the host tier stays smaller than `hostSize`.
  rankMemory: 4Gi
  extraResources: {}  # more resource limits for Ray's container, such as `ephemeral-storage: 20Gi`
  runtimeClassName: ""
  # `head` and `gateway` take the following values too.
  nodeSelector: {}
  tolerations: []
  affinity: {}
  priorityClassName: ""
  podLabels: {}
  podAnnotations: {}
  env: {}  # has the format of the top-level `env`, and overrides it
  extraVolumes: []
  extraVolumeMounts: []  # mounted in each container of the pod

# Add kvtide to the vLLM and SGLang Deployments that you already run. This mode needs no KubeRay. The workers become a
# DaemonSet of host tiers on the nodes of `worker.nodeSelector`. `worker.replicas`, `gpus` and `rankMemory` are ignored.
daemonSet:
  enabled: false
  # The folder on each node that holds the host tier's socket. An init container, run as root, gives it to the workers'
  # user. Each release needs its own folder, and the last part of the path must start with `kvtide`.
  socketFolder: /run/kvtide
  group: 10002  # members of this group can open the socket, and so read and write all KV on the node
  maxUnavailable: 1  # how many workers an upgrade replaces at a time: a number, or a share such as 25%

# Run the official vLLM image in each worker pod, with the pod's GPUs, instead of kvtide's own ranks. An init container
# copies the connector out of kvtide's image. A frontend other than the gateway calls Admit, and sends its request to the
# returned address, http://POD_IP:8000. vLLM's API key is the key `vllm` of the Secret NAME-auth.
vllm:
  enabled: false
  image: vllm/vllm-openai:v0.33.0
  args: []  # arguments for `vllm serve`, such as [--tensor-parallel-size, "4"]
  options: {}  # options for the connector: `weights` and `wait_s`
  cpus: 4
  memory: 32Gi  # for vLLM's container. It includes /dev/shm, but not the host tier
  extraResources: {}

# The gateways serve OpenAI's API at the Service NAME-gateway. Clients use a tenant's token as their API key.
gateway:
  enabled: true
  replicas: 2  # a gateway relays on one core, and uses the others only to tokenize long prompts
  service:
    type: ClusterIP
    port: 8080
    annotations: {}
  clients:  # the NetworkPolicy peers that may call the gateway. Add your ingress or load balancer here
    - podSelector: {}  # every pod in this namespace
  extraNames: []  # more DNS names for the generated certificate. A change makes a new CA, which clients must fetch
  # Your own certificate: a Secret with `tls.crt` and `tls.key`. Without it the gateway uses `tls.existingSecret` if that
  # is set, and that certificate must then name the gateway's Service too.
  tlsSecret: ""
  clientSecret: ""  # required for mutual TLS: a Secret with the `tls.crt` and `tls.key` that it shows the coordinator
  engineKeySecret: ""  # with `daemonSet`: a Secret that holds your engines' --api-key under the key `key`
  # A Hugging Face name, or a folder under /models. The default is the engines' own tokenizer. If that is a folder, mount
  # it at the same path with `extraVolumes`.
  tokenizer: ""
  chatTemplate: ""  # Jinja text, needed if vLLM was started with --chat-template. Pass it with --set-file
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

# The pod that runs Ray's head and the coordinator. It has no ranks.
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
  # A volume source that every pod mounts at /models, such as `persistentVolumeClaim: {claimName: models}`. Several nodes
  # must be able to mount it. Downloads go to /models/huggingface. Without a volume, every new pod downloads again.
  volume: {}

# The token for gated models.
huggingFace:
  token: ""
  existingSecret: ""  # instead of `token`: a Secret with the key `token`

auth:
  tenants: [default]  # the chart generates a token for each, and one for the operator. Upgrades keep the tokens
  weights: {}  # each tenant's share when tenants compete, such as `batch: 1` and `chat: 4`. The default is 1
  # Your own tokens: a Secret with the keys `tokens.yaml`, `operator`, `auth_token` (for Ray) and, with `vllm`, `vllm`.
  existingSecret: ""

# TLS for the coordinator and the gateways.
tls:
  enabled: true  # turn it off only if a service mesh encrypts the traffic
  extraNames: []  # more DNS names for the coordinator's generated certificate. A change makes a new CA
  existingSecret: ""  # your own certificate: a Secret with `tls.crt`, `tls.key` and `ca.crt`, as cert-manager writes it
  clientCASecret: ""  # turns on mutual TLS, for the gateways too: a Secret with the clients' `ca.crt`
  testClientSecret: ""  # with mutual TLS: a Secret with the `tls.crt` and `tls.key` that `helm test` uses

# The Service of the coordinator's gRPC API.
service:
  type: ClusterIP
  port: 50051
  annotations: {}

networkPolicy:
  enabled: true
  clients:  # the peers that may call the gRPC API and, with `vllm`, vLLM's port
    - podSelector: {}  # every pod in this namespace
  scrapers:  # the peers that may read /metrics
    - namespaceSelector: {}  # every namespace
  # More egress rules. Link-local addresses are blocked, so allow the one that GKE's workload identity or EKS Pod Identity
  # uses if the store needs it.
  extraEgress: []

disruptionBudget:
  enabled: true
  maxUnavailable: 1  # of the head and the workers together. With 0, a node drain waits until you delete the pod

# A ServiceMonitor for the Prometheus operator. It scrapes the coordinator and the gateways as the job NAMESPACE/NAME.
serviceMonitor:
  enabled: false
  labels: {}

# Environment variables for every container. Each is `VARIABLE: text`, or a `valueFrom` such as
# `VARIABLE: {secretKeyRef: ...}`.
env: {}
labels: {}  # added to every object and pod
podAnnotations: {}
serviceAccountName: ""

# These defaults meet the restricted pod security level.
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
