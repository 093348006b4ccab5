{{/* KubeRay shortens names past 50 characters, and a Service's name has no dots and starts with a letter. */}}
{{- define "kvtide.name" -}}
{{- $name := ternary .Release.Name (print "kvtide-" .Release.Name) (hasPrefix "kvtide" .Release.Name) -}}
{{- if or (gt (len $name) 40) (contains "." $name) -}}
{{- $name = printf "%s-%s" ($name | replace "." "-" | trunc 33 | trimAll "-") (sha256sum $name | trunc 6) -}}
{{- end -}}
{{- $name -}}
{{- end -}}

{{- define "kvtide.selector" -}}
app.kubernetes.io/name: kvtide
app.kubernetes.io/instance: {{ quote .Release.Name }}
{{- end -}}

{{/* The head and the workers, but not the gateways or the pod of `helm test`. */}}
{{- define "kvtide.rayPods" -}}
matchLabels:
  {{- include "kvtide.selector" . | nindent 2 }}
matchExpressions:
  - {key: app.kubernetes.io/component, operator: In, values: [head, worker]}
{{- end -}}

{{- define "kvtide.labels" -}}
{{ include "kvtide.selector" . }}
app.kubernetes.io/version: {{ quote .Chart.AppVersion }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- with .Values.labels }}
{{ toYaml . }}
{{- end }}
{{- end -}}

{{- define "kvtide.host" -}}
{{ include "kvtide.name" . }}.{{ .Release.Namespace }}.svc
{{- end -}}

{{- define "kvtide.authSecret" -}}
{{ .Values.auth.existingSecret | default (print (include "kvtide.name" .) "-auth") }}
{{- end -}}

{{- define "kvtide.tlsSecret" -}}
{{ .Values.tls.existingSecret | default (print (include "kvtide.name" .) "-tls") }}
{{- end -}}

{{/* Empty if the engines are behind connectors. Ray's container then has only the host tier. */}}
{{- define "kvtide.hostsEngine" -}}
{{ if not (or .Values.vllm.enabled .Values.daemonSet.enabled) }}true{{ end }}
{{- end -}}

{{- define "kvtide.rayGpus" -}}
{{ if include "kvtide.hostsEngine" . }}{{ .Values.worker.gpus }}{{ else }}0{{ end }}
{{- end -}}

{{- define "kvtide.ranksPerWorker" -}}
{{ max 1 (include "kvtide.rayGpus" .) }}
{{- end -}}

{{- define "kvtide.ranks" -}}
{{ mul .Values.worker.replicas (include "kvtide.ranksPerWorker" .) }}
{{- end -}}

{{/* A number with or without a unit, such as 40Gi, 40GB or 500m. */}}
{{- define "kvtide.quantity" -}}
{{- if kindIs "string" . -}}
{{- $unit := regexFind "[A-Za-z]*$" . -}}
{{- $units := dict "" 1 "m" 1e-3 "k" 1e3 "M" 1e6 "G" 1e9 "T" 1e12 "Ki" 1024 "Mi" 1048576 "Gi" 1073741824 "Ti" 1099511627776 -}}
{{- mulf (trimSuffix $unit .) (get $units (trimSuffix "B" $unit)) -}}
{{- else -}}
{{- . -}}
{{- end -}}
{{- end -}}

{{- define "kvtide.bytes" -}}
{{ include "kvtide.quantity" . | float64 | int64 }}
{{- end -}}

{{/*
The limit under which the budget comes out at hostSize. kvtide stays below 95% of the limit, where Ray starts to kill,
and first takes off what is in use (Ray's daemons: 1Gi is allowed), a reserve of 512Mi, and 1Gi for each rank.
*/}}
{{- define "kvtide.workerMemory" -}}
{{- $rank := include "kvtide.hostsEngine" . | empty | ternary 0 (include "kvtide.bytes" .Values.worker.rankMemory) -}}
{{- $bytes := add (include "kvtide.bytes" .Values.hostSize) (mul $rank (include "kvtide.ranksPerWorker" .)) 1610612736 -}}
{{ divf $bytes 0.95 1048576 | ceil | int64 }}Mi
{{- end -}}

{{/* The coordinator's settings. Users' text reaches it in this file, never through a shell or a variable. */}}
{{- define "kvtide.config" -}}
{{- $config := dict
  "host_size" (include "kvtide.bytes" .Values.hostSize | int64)
  "drain_s" .Values.drainSeconds
  "listen" "0.0.0.0:9000"
  "metrics_listen" "0.0.0.0:9090"
  "tokens_file" "/etc/kvtide/auth/tokens.yaml"
  "allow_plaintext" (or (not .Values.tls.enabled) (.Values.settings.allow_plaintext | default false))
  "follow_config" true
-}}
{{- if include "kvtide.hostsEngine" . -}}
{{- $config = merge $config (dict "model" .Values.model "device" (ternary "cuda" "cpu" (gt (int .Values.worker.gpus) 0))) -}}
{{- else -}}
{{- $_ := set $config "engine" "none" -}}
{{- end -}}
{{- if .Values.daemonSet.enabled -}}
{{- $config = merge $config (dict "socket" "/run/kvtide/kvtide.sock" "socket_group" (int .Values.daemonSet.group | toString)) -}}
{{- else -}}
{{- $_ := set $config "nodes" .Values.worker.replicas -}}
{{- end -}}
{{- if .Values.settings.expert_parallel -}}
{{- /* Such a group cannot grow, so scaling must restart it. */ -}}
{{- $_ := set $config "ranks" (include "kvtide.ranks" . | int) -}}
{{- end -}}
{{- if and .Values.rdma.resources (not .Values.settings.peer_transport) -}}
{{- $_ := set $config "peer_transport" "nixl" -}}
{{- end -}}
{{- if or .Values.store.url .Values.store.volume -}}
{{- $_ := set $config "store" (.Values.store.url | default "file:///store") -}}
{{- end -}}
{{- if .Values.disk.volume -}}
{{- $config = merge $config (dict "disk_path" "/disk" "disk_size" (include "kvtide.bytes" .Values.disk.size | int64)) -}}
{{- end -}}
{{- if .Values.tls.enabled -}}
{{- $config = merge $config (dict "tls_cert" "/etc/kvtide/tls/tls.crt" "tls_key" "/etc/kvtide/tls/tls.key") -}}
{{- end -}}
{{- if .Values.tls.clientCASecret -}}
{{- $_ := set $config "tls_client_ca" "/etc/kvtide/clients/ca.crt" -}}
{{- end -}}
{{- toYaml (merge $config .Values.settings) -}}
{{- end -}}

{{/* The Secret with a certificate for a Service. Takes the chart's context, the Service's name, and more DNS names. */}}
{{- define "kvtide.certificate" -}}
{{- $name := index . 1 -}}
{{- $extraNames := index . 2 -}}
{{- with index . 0 -}}
{{- $host := print $name "." .Release.Namespace -}}
{{- $names := concat (list $name $host (print $host ".svc") (print $host ".svc.cluster.local") "localhost") $extraNames -}}
{{- $kept := lookup "v1" "Secret" .Release.Namespace (print $name "-tls") -}}
apiVersion: v1
kind: Secret
type: kubernetes.io/tls
metadata:
  name: {{ $name }}-tls
  labels:
    {{- include "kvtide.labels" . | nindent 4 }}
  annotations:
    kvtide/names: {{ join "," $names | quote }}
data:
  {{- if eq (dig "metadata" "annotations" "kvtide/names" "" $kept) (join "," $names) }}
  {{- toYaml $kept.data | nindent 2 }}
  {{- else }}
  {{- /* The CA's key is thrown away, so a client that trusts it trusts this one certificate. */}}
  {{- $ca := genCA (print $name "-ca") 3650 }}
  {{- $certificate := genSignedCert $name (list "127.0.0.1") $names 3650 $ca }}
  ca.crt: {{ b64enc $ca.Cert }}
  tls.crt: {{ b64enc $certificate.Cert }}
  tls.key: {{ b64enc $certificate.Key }}
  {{- end }}
{{- end -}}
{{- end -}}
