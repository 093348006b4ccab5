{{/* Ends the ingress rules of either policy, and gives its egress. */}}
{{- define "kvtide.scrapersAndEgress" -}}
  {{- with .Values.networkPolicy.scrapers }}
  - ports: [{port: http}]
    from: {{ toJson . }}
  {{- end }}
egress:
  # Anywhere that weights may come from, but not the link-local range, where the metadata addresses are.
  - to:
      - namespaceSelector: {}
      - ipBlock: {cidr: 0.0.0.0/0, except: [169.254.0.0/16]}
  - ports: [{port: 53, protocol: UDP}, {port: 53, protocol: TCP}]  # a node's DNS cache is often in that range
  {{- range .Values.networkPolicy.extraEgress }}
  - {{ toJson . }}
  {{- end }}
{{- end -}}

{{- if .Values.networkPolicy.enabled }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "kvtide.name" . }}
  labels:
    {{- include "kvtide.labels" . | nindent 4 }}
spec:
  podSelector:
    {{- include "kvtide.rayPods" . | nindent 4 }}
  policyTypes: [Ingress, Egress]
  ingress:
    # Every port: Ray, the ranks and the host tiers listen on ephemeral ones.
    - from:
        - podSelector:
            {{- include "kvtide.rayPods" . | nindent 12 }}
    - ports: [{port: grpc}{{ if .Values.vllm.enabled }}, {port: vllm}{{ end }}]
      from:
        - podSelector:
            matchLabels:
              {{- include "kvtide.selector" . | nindent 14 }}
            matchExpressions:
              - {key: app.kubernetes.io/component, operator: In, values: [gateway, test]}
        {{- range .Values.networkPolicy.clients }}
        - {{ toJson . }}
        {{- end }}
  {{- include "kvtide.scrapersAndEgress" . | nindent 2 }}
{{- if .Values.gateway.enabled }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "kvtide.gatewayName" . }}
  labels:
    {{- include "kvtide.labels" . | nindent 4 }}
spec:
  podSelector:
    matchLabels:
      {{- include "kvtide.gatewaySelector" . | nindent 6 }}
  policyTypes: [Ingress, Egress]
  ingress:
    {{- with .Values.gateway.clients }}
    - ports: [{port: api}]
      from: {{ toJson . }}
    {{- end }}
  {{- include "kvtide.scrapersAndEgress" . | nindent 2 }}
{{- end }}
{{- end }}
