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
{{- $_ := set $data "tokens.yaml" (dict "operator" (b64dec $data.operator) "tenants" $tenants | toYaml | b64enc) }}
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
{{- $names := include "kvtide.tlsNames" . }}
{{- $kept := lookup "v1" "Secret" .Release.Namespace (include "kvtide.tlsSecret" .) }}
---
apiVersion: v1
kind: Secret
type: kubernetes.io/tls
metadata:
  name: {{ include "kvtide.tlsSecret" . }}
  labels:
    {{- include "kvtide.labels" . | nindent 4 }}
  annotations:
    kvtide/names: {{ quote $names }}
data:
  {{- if eq (dig "metadata" "annotations" "kvtide/names" "" $kept) $names }}
  {{- toYaml $kept.data | nindent 2 }}
  {{- else }}
  {{- /* The CA's key is thrown away, so a client that trusts it trusts this one certificate. */}}
  {{- $ca := genCA (print $name "-ca") 3650 }}
  {{- $certificate := genSignedCert $name (list "127.0.0.1") (concat (splitList "," $names)) 3650 $ca }}
  ca.crt: {{ b64enc $ca.Cert }}
  tls.crt: {{ b64enc $certificate.Cert }}
  tls.key: {{ b64enc $certificate.Key }}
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
