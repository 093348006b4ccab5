{{- define "kvtide.rayStartParams" -}}
node-ip-address: $POD_IP  # or Ray would look for its route to a public DNS server
node-manager-port: "6380"
object-store-memory: "83886080"  # Ray's least; KV never passes through it
resources: "'{\"TPU\": 0}'"  # the one accelerator whose detection asks a metadata server
{{- end -}}

{{- if not .Values.daemonSet.enabled }}
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: {{ include "kvtide.name" . }}
  labels:
    {{- include "kvtide.labels" . | nindent 4 }}
spec:
  rayVersion: 2.60.0
  authOptions:
    mode: token
    secretName: {{ include "kvtide.authSecret" . | quote }}
  # KubeRay replaces every pod when anything in this spec changes, other than the three numbers of replicas.
  upgradeStrategy:
    type: Recreate
  headGroupSpec:
    # The head is not ready until the workers have joined, and they find it through this Service.
    headService:
      spec: {clusterIP: None, publishNotReadyAddresses: true}
    rayStartParams:
      {{- include "kvtide.rayStartParams" . | nindent 6 }}
      num-cpus: "0"  # so that it gets no rank
      num-gpus: "0"
      include-dashboard: "false"
      no-monitor: "true"
    template:
      {{- include "kvtide.headPod" . | nindent 6 }}
  workerGroupSpecs:
    - groupName: ranks
      replicas: {{ .Values.worker.replicas }}
      minReplicas: {{ .Values.worker.replicas }}
      maxReplicas: {{ .Values.worker.replicas }}
      rayStartParams:
        {{- include "kvtide.rayStartParams" . | nindent 8 }}
        num-cpus: {{ quote .Values.worker.cpus }}
        num-gpus: {{ include "kvtide.rayGpus" . | quote }}
      template:
        {{- include "kvtide.workerPod" . | nindent 8 }}
{{- end }}
