{{- if .Values.disruptionBudget.enabled }}
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ include "kvtide.name" . }}
  labels:
    {{- include "kvtide.labels" . | nindent 4 }}
spec:
  unhealthyPodEvictionPolicy: AlwaysAllow
  {{- if .Values.daemonSet.enabled }}
  # A drain leaves a DaemonSet's pods alone.
  maxUnavailable: {{ .Values.disruptionBudget.maxUnavailable }}
  selector:
    matchLabels:
      {{- include "kvtide.selector" . | nindent 6 }}
      app.kubernetes.io/component: head
  {{- else }}
  # Kubernetes cannot work out maxUnavailable for pods whose owner is a RayCluster.
  minAvailable: {{ sub (add1 .Values.worker.replicas) .Values.disruptionBudget.maxUnavailable | max 0 }}
  selector:
    {{- include "kvtide.rayPods" . | nindent 4 }}
  {{- end }}
{{- if .Values.gateway.enabled }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ include "kvtide.gatewayName" . }}
  labels:
    {{- include "kvtide.labels" . | nindent 4 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "kvtide.gatewaySelector" . | nindent 6 }}
{{- end }}
{{- end }}
