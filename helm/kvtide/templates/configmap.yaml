apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "kvtide.name" . }}
  labels:
    {{- include "kvtide.labels" . | nindent 4 }}
data:
  kvtide.yaml: {{ include "kvtide.config" . | toJson }}
  # Without this file in its home, Ray's head asks the clouds' metadata addresses what it runs on.
  ray_bootstrap_config.yaml: "{}"
  {{- with .Values.gateway.chatTemplate }}
  chat_template.jinja: {{ toJson . }}
  {{- end }}
