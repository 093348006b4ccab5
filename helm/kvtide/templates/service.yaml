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
---
# Apart from gRPC, so that a load balancer never exposes it, and so that it is scraped while kvtide is not ready.
apiVersion: v1
kind: Service
metadata:
  name: {{ include "kvtide.name" . }}-metrics
  labels:
    {{- include "kvtide.labels" . | nindent 4 }}
    app.kubernetes.io/component: metrics
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    {{- include "kvtide.selector" . | nindent 4 }}
    app.kubernetes.io/component: head
  ports:
    - {name: http, port: 9090, targetPort: http}
