{{- define "kvtide.gatewayName" -}}
{{ include "kvtide.name" . }}-gateway
{{- end -}}

{{- define "kvtide.gatewaySelector" -}}
{{ include "kvtide.selector" . }}
app.kubernetes.io/component: gateway
{{- end -}}

{{- define "kvtide.gatewayUrl" -}}
{{ ternary "https" "http" .Values.tls.enabled }}://{{ include "kvtide.gatewayName" . }}.{{ .Release.Namespace }}.svc:{{ .Values.gateway.service.port }}
{{- end -}}

{{/* The chart gives the gateway a certificate of its own, so that the pods that face clients never hold the coordinator's key. */}}
{{- define "kvtide.gatewayTlsSecret" -}}
{{ .Values.gateway.tlsSecret | default .Values.tls.existingSecret | default (print (include "kvtide.gatewayName" .) "-tls") }}
{{- end -}}

{{/* The Secrets that a gateway mounts under /etc/kvtide, each with the only keys that it may see. */}}
{{- define "kvtide.gatewaySecrets" -}}
{{- if .Values.tls.enabled }}
gateway-tls: {name: {{ include "kvtide.gatewayTlsSecret" . | quote }}, flags: {tls-cert: tls.crt, tls-key: tls.key}}
service-ca: {name: {{ include "kvtide.tlsSecret" . | quote }}, flags: {tls-ca: ca.crt}}
{{- end }}
{{- if .Values.tls.clientCASecret }}
{{- if not .Values.gateway.clientSecret }}
{{- fail "With mutual TLS the gateway needs a certificate for the coordinator. Set gateway.clientSecret, or gateway.enabled to false." }}
{{- end }}
clients: {name: {{ quote .Values.tls.clientCASecret }}, flags: {tls-client-ca: ca.crt}}
client: {name: {{ quote .Values.gateway.clientSecret }}, flags: {client-cert: tls.crt, client-key: tls.key}}
{{- end }}
{{- if .Values.vllm.enabled }}
engine: {name: {{ include "kvtide.authSecret" . | quote }}, flags: {engine-key-file: vllm}}
{{- else if .Values.gateway.engineKeySecret }}
engine: {name: {{ quote .Values.gateway.engineKeySecret }}, flags: {engine-key-file: key}}
{{- end }}
{{- end -}}
