{{- $name := include "kvtide.name" . }}
{{- if not .Values.auth.existingSecret }}
{{- $kept := (lookup "v1" "Secret" .Release.Namespace (include "kvtide.authSecret" .)).data | default dict }}
{{- $data := dict }}
{{- $tenants := dict }}
{{- range list "operator" "auth_token" (ternary "vllm" "" .Values.vllm.enabled) | compact }}
{{- $_ := set $data . (get $kept . | default (randAlphaNum 48 | b64enc)) }}
{{- end }}
{{- range .Values.auth.tenants }}
{{- $key := print "tenant-" . }}
{{- $_ := set $data $key (get $kept $key | default (randAlphaNum 48 | b64enc)) }}
{{- $_ := set $tenants . (get $data $key | b64dec) }}
{{- end }}
{{- $file := dict "operator" (b64dec $data.operator) "tenants" $tenants "weights" (.Values.auth.weights | default dict) }}
{{- $_ := set $data "tokens.yaml" (toYaml $file | b64enc) }}
---
apiVersion: v1
kind: Secret
metadata:
  name: {{ include "kvtide.authSecret" . }}
  labels:
    {{- include "kvtide.labels" . | nindent 4 }}
data:
  {{- toYaml $data | nindent 2 }}
{{- end }}

{{- if and .Values.tls.enabled (not .Values.tls.existingSecret) }}
---
{{ include "kvtide.certificate" (list . $name .Values.tls.extraNames) }}
{{- if and .Values.gateway.enabled (not .Values.gateway.tlsSecret) }}
---
{{ include "kvtide.certificate" (list . (include "kvtide.gatewayName" .) .Values.gateway.extraNames) }}
{{- end }}
{{- end }}

{{- with .Values.huggingFace.token }}
---
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}-hf
  labels:
    {{- include "kvtide.labels" $ | nindent 4 }}
data:
  token: {{ b64enc . | quote }}
{{- end }}
