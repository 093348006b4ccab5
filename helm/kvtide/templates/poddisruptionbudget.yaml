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
{{- end }}
