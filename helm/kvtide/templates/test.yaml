apiVersion: v1
kind: Pod
metadata:
  name: {{ include "kvtide.name" . }}-test
  labels:
    {{- include "kvtide.labels" . | nindent 4 }}
    app.kubernetes.io/component: test
  annotations:
    helm.sh/hook: test
spec:
  {{- include "kvtide.podBasics" . | nindent 2 }}
  securityContext: {{ toJson .Values.podSecurityContext }}
  restartPolicy: Never
  containers:
    - name: test
      {{- include "kvtide.container" . | nindent 6 }}
      command:
        - python
        - -c
        - |
          import json, os, sys
          from kvtide_service import Client

          address, ranks, access = sys.argv[1:]
          with Client(address, token=os.environ["KVTIDE_TOKEN"], **json.loads(access)) as kv:
          {{- if .Values.daemonSet.enabled }}
              status = kv.status()
          tiers = sum(bool(node.incarnation) for node in status.nodes)
          print(f"{tiers} of {len(status.nodes)} host tiers are up; engines have {len(status.ranks)} ranks")
          sys.exit(not tiers or tiers != len(status.nodes))
          {{- else if .Values.vllm.enabled }}
              kv.wait_ready(timeout=240)
              kv.release(lease := kv.admit([1, 2, 3], max_new_tokens=8, timeout=60))
              found = len({rank.node for rank in kv.status().ranks})
          print(f"admitted to {lease.address}; {found} of {ranks} workers have an engine")
          sys.exit(not lease.address or found != int(ranks))
          {{- else }}
              kv.wait_ready(timeout=240)
              tokens = kv.generate([1, 2, 3], max_new_tokens=8, ignore_eos=True).tokens
              found = len(kv.status().ranks)
          print(f"generated {len(tokens)} of 8 tokens; {found} of {ranks} ranks are up")
          sys.exit(len(tokens) != 8 or found != int(ranks))
          {{- end }}
      args:
        - {{ include "kvtide.host" . }}:{{ .Values.service.port }}
        - {{ include "kvtide.ranks" . | quote }}
        {{- $access := ternary (dict "tls_ca" "/etc/kvtide/tls/ca.crt") (dict "allow_plaintext" true) .Values.tls.enabled }}
        {{- if .Values.tls.testClientSecret }}
        {{- $access = merge $access (dict "tls_cert" "/etc/kvtide/client/tls.crt" "tls_key" "/etc/kvtide/client/tls.key") }}
        {{- end }}
        - {{ toJson $access | quote }}
      env:
        - name: KVTIDE_TOKEN
          valueFrom: {secretKeyRef: {name: {{ include "kvtide.authSecret" . | quote }}, key: operator}}
      resources:
        requests: {cpu: 100m, memory: 256Mi}
        limits: {memory: 256Mi}
  {{- if .Values.tls.enabled }}
      volumeMounts:
        - {name: tls, mountPath: /etc/kvtide/tls}
        {{- if .Values.tls.testClientSecret }}
        - {name: client, mountPath: /etc/kvtide/client}
        {{- end }}
  volumes:
    - name: tls
      secret:
        secretName: {{ include "kvtide.tlsSecret" . | quote }}
        items: [{key: ca.crt, path: ca.crt}]
    {{- with .Values.tls.testClientSecret }}
    - name: client
      secret: {secretName: {{ quote . }}}
    {{- end }}
  {{- end }}
