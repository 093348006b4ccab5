{{- if .Values.daemonSet.enabled }}
{{- $name := include "kvtide.name" . }}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ $name }}-worker
  labels:
    {{- include "kvtide.labels" . | nindent 4 }}
spec:
  # No surge: a node has one socket, one disk's folder and memory for one arena.
  updateStrategy:
    rollingUpdate: {maxUnavailable: {{ toJson .Values.daemonSet.maxUnavailable }}, maxSurge: 0}
  selector:
    matchLabels:
      {{- include "kvtide.selector" . | nindent 6 }}
      app.kubernetes.io/component: worker
  template:
    {{- include "kvtide.workerPod" . | nindent 4 }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}-head
  labels:
    {{- include "kvtide.labels" . | nindent 4 }}
spec:
  replicas: 1
  strategy: {type: Recreate}  # two heads would split the workers between them
  selector:
    matchLabels:
      {{- include "kvtide.selector" . | nindent 6 }}
      app.kubernetes.io/component: head
  template:
    {{- include "kvtide.headPod" . | nindent 4 }}
---
# Where the workers find Ray's head, also while the coordinator beside it restarts.
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}-ray
  labels:
    {{- include "kvtide.labels" . | nindent 4 }}
spec:
  publishNotReadyAddresses: true
  selector:
    {{- include "kvtide.selector" . | nindent 4 }}
    app.kubernetes.io/component: head
  ports:
    - {name: ray, port: 6379}
{{- end }}
