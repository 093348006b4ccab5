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

{{- define "kvtide.ranksPerWorker" -}}
{{ max 1 (include "kvtide.rayGpus" .) }}
{{- end -}}

{{/* With vLLM, Ray's container has only the host tier. */}}
{{- define "kvtide.rayGpus" -}}
{{ ternary 0 .Values.worker.gpus .Values.vllm.enabled }}
{{- end -}}

{{- define "kvtide.ranks" -}}
{{- $ranks := mul .Values.worker.replicas (include "kvtide.ranksPerWorker" .) -}}
{{- if gt $ranks 1024 -}}
{{- fail (printf "worker.replicas and worker.gpus come to %d ranks, and kvtide runs up to 1024." $ranks) -}}
{{- end -}}
{{- $ranks -}}
{{- end -}}

{{/* A size that the schema has accepted, in bytes. */}}
{{- define "kvtide.bytes" -}}
{{- if kindIs "string" . -}}
{{- $unit := regexFind "[A-Za-z]*$" . -}}
{{- $units := dict "" 1 "M" 1e6 "G" 1e9 "T" 1e12 "Mi" 1048576 "Gi" 1073741824 "Ti" 1099511627776 -}}
{{- mulf (trimSuffix $unit .) (get $units (trimSuffix "B" $unit)) | int64 -}}
{{- else -}}
{{- int64 . -}}
{{- end -}}
{{- end -}}

{{/* Stops at numbers that the schema accepts and that most likely mean something else. */}}
{{- define "kvtide.checkNumbers" -}}
{{- $sizes := dict
  "hostSize" .Values.hostSize
  "disk.size" .Values.disk.size
  "vllm.memory" .Values.vllm.memory
  "settings.device_size" .Values.settings.device_size
  "settings.max_request_memory" .Values.settings.max_request_memory
-}}
{{- $resources := dict
  "head.rayResources" .Values.head.rayResources
  "head.coordinatorResources" .Values.head.coordinatorResources
  "gateway.resources" .Values.gateway.resources
-}}
{{- range $name, $kinds := $resources -}}
{{- range $kind, $amounts := $kinds -}}
{{- if kindIs "map" $amounts -}}
{{- $_ := set $sizes (printf "%s.%s.memory" $name $kind) $amounts.memory -}}
{{- end -}}
{{- end -}}
{{- end -}}
{{- range $name, $size := $sizes -}}
{{- if and (regexMatch "^[0-9.]+$" (toString $size)) (gt (float64 $size) 0.0) (lt (float64 $size) 1e6) -}}
{{- fail (printf "%s cannot be %v: with no unit that is %v bytes. Add the unit, as in %vGi." $name $size $size $size) -}}
{{- end -}}
{{- end -}}
{{- range .Values.settings.max_attention_window -}}
{{- if lt (int .) 16 -}}
{{- fail (printf "settings.max_attention_window has a window of %v, as a thousands separator gives. Write [4096], not [4,096]." .) -}}
{{- end -}}
{{- end -}}
{{- end -}}

{{/*
The limit under which the budget comes out at hostSize. kvtide stays below 95% of the limit, where Ray starts to kill,
and first takes off what is in use (Ray's daemons: 1Gi is allowed), a reserve of 512Mi, and 1Gi for each rank.
*/}}
{{- define "kvtide.workerMemory" -}}
{{- $rank := include "kvtide.bytes" .Values.worker.rankMemory | int64 -}}
{{- if lt $rank 1073741824 -}}
{{- fail (printf "worker.rankMemory cannot be %v: a rank needs at least 1Gi." .Values.worker.rankMemory) -}}
{{- end -}}
{{- $rank = ternary 0 $rank .Values.vllm.enabled -}}
{{- $bytes := add (include "kvtide.bytes" .Values.hostSize) (mul $rank (include "kvtide.ranksPerWorker" .)) 1610612736 -}}
{{ divf $bytes 0.95 1048576 | ceil | int64 }}Mi
{{- end -}}

{{/* The coordinator's settings. Users' text reaches it in this file, never through a shell or a variable. */}}
{{- define "kvtide.config" -}}
{{- include "kvtide.checkNumbers" . -}}
{{- $config := dict
  "model" .Values.model
  "nodes" .Values.worker.replicas
  "ranks" (include "kvtide.ranks" . | int)
  "device" (ternary "cuda" "cpu" (gt (int .Values.worker.gpus) 0))
  "host_size" (include "kvtide.bytes" .Values.hostSize | int64)
  "drain_s" .Values.drainSeconds
  "listen" "0.0.0.0:9000"
  "metrics_listen" "0.0.0.0:9090"
  "tokens_file" "/etc/kvtide/auth/tokens.yaml"
  "allow_plaintext" (or (not .Values.tls.enabled) (.Values.settings.allow_plaintext | default false))
-}}
{{- if .Values.vllm.enabled -}}
{{- range $name := list "engine" "vllm_args" "expert_parallel" -}}
{{- if get $.Values.settings $name -}}
{{- fail (printf "settings.%s is for an engine in kvtide's ranks, and vllm.enabled runs `vllm serve` in their place. Keep one of the two." $name) -}}
{{- end -}}
{{- end -}}
{{- $config = merge (dict "engine" "none") (omit $config "model" "ranks" "device") -}}
{{- end -}}
{{- if .Values.disk.volume -}}
{{- $config = merge $config (dict "disk_path" "/disk" "disk_size" (include "kvtide.bytes" .Values.disk.size | int64)) -}}
{{- end -}}
{{- if .Values.tls.enabled -}}
{{- $config = merge $config (dict "tls_cert" "/etc/kvtide/tls/tls.crt" "tls_key" "/etc/kvtide/tls/tls.key") -}}
{{- else if .Values.tls.clientCASecret -}}
{{- fail "tls.clientCASecret asks for mutual TLS, so tls.enabled cannot be false." -}}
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
