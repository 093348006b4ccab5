{{- if .Values.serviceMonitor.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ include "kvtide.name" . }}
  labels:
    {{- mergeOverwrite (include "kvtide.labels" . | fromYaml) .Values.serviceMonitor.labels | toYaml | nindent 4 }}
spec:
  selector:
    matchLabels:
      {{- include "kvtide.selector" . | nindent 6 }}
      app.kubernetes.io/component: metrics
  endpoints:
    - port: http
      interval: 15s
      relabelings:  # the dashboard and the alerts tell services apart by job
        - targetLabel: job
          replacement: {{ .Release.Namespace }}/{{ include "kvtide.name" . }}
{{- end }}
