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
      {{- include "kvtide.rayPod" (list . "head") | nindent 6 }}
        containers:
          - {{- include "kvtide.rayContainer" . | nindent 12 }}
            resources: {{ toJson .Values.head.rayResources }}
            volumeMounts:
              {{- include "kvtide.mounts" . | nindent 14 }}
              - {name: config, mountPath: /tmp/ray_bootstrap_config.yaml, subPath: ray_bootstrap_config.yaml}
          - name: coordinator
            {{- include "kvtide.container" . | nindent 12 }}
            command: [kvtide, serve, --config, /etc/kvtide/config/kvtide.yaml, --ray-address, "$(POD_IP):6379"]
            env:
              {{- include "kvtide.rayEnv" . | nindent 14 }}
            ports:  # below the ephemeral range, from which Ray takes ports first
              - {name: grpc, containerPort: 9000}
              - {name: http, containerPort: 9090}
            # /livez passes while the workers join and load, so this covers only the time until the port opens.
            startupProbe: {httpGet: {path: /livez, port: http}, periodSeconds: 5, failureThreshold: 120}
            readinessProbe: {httpGet: {path: /readyz, port: http}, periodSeconds: 5, timeoutSeconds: 5}
            livenessProbe: {httpGet: {path: /livez, port: http}, timeoutSeconds: 5, failureThreshold: 6}
            resources: {{ toJson .Values.head.coordinatorResources }}
            terminationMessagePolicy: FallbackToLogsOnError
            volumeMounts:
              {{- include "kvtide.mounts" . | nindent 14 }}
              - {name: config, mountPath: /etc/kvtide/config}
              - {name: auth, mountPath: /etc/kvtide/auth}
              {{- if .Values.tls.enabled }}
              - {name: tls, mountPath: /etc/kvtide/tls}
              {{- end }}
              {{- if .Values.tls.clientCASecret }}
              - {name: clients, mountPath: /etc/kvtide/clients}
              {{- end }}
        volumes:
          {{- include "kvtide.volumes" . | nindent 10 }}
          - name: config
            configMap: {name: {{ include "kvtide.name" . }}}
          - name: auth
            secret:
              secretName: {{ include "kvtide.authSecret" . | quote }}
              items: [{key: tokens.yaml, path: tokens.yaml}]
          {{- if .Values.tls.enabled }}
          - name: tls
            secret: {secretName: {{ include "kvtide.tlsSecret" . | quote }}}
          {{- end }}
          {{- with .Values.tls.clientCASecret }}
          - name: clients
            secret:
              secretName: {{ quote . }}
              items: [{key: ca.crt, path: ca.crt}]
          {{- end }}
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
        {{- include "kvtide.rayPod" (list . "worker") | nindent 8 }}
          {{- with .Values.worker.runtimeClassName }}
          runtimeClassName: {{ quote . }}
          {{- end }}
          {{- if or .Values.worker.gpus .Values.disk.volume }}
          # Ranks share a host tier only within a pod, so a node's GPUs belong in one. So does its disk's folder.
          affinity:
            podAntiAffinity:
              requiredDuringSchedulingIgnoredDuringExecution:
                - topologyKey: kubernetes.io/hostname
                  labelSelector:
                    matchLabels:
                      {{- include "kvtide.selector" . | nindent 22 }}
                      app.kubernetes.io/component: worker
          {{- end }}
          containers:
            - {{- include "kvtide.rayContainer" . | nindent 14 }}
              resources:
                requests:
                  cpu: {{ .Values.worker.cpus }}
                  memory: {{ include "kvtide.workerMemory" . }}
                limits:
                  memory: {{ include "kvtide.workerMemory" . }}
                  {{- with include "kvtide.rayGpus" . | int }}
                  nvidia.com/gpu: {{ . }}
                  {{- end }}
              volumeMounts:
                {{- include "kvtide.mounts" . | nindent 16 }}
                {{- if .Values.disk.volume }}
                - {name: disk, mountPath: /disk}
                {{- end }}
          {{- if .Values.vllm.enabled }}
            - {{- include "kvtide.vllmContainer" . | nindent 14 }}
          initContainers:
            - {{- include "kvtide.connectorContainer" . | nindent 14 }}
          {{- end }}
          volumes:
            {{- include "kvtide.volumes" . | nindent 12 }}
            {{- with .Values.disk.volume }}
            - name: disk
              {{- toYaml . | nindent 14 }}
            {{- end }}
            {{- if .Values.vllm.enabled }}
            - {name: connector, emptyDir: {}}
            - {name: shm, emptyDir: {medium: Memory}}
            {{- end }}
