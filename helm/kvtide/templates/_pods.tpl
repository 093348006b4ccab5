{{/* What every pod has. */}}
{{- define "kvtide.pod" -}}
automountServiceAccountToken: false
enableServiceLinks: false  # a Service named kvtide would set KVTIDE_* variables
securityContext: {{ toJson .Values.podSecurityContext }}
{{- with .Values.serviceAccountName }}
serviceAccountName: {{ quote . }}
{{- end }}
{{- with .Values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ quote . }}
  {{- end }}
{{- end }}
{{- end -}}

{{/* What every container has. */}}
{{- define "kvtide.container" -}}
{{- $tag := .Values.image.tag | default .Chart.AppVersion -}}
image: {{ printf "%s:%s" .Values.image.repository $tag | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
securityContext: {{ toJson .Values.securityContext }}
{{- end -}}

{{- define "kvtide.env" -}}
- name: HOME
  value: /tmp
- name: HF_HOME
  value: /models/huggingface
- name: HF_HUB_DISABLE_TELEMETRY
  value: "1"
{{- if or .Values.huggingFace.token .Values.huggingFace.existingSecret }}
- name: HF_TOKEN
  valueFrom:
    secretKeyRef:
      name: {{ .Values.huggingFace.existingSecret | default (print (include "kvtide.name" .) "-hf") | quote }}
      key: token
{{- end }}
{{- range $name, $value := .Values.env }}
- name: {{ quote $name }}
  value: {{ $value | replace "$" "$$" | toJson }}  {{- /* or Kubernetes would expand $(NAME) */}}
{{- end }}
{{- end -}}

{{- define "kvtide.rayEnv" -}}
- name: POD_IP
  valueFrom: {fieldRef: {fieldPath: status.podIP}}
- name: RAY_AUTH_MODE
  value: token
- name: RAY_AUTH_TOKEN
  valueFrom: {secretKeyRef: {name: {{ include "kvtide.authSecret" . | quote }}, key: auth_token}}
- name: RAY_USAGE_STATS_ENABLED
  value: "0"
- name: RAY_USAGE_STATS_REPORT_URL  # Ray reports once that reporting is off. This is no URL, so that goes nowhere.
  value: disabled
- name: RAY_enable_worker_prestart  # an idle process for each CPU would eat into the host budget
  value: "0"
- name: RAY_prestart_worker_first_driver
  value: "0"
- name: OMP_WAIT_POLICY  # threads that spin for each other are very slow on cores that they share
  value: PASSIVE
- name: RAY_worker_niceness  # by default any other process would come before the ranks
  value: "0"
- name: RAY_max_kill_memory_buffer_bytes  # the memory monitor counts no shared memory as freed, and would kill too many
  value: "0"
- name: RAY_health_check_period_ms  # with the next, a silent node is given up after 20 s in place of 65
  value: "1000"
- name: RAY_health_check_timeout_ms
  value: "3000"
{{ include "kvtide.env" . }}
{{- end -}}

{{- define "kvtide.mounts" -}}
- {name: tmp, mountPath: /tmp}
- {name: weights, mountPath: /models}
{{- end -}}

{{- define "kvtide.volumes" -}}
- {name: tmp, emptyDir: {}}
- name: weights
  {{- .Values.weights.volume | default (dict "emptyDir" dict) | toYaml | nindent 2 }}
{{- end -}}

{{/* Takes the chart's context and "head" or "worker". Ends inside `spec`. */}}
{{- define "kvtide.rayPod" -}}
{{- $component := index . 1 -}}
{{- with index . 0 -}}
metadata:
  labels:
    {{- include "kvtide.labels" . | nindent 4 }}
    app.kubernetes.io/component: {{ $component }}
  annotations:
    {{- /* KubeRay replaces the pods when this object changes, so it must change with what they mount. */}}
    {{- $inputs := list (include "kvtide.config" .) .Values.auth .Values.tls .Values.huggingFace }}
    {{- merge (dict "checksum/config" (toJson $inputs | sha256sum)) .Values.podAnnotations | toYaml | nindent 4 }}
spec:
  {{- include "kvtide.pod" . | nindent 2 }}
  # The coordinator finds its Ray node by looking for the process. This also gives Ray's orphans a reaper.
  shareProcessNamespace: true
  terminationGracePeriodSeconds: {{ add .Values.drainSeconds 20 }}
  nodeSelector: {{ toJson (get .Values $component).nodeSelector }}
  tolerations: {{ toJson (get .Values $component).tolerations }}
{{- end -}}
{{- end -}}

{{- define "kvtide.rayStartParams" -}}
node-ip-address: $POD_IP  # or Ray would look for its route to a public DNS server
node-manager-port: "6380"
object-store-memory: "83886080"  # Ray's least; KV never passes through it
resources: "'{\"TPU\": 0}'"  # the one accelerator whose detection asks a metadata server
{{- end -}}

{{/* KubeRay gives this container its command. Its own probes need more of Ray than the image has. */}}
{{- define "kvtide.rayContainer" -}}
name: ray
{{ include "kvtide.container" . }}
env:
  {{- include "kvtide.rayEnv" . | nindent 2 }}
startupProbe: {tcpSocket: {port: 6380}, periodSeconds: 2, failureThreshold: 150}
readinessProbe: {tcpSocket: {port: 6380}}
livenessProbe: {tcpSocket: {port: 6380}, timeoutSeconds: 5, failureThreshold: 12}
lifecycle:
  # An upgrade stops every container at once, and the coordinator needs Ray and the ranks while it drains.
  # vLLM begins to drain 5 s later, and needs the host tier.
  preStop: {exec: {command: [sleep, {{ add .Values.drainSeconds (ternary 10 5 .Values.vllm.enabled) | quote }}]}}
{{- end -}}
