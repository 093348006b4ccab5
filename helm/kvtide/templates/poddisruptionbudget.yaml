{{- if .Values.disruptionBudget.enabled }}
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ include "kvtide.name" . }}
  labels:
    {{- include "kvtide.labels" . | nindent 4 }}
spec:
  # Kubernetes cannot work out maxUnavailable for pods whose owner is a RayCluster.
  minAvailable: {{ sub (add1 .Values.worker.replicas) .Values.disruptionBudget.maxUnavailable | max 0 }}
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    {{- include "kvtide.rayPods" . | nindent 4 }}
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
