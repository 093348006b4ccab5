{{/*
The parts of pods. Those that take a list take the chart's context and "head", "worker" or "gateway".

Nothing here may follow the coordinator's settings, the number of workers, the tokens or the certificates. Those are
mounted, and read again when they change. KubeRay replaces every pod when any part of a template changes.
*/}}

{{/* What every pod has. */}}
{{- define "kvtide.podBasics" -}}
automountServiceAccountToken: false
enableServiceLinks: false  # a Service named kvtide would set KVTIDE_* variables
{{- with .Values.serviceAccountName }}
serviceAccountName: {{ quote . }}
{{- end }}
{{- with .Values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ quote . }}
  {{- end }}
{{- end }}
{{- end -}}

{{/* A pod's template, up to its containers. Ends inside `spec`. */}}
{{- define "kvtide.pod" -}}
{{- $component := index . 1 -}}
{{- with index . 0 -}}
{{- $own := get .Values $component -}}
{{- $annotations := mergeOverwrite (dict) .Values.podAnnotations $own.podAnnotations -}}
{{- /* These two are read only at the start. */ -}}
{{- with .Values.huggingFace.token -}}
{{- $_ := set $annotations "checksum/hugging-face" (sha256sum .) -}}
{{- end -}}
{{- if and (eq $component "gateway") $own.chatTemplate -}}
{{- $_ := set $annotations "checksum/chat-template" (sha256sum $own.chatTemplate) -}}
{{- end -}}
{{- $security := deepCopy (.Values.podSecurityContext | default dict) -}}
{{- $affinity := deepCopy ($own.affinity | default dict) -}}
{{- if and (eq $component "worker") .Values.daemonSet.enabled -}}
{{- /* A file's owner can give it only a group that the owner is in. */ -}}
{{- $_ := set $security "supplementalGroups" (append ($security.supplementalGroups | default list) .Values.daemonSet.group) -}}
{{- else if and (eq $component "worker") (or $own.gpus .Values.disk.volume) -}}
{{- /* Ranks share a host tier only within a pod, so a node's GPUs belong in one. So does its disk's folder. */ -}}
{{- $workers := set (include "kvtide.selector" . | fromYaml) "app.kubernetes.io/component" "worker" -}}
{{- $apart := dict "topologyKey" "kubernetes.io/hostname" "labelSelector" (dict "matchLabels" $workers) -}}
{{- $rules := $affinity.podAntiAffinity | default dict -}}
{{- $required := "requiredDuringSchedulingIgnoredDuringExecution" -}}
{{- $_ := set $affinity "podAntiAffinity" (set $rules $required (append (get $rules $required | default list) $apart)) -}}
{{- end -}}
metadata:
  labels:
    {{- mergeOverwrite (include "kvtide.labels" . | fromYaml) ($own.podLabels | default dict) | toYaml | nindent 4 }}
    app.kubernetes.io/component: {{ $component }}
  annotations: {{ toJson $annotations }}
spec:
  {{- include "kvtide.podBasics" . | nindent 2 }}
  securityContext: {{ toJson $security }}
  nodeSelector: {{ toJson $own.nodeSelector }}
  tolerations: {{ toJson $own.tolerations }}
  affinity: {{ toJson $affinity }}
  {{- with $own.priorityClassName }}
  priorityClassName: {{ quote . }}
  {{- end }}
  {{- with $own.runtimeClassName }}
  runtimeClassName: {{ quote . }}
  {{- end }}
  terminationGracePeriodSeconds: {{ add .Values.drainSeconds 20 }}
  {{- if ne $component "gateway" }}
  # The coordinator finds its Ray node by looking for the process. This also gives Ray's orphans a reaper.
  shareProcessNamespace: true
  {{- end }}
{{- end -}}
{{- end -}}

{{- define "kvtide.image" -}}
{{- $name := printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) -}}
image: {{ list $name .Values.image.digest | compact | join "@" | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
{{- end -}}

{{/* What most containers have. */}}
{{- define "kvtide.container" -}}
{{ include "kvtide.image" . }}
securityContext: {{ toJson .Values.securityContext }}
terminationMessagePolicy: FallbackToLogsOnError
{{- end -}}

{{/*
Its list also has the container's default variables, which a user's replace. No name may come twice: Kubernetes's
server-side apply, which Helm 4 uses, refuses that.
*/}}
{{- define "kvtide.env" -}}
{{- $component := index . 1 -}}
{{- $variables := index . 2 -}}
{{- with index . 0 -}}
- name: HOME
  value: /tmp
- name: HF_HOME
  value: /models/huggingface
- name: HF_HUB_DISABLE_TELEMETRY
  value: "1"
{{- if or .Values.huggingFace.token .Values.huggingFace.existingSecret }}
- name: HF_TOKEN
  valueFrom:
    secretKeyRef:
      name: {{ .Values.huggingFace.existingSecret | default (print (include "kvtide.name" .) "-hf") | quote }}
      key: token
{{- end }}
{{- range list .Values.env (get .Values $component).env }}
{{- range $name, $value := . }}
{{- $_ := set $variables $name $value }}
{{- end }}
{{- end }}
{{- range $name, $value := $variables }}
- name: {{ quote $name }}
  {{- if kindIs "string" $value }}
  value: {{ $value | replace "$" "$$" | toJson }}  {{- /* or Kubernetes would expand $(NAME) */}}
  {{- else }}
  valueFrom: {{ toJson $value }}
  {{- end }}
{{- end }}
{{- end -}}
{{- end -}}

{{- define "kvtide.mounts" -}}
- {name: tmp, mountPath: /tmp}
- {name: weights, mountPath: /models}
{{- range (get (first .).Values (last .)).extraVolumeMounts }}
- {{ toJson . }}
{{- end }}
{{- end -}}

{{- define "kvtide.volumes" -}}
- {name: tmp, emptyDir: {}}
- name: weights
  {{- (first .).Values.weights.volume | default (dict "emptyDir" dict) | toYaml | nindent 2 }}
{{- range (get (first .).Values (last .)).extraVolumes }}
- {{ toJson . }}
{{- end }}
{{- end -}}
