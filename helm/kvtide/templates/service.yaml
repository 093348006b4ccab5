apiVersion: v1
kind: Service
metadata:
  name: {{ include "kvtide.name" . }}
  labels:
    {{- include "kvtide.labels" . | nindent 4 }}
  annotations: {{ toJson .Values.service.annotations }}
spec:
  type: {{ .Values.service.type }}
  selector:
    {{- include "kvtide.selector" . | nindent 4 }}
    app.kubernetes.io/component: head
  ports:
    - name: grpc
      port: {{ .Values.service.port }}
      targetPort: grpc
      appProtocol: {{ ternary "tls" "kubernetes.io/h2c" .Values.tls.enabled }}
{{- $scraped := dict "head" (include "kvtide.name" .) }}
{{- if .Values.gateway.enabled }}
{{- $_ := set $scraped "gateway" (include "kvtide.gatewayName" .) }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ include "kvtide.gatewayName" . }}
  labels:
    {{- include "kvtide.labels" . | nindent 4 }}
  annotations: {{ toJson .Values.gateway.service.annotations }}
spec:
  type: {{ .Values.gateway.service.type }}
  selector:
    {{- include "kvtide.gatewaySelector" . | nindent 4 }}
  ports:
    - name: api
      port: {{ .Values.gateway.service.port }}
      targetPort: api
      appProtocol: {{ ternary "https" "http" .Values.tls.enabled }}
{{- end }}
{{- range $component, $name := $scraped }}
---
# Apart from the API, so that a load balancer never exposes it, and so that it is scraped while kvtide is not ready.
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}-metrics
  labels:
    {{- include "kvtide.labels" $ | nindent 4 }}
    app.kubernetes.io/component: metrics
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    {{- include "kvtide.selector" $ | nindent 4 }}
    app.kubernetes.io/component: {{ $component }}
  ports:
    - {name: http, port: 9090, targetPort: http}
{{- end }}
