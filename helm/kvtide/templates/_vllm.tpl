{{/* Copies the connector out of kvtide's image, so that vLLM's image is the official one and the versions agree. */}}
{{- define "kvtide.connectorContainer" -}}
name: connector
{{ include "kvtide.container" . }}
command:
  - python
  - -c
  - |
    import importlib.util, os, shutil
    for name in "kvtide", "kvtide_service", "msgpack":
        shutil.copytree(os.path.dirname(importlib.util.find_spec(name).origin), f"/connector/{name}", dirs_exist_ok=True)
resources:
  requests: {cpu: 100m, memory: 128Mi}
  limits: {memory: 128Mi}
volumeMounts:
  - {name: connector, mountPath: /connector}
{{- end -}}

{{/* A pod's containers share its abstract sockets and its user, which is all that the connector needs. */}}
{{- define "kvtide.vllmContainer" -}}
{{- $worker := list . "worker" -}}
{{- $options := merge (dict "address" "http://POD_IP:8000") .Values.vllm.options (pick .Values.settings "socket") -}}
{{- $connector := dict "kv_connector" "KVTideConnector" "kv_connector_module_path" "kvtide_service.connectors.vllm" "kv_role" "kv_both" "kv_connector_extra_config" $options -}}
{{- $memory := include "kvtide.bytes" .Values.vllm.memory -}}
name: vllm
image: {{ quote .Values.vllm.image }}
securityContext: {{ toJson .Values.securityContext }}
command: [vllm, serve]
args:
  {{- range prepend .Values.vllm.args .Values.model }}
  - {{ . | replace "$" "$$" | toJson }}
  {{- end }}
  - --port=8000
  - --shutdown-timeout={{ int .Values.drainSeconds }}  # without it, vLLM aborts its requests at SIGTERM
  - --kv-transfer-config
  - {{ toJson $connector | replace "$" "$$" | replace "http://POD_IP:" "http://$(POD_IP):" | toJson }}
env:
  - name: POD_IP
    valueFrom: {fieldRef: {fieldPath: status.podIP}}
  - name: VLLM_API_KEY
    valueFrom: {secretKeyRef: {name: {{ include "kvtide.authSecret" . | quote }}, key: vllm}}
  {{- /* torch asks for the user's name, and this image has none for the pod's. */}}
  {{- include "kvtide.env" (append $worker (dict "VLLM_NO_USAGE_STATS" "1" "PYTHONPATH" "/connector" "USER" "kvtide")) | nindent 2 }}
ports:
  - {name: vllm, containerPort: 8000}
startupProbe: {httpGet: {path: /health, port: vllm}, periodSeconds: 10, failureThreshold: 360}
livenessProbe: {httpGet: {path: /health, port: vllm}, timeoutSeconds: 5, failureThreshold: 6}
lifecycle:
  # vLLM takes no request after SIGTERM, and a frontend may just have been given its address.
  preStop: {exec: {command: [sleep, "5"]}}
resources:
  requests: {cpu: {{ .Values.vllm.cpus }}, memory: {{ quote $memory }}}
  limits: {{ merge (dict "memory" $memory "nvidia.com/gpu" .Values.worker.gpus) .Values.vllm.extraResources | toJson }}
volumeMounts:
  {{- include "kvtide.mounts" $worker | nindent 2 }}
  - {name: connector, mountPath: /connector}
  - {name: shm, mountPath: /dev/shm}
{{- end -}}
