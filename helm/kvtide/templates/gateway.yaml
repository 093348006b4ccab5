{{- if .Values.gateway.enabled }}
{{- $name := include "kvtide.gatewayName" . }}
{{- $gateway := list . "gateway" }}
{{- $secrets := include "kvtide.gatewaySecrets" . | fromYaml }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}
  labels:
    {{- include "kvtide.labels" . | nindent 4 }}
spec:
  replicas: {{ .Values.gateway.replicas }}
  strategy:  # by default Kubernetes stops a quarter of the pods before their replacements are ready
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  selector:
    matchLabels:
      {{- include "kvtide.gatewaySelector" . | nindent 6 }}
  template:
    {{- include "kvtide.pod" $gateway | nindent 4 }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              {{- include "kvtide.gatewaySelector" . | nindent 14 }}
      containers:
        - name: gateway
          {{- include "kvtide.container" . | nindent 10 }}
          command: [kvtide, gateway]
          args:
            - {{ include "kvtide.host" . }}:{{ .Values.service.port }}
            - --listen=0.0.0.0:8080
            - --metrics-listen=0.0.0.0:9091
            - --drain-s={{ int .Values.drainSeconds }}
            - --log-format={{ .Values.settings.log_format | default "text" }}
            {{- if .Values.settings.log_requests }}
            - --log-requests
            {{- end }}
            {{- if not .Values.tls.enabled }}
            - --allow-plaintext
            {{- end }}
            {{- with .Values.gateway.tokenizer }}
            - {{ print "--tokenizer=" . | replace "$" "$$" | toJson }}
            {{- end }}
            {{- if .Values.gateway.chatTemplate }}
            - --chat-template=/etc/kvtide/config/chat_template.jinja
            {{- end }}
            {{- range $volume, $secret := $secrets }}
            {{- range $flag, $key := $secret.flags }}
            - --{{ $flag }}=/etc/kvtide/{{ $volume }}/{{ $key }}
            {{- end }}
            {{- end }}
          env:
            {{- include "kvtide.env" (append $gateway dict) | nindent 12 }}
          ports:
            - {name: api, containerPort: 8080}
            - {name: http, containerPort: 9091}
          startupProbe: {httpGet: {path: /livez, port: http}, periodSeconds: 2, failureThreshold: 60}
          readinessProbe: {httpGet: {path: /health, port: http}, periodSeconds: 5, timeoutSeconds: 5}
          livenessProbe: {httpGet: {path: /livez, port: http}, timeoutSeconds: 5, failureThreshold: 6}
          lifecycle:
            # It takes no connection after SIGTERM, and the Service may not have dropped its address yet.
            preStop: {exec: {command: [sleep, "5"]}}
          resources: {{ toJson .Values.gateway.resources }}
          volumeMounts:
            {{- include "kvtide.mounts" $gateway | nindent 12 }}
            - {name: config, mountPath: /etc/kvtide/config}
            {{- range $volume, $_ := $secrets }}
            - {name: {{ $volume }}, mountPath: /etc/kvtide/{{ $volume }}}
            {{- end }}
      volumes:
        {{- include "kvtide.volumes" $gateway | nindent 8 }}
        - name: config
          configMap: {name: {{ include "kvtide.name" . }}}
        {{- range $volume, $secret := $secrets }}
        - name: {{ $volume }}
          secret:
            secretName: {{ quote $secret.name }}
            items:
              {{- range $secret.flags }}
              - {key: {{ . }}, path: {{ . }}}
              {{- end }}
        {{- end }}
{{- end }}
