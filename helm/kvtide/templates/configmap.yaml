{{- include "kvtide.check" . -}}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "kvtide.name" . }}
  labels:
    {{- include "kvtide.labels" . | nindent 4 }}
data:
  kvtide.yaml: {{ include "kvtide.config" . | toJson }}
  {{- if not .Values.daemonSet.enabled }}
  # Without this file in its home, Ray's head asks the clouds' metadata addresses what it runs on.
  ray_bootstrap_config.yaml: "{}"
  {{- end }}
  {{- with .Values.gateway.chatTemplate }}
  chat_template.jinja: {{ toJson . }}
  {{- end }}
