{{/* The head's and the workers' pods. KubeRay makes them from a RayCluster, or Kubernetes itself under daemonSet.enabled. */}}

{{/* Takes the chart's context and "head" or "worker". */}}
{{- define "kvtide.rayEnv" -}}
env:
  - name: POD_IP
    valueFrom: {fieldRef: {fieldPath: status.podIP}}
  - name: RAY_AUTH_MODE
    value: token
  - name: RAY_AUTH_TOKEN
    valueFrom: {secretKeyRef: {name: {{ include "kvtide.authSecret" (first .) | quote }}, key: auth_token}}
  - name: RAY_USAGE_STATS_ENABLED
    value: "0"
  - name: RAY_USAGE_STATS_REPORT_URL  # Ray reports once that reporting is off. This is no URL, so that goes nowhere.
    value: disabled
  {{- include "kvtide.env" (append . (include "kvtide.rayDefaults" . | fromYaml)) | nindent 2 }}
{{- with (first .).Values.store.existingSecret }}
envFrom:
  - secretRef: {name: {{ quote . }}}
{{- end }}
{{- end -}}

{{/* The variables that a user's `env` may replace. Takes the chart's context and "head" or "worker". */}}
{{- define "kvtide.rayDefaults" -}}
RAY_enable_worker_prestart: "0"  # an idle process for each CPU would eat into the host budget
RAY_prestart_worker_first_driver: "0"
OMP_WAIT_POLICY: PASSIVE  # threads that spin for each other are very slow on cores that they share
RAY_worker_niceness: "0"  # by default any other process would come before the ranks
RAY_max_kill_memory_buffer_bytes: "0"  # the memory monitor counts no shared memory as freed, and would kill too many
RAY_health_check_period_ms: "1000"  # with the next, a silent node is given up after 20 s in place of 65
RAY_health_check_timeout_ms: "3000"
# After SIGTERM, for the coordinator to move the node's requests.
RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S: {{ include "kvtide.hasRanks" . | empty | ternary 0 (add (first .).Values.drainSeconds 5) | quote }}
{{- end -}}

{{/* Takes the chart's context and "head" or "worker". Empty if that pod has none of kvtide's ranks. */}}
{{- define "kvtide.hasRanks" -}}
{{ if eq (last .) "worker" }}{{ include "kvtide.hostsEngine" (first .) }}{{ end }}
{{- end -}}

{{/* Takes the chart's context and "head" or "worker". */}}
{{- define "kvtide.rayContainer" -}}
{{- $isHead := eq (last .) "head" -}}
name: ray
{{ include "kvtide.rayEnv" . }}
{{- with first . }}
{{- /* KubeRay's own probes need more of Ray than the image has. */}}
readinessProbe: {tcpSocket: {port: 6380}}
{{- /* `kvtide node --join` has no raylet while it waits for a head, and a restart would not bring one. */}}
{{- if or $isHead (not .Values.daemonSet.enabled) }}
startupProbe: {tcpSocket: {port: 6380}, periodSeconds: 2, failureThreshold: 150}
livenessProbe: {tcpSocket: {port: 6380}, timeoutSeconds: 5, failureThreshold: 12}
{{- end }}
{{- if or $isHead .Values.vllm.enabled }}
lifecycle:
  # A pod's containers are stopped at once, and the coordinator needs Ray while it drains.
  # vLLM begins to drain 5 s later, and needs the host tier.
  preStop: {exec: {command: [sleep, {{ add .Values.drainSeconds (ternary 10 5 .Values.vllm.enabled) | quote }}]}}
{{- end }}
{{- if .Values.daemonSet.enabled }}
command:
  - kvtide
  - node
  - --ip=$(POD_IP)
  {{- if not $isHead }}
  - --join={{ include "kvtide.name" . }}-ray.{{ .Release.Namespace }}.svc:6379
  {{- end }}
{{- end }}
{{- end }}
{{- end -}}

{{- define "kvtide.headPod" -}}
{{- $head := list . "head" -}}
{{ include "kvtide.pod" $head }}
  containers:
    - {{- include "kvtide.rayContainer" $head | nindent 6 }}
      {{- include "kvtide.container" . | nindent 6 }}
      resources: {{ toJson .Values.head.rayResources }}
      volumeMounts:
        {{- include "kvtide.mounts" $head | nindent 8 }}
        {{- if not .Values.daemonSet.enabled }}
        - {name: config, mountPath: /tmp/ray_bootstrap_config.yaml, subPath: ray_bootstrap_config.yaml}
        {{- end }}
    - name: coordinator
      {{- include "kvtide.container" . | nindent 6 }}
      command: [kvtide, serve, --config, /etc/kvtide/config/kvtide.yaml, --ray-address, "$(POD_IP):6379"]
      {{- include "kvtide.rayEnv" $head | nindent 6 }}
      ports:  # below the ephemeral range, from which Ray takes ports first
        - {name: grpc, containerPort: 9000}
        - {name: http, containerPort: 9090}
      # /livez passes while the workers join and load, so this covers only the time until the port opens.
      startupProbe: {httpGet: {path: /livez, port: http}, periodSeconds: 5, failureThreshold: 120}
      {{- if .Values.daemonSet.enabled }}
      # /readyz waits for engines, which are not the chart's. Without them `kvtide status` must still get through.
      readinessProbe: {tcpSocket: {port: grpc}, periodSeconds: 5}
      {{- else }}
      readinessProbe: {httpGet: {path: /readyz, port: http}, periodSeconds: 5, timeoutSeconds: 5}
      {{- end }}
      livenessProbe: {httpGet: {path: /livez, port: http}, timeoutSeconds: 5, failureThreshold: 6}
      resources: {{ toJson .Values.head.coordinatorResources }}
      # With no subPath, since Kubernetes never updates a file that is mounted so.
      volumeMounts:
        {{- include "kvtide.mounts" $head | nindent 8 }}
        - {name: config, mountPath: /etc/kvtide/config}
        - {name: auth, mountPath: /etc/kvtide/auth}
        {{- if .Values.store.volume }}
        - {name: store, mountPath: /store}
        {{- end }}
        {{- if .Values.tls.enabled }}
        - {name: tls, mountPath: /etc/kvtide/tls}
        {{- end }}
        {{- if .Values.tls.clientCASecret }}
        - {name: clients, mountPath: /etc/kvtide/clients}
        {{- end }}
  volumes:
    {{- include "kvtide.volumes" $head | nindent 4 }}
    {{- with .Values.store.volume }}
    - name: store
      {{- toYaml . | nindent 6 }}
    {{- end }}
    - name: config
      configMap: {name: {{ include "kvtide.name" . }}}
    - name: auth
      secret:
        secretName: {{ include "kvtide.authSecret" . | quote }}
        items: [{key: tokens.yaml, path: tokens.yaml}]
    {{- if .Values.tls.enabled }}
    - name: tls
      secret: {secretName: {{ include "kvtide.tlsSecret" . | quote }}}
    {{- end }}
    {{- with .Values.tls.clientCASecret }}
    - name: clients
      secret:
        secretName: {{ quote . }}
        items: [{key: ca.crt, path: ca.crt}]
    {{- end }}
{{- end -}}

{{- define "kvtide.workerPod" -}}
{{- $worker := list . "worker" -}}
{{- $memory := include "kvtide.workerMemory" . -}}
{{- $limits := merge (dict "memory" $memory) .Values.rdma.resources .Values.worker.extraResources -}}
{{- with include "kvtide.rayGpus" . | int -}}
{{- $_ := set $limits "nvidia.com/gpu" . -}}
{{- end -}}
{{- $security := deepCopy (.Values.securityContext | default dict) -}}
{{- /* RDMA pins the arena. Kubernetes gives capabilities only to root, so any other user needs a higher ulimit. */ -}}
{{- if and .Values.rdma.resources (eq (toString (dig "runAsUser" "" (.Values.podSecurityContext | default dict))) "0") -}}
{{- $capabilities := $security.capabilities | default dict -}}
{{- $_ := set $security "capabilities" (set $capabilities "add" (append ($capabilities.add | default list) "IPC_LOCK")) -}}
{{- end -}}
{{ include "kvtide.pod" $worker }}
  containers:
    - {{- include "kvtide.rayContainer" $worker | nindent 6 }}
      {{- include "kvtide.image" . | nindent 6 }}
      securityContext: {{ toJson $security }}
      terminationMessagePolicy: FallbackToLogsOnError
      resources:
        requests: {cpu: {{ .Values.worker.cpus }}, memory: {{ $memory }}}
        limits: {{ toJson $limits }}
      volumeMounts:
        {{- include "kvtide.mounts" $worker | nindent 8 }}
        {{- if .Values.store.volume }}
        - {name: store, mountPath: /store}
        {{- end }}
        {{- if .Values.disk.volume }}
        - {name: disk, mountPath: /disk}
        {{- end }}
        {{- if .Values.daemonSet.enabled }}
        - {name: socket, mountPath: /run/kvtide}
        {{- end }}
  {{- if .Values.vllm.enabled }}
    - {{- include "kvtide.vllmContainer" . | nindent 6 }}
  initContainers:
    - {{- include "kvtide.connectorContainer" . | nindent 6 }}
  {{- else if .Values.daemonSet.enabled }}
  initContainers:
    # The kubelet makes the folder for root. Only the host tier may write there, or another could take its socket's place.
    - name: socket-folder
      {{- include "kvtide.image" . | nindent 6 }}
      command: [install, --directory, --owner={{ int .Values.podSecurityContext.runAsUser }}, --mode=0755, /run/kvtide]
      securityContext:
        runAsNonRoot: false
        runAsUser: 0
        allowPrivilegeEscalation: false
        readOnlyRootFilesystem: true
        capabilities: {drop: [ALL], add: [CHOWN, FOWNER]}
      resources:
        requests: {cpu: 10m, memory: 32Mi}
        limits: {memory: 32Mi}
      volumeMounts:
        - {name: socket, mountPath: /run/kvtide}
  {{- end }}
  volumes:
    {{- include "kvtide.volumes" $worker | nindent 4 }}
    {{- with .Values.store.volume }}
    - name: store
      {{- toYaml . | nindent 6 }}
    {{- end }}
    {{- with .Values.disk.volume }}
    - name: disk
      {{- toYaml . | nindent 6 }}
    {{- end }}
    {{- if .Values.vllm.enabled }}
    - {name: connector, emptyDir: {}}
    - {name: shm, emptyDir: {medium: Memory}}
    {{- else if .Values.daemonSet.enabled }}
    - name: socket
      hostPath: {path: {{ quote .Values.daemonSet.socketFolder }}, type: DirectoryOrCreate}
    {{- end }}
{{- end -}}
