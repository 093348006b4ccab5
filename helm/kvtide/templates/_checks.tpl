{{/*
Stops at values that the schema accepts and that cannot work. Otherwise they would show only in a pod's log, or in
KubeRay's, since the API server does not check the pods of a RayCluster.
*/}}
{{- define "kvtide.check" -}}
{{- include "kvtide.checkNumbers" . -}}
{{- include "kvtide.checkMode" . -}}
{{- include "kvtide.checkSettings" . -}}
{{- include "kvtide.checkAccess" . -}}
{{- include "kvtide.checkVolumes" . -}}
{{- if .Values.vllm.enabled -}}
{{- include "kvtide.checkVllm" . -}}
{{- end -}}
{{- end -}}

{{/* Numbers that most likely mean something else, and requests above their limits. */}}
{{- define "kvtide.checkNumbers" -}}
{{- $sizes := dict
  "hostSize" .Values.hostSize
  "disk.size" .Values.disk.size
  "vllm.memory" .Values.vllm.memory
  "settings.device_size" .Values.settings.device_size
  "settings.max_request_memory" .Values.settings.max_request_memory
-}}
{{- $resources := dict
  "head.rayResources" .Values.head.rayResources
  "head.coordinatorResources" .Values.head.coordinatorResources
  "gateway.resources" .Values.gateway.resources
-}}
{{- range $name, $kinds := $resources -}}
{{- range $kind, $amounts := $kinds -}}
{{- if kindIs "map" $amounts -}}
{{- $_ := set $sizes (printf "%s.%s.memory" $name $kind) $amounts.memory -}}
{{- end -}}
{{- end -}}
{{- end -}}
{{- range $name, $size := $sizes -}}
{{- if and (regexMatch "^[0-9.]+$" (toString $size)) (gt (float64 $size) 0.0) (lt (float64 $size) 1e6) -}}
{{- fail (printf "%s cannot be %v: with no unit that is %v bytes. Add the unit, as in %vGi." $name $size $size $size) -}}
{{- end -}}
{{- end -}}
{{- range $name, $kinds := $resources -}}
{{- range $resource, $limit := ($kinds).limits -}}
{{- $request := get ($kinds.requests | default dict) $resource | default 0 -}}
{{- if gt (include "kvtide.quantity" $request | float64) (include "kvtide.quantity" $limit | float64) -}}
{{- fail (printf "%s requests %v of %s, and its limit is %v. Raise the limit too." $name $request $resource $limit) -}}
{{- end -}}
{{- end -}}
{{- end -}}
{{- range .Values.settings.max_attention_window -}}
{{- if lt (int .) 16 -}}
{{- fail (printf "settings.max_attention_window has a window of %v, as a thousands separator gives. Write [4096], not [4,096]." .) -}}
{{- end -}}
{{- end -}}
{{- end -}}

{{/* Who runs the model: kvtide's ranks, vLLM in the workers' pods, or engines in other pods. */}}
{{- define "kvtide.checkMode" -}}
{{- if and .Values.daemonSet.enabled .Values.vllm.enabled -}}
{{- fail "daemonSet.enabled serves engines that you deploy, and vllm.enabled deploys vLLM. Keep one of the two." -}}
{{- end -}}
{{- if .Values.daemonSet.enabled -}}
{{- if .Values.model -}}
{{- fail "model has no effect under daemonSet.enabled, where each engine has its own. Leave it out." -}}
{{- end -}}
{{- if .Values.settings.socket -}}
{{- fail "settings.socket has no effect under daemonSet.enabled. Set daemonSet.socketFolder." -}}
{{- end -}}
{{- if not (hasKey (.Values.podSecurityContext | default dict) "runAsUser") -}}
{{- fail "daemonSet.enabled needs podSecurityContext.runAsUser, who will own the socket's folder." -}}
{{- end -}}
{{- else if not .Values.model -}}
{{- fail "model is missing: a Hugging Face name, or a folder under /models." -}}
{{- end -}}
{{- if include "kvtide.hostsEngine" . -}}
{{- $ranks := include "kvtide.ranks" . | int -}}
{{- if gt $ranks 1024 -}}
{{- fail (printf "worker.replicas and worker.gpus come to %d ranks, and kvtide runs up to 1024." $ranks) -}}
{{- end -}}
{{- if and .Values.settings.expert_parallel (lt $ranks 2) -}}
{{- fail "settings.expert_parallel needs at least two ranks. Raise worker.gpus or worker.replicas." -}}
{{- end -}}
{{- $rank := include "kvtide.bytes" .Values.worker.rankMemory | int64 -}}
{{- if lt $rank 1073741824 -}}
{{- fail (printf "worker.rankMemory cannot be %v: a rank needs at least 1Gi." .Values.worker.rankMemory) -}}
{{- end -}}
{{- if and (not .Values.worker.gpus) (ge (include "kvtide.bytes" (.Values.settings.device_size | default 0) | int64) $rank) -}}
{{- fail "settings.device_size does not fit in worker.rankMemory, which holds a CPU rank's pool. Raise worker.rankMemory." -}}
{{- end -}}
{{- else -}}
{{- $mode := ternary "vllm.enabled" "daemonSet.enabled" .Values.vllm.enabled -}}
{{- range $name := list "engine" "vllm_args" "expert_parallel" -}}
{{- if get $.Values.settings $name -}}
{{- fail (printf "settings.%s is for an engine in kvtide's ranks, and under %s there are none. Keep one of the two." $name $mode) -}}
{{- end -}}
{{- end -}}
{{- if eq (toString .Values.settings.prefix_reuse) "false" -}}
{{- fail (printf "settings.prefix_reuse cannot be false under %s, where each engine decides what it reuses." $mode) -}}
{{- end -}}
{{- end -}}
{{- end -}}

{{/* Settings that `kvtide serve` would refuse together. */}}
{{- define "kvtide.checkSettings" -}}
{{- $settings := .Values.settings -}}
{{- range $name := list "vllm_args" "expert_parallel" -}}
{{- if and (get $settings $name) (has ($settings.engine | default "transformers") (list "transformers" "checking")) -}}
{{- fail (printf "settings.%s needs settings.engine: vllm." $name) -}}
{{- end -}}
{{- end -}}
{{- with regexFind `(^|\s)(-[tpd]p|--(tensor|pipeline|data).parallel.size)[\s=]+([2-9]|[1-9][0-9])` ($settings.vllm_args | default "") -}}
{{- fail "settings.vllm_args cannot set a parallel size: each of kvtide's ranks has one GPU. Set worker.gpus, or use vllm.enabled." -}}
{{- end -}}
{{- if and $settings.events_replay_listen (not $settings.events_listen) -}}
{{- fail "settings.events_replay_listen needs settings.events_listen." -}}
{{- end -}}
{{- range $name := list "events_listen" "events_replay_listen" "events_connect" -}}
{{- $address := get $settings $name -}}
{{- if and $address $.Values.tls.enabled (not $settings.allow_plaintext) (not (regexMatch `^(localhost|127\.[0-9.]+|\[::1\]):` $address)) -}}
{{- fail (printf "settings.%s sends every prompt in clear text. Set settings.allow_plaintext if only the router can read it." $name) -}}
{{- end -}}
{{- end -}}
{{- if and .Values.rdma.resources (ne ($settings.peer_transport | default "nixl") "nixl") -}}
{{- fail (printf "rdma.resources asks for devices that settings.peer_transport: %s would not use. Keep one of the two." $settings.peer_transport) -}}
{{- end -}}
{{- end -}}

{{- define "kvtide.checkAccess" -}}
{{- if and .Values.tls.clientCASecret (not .Values.tls.enabled) -}}
{{- fail "tls.clientCASecret asks for mutual TLS, so tls.enabled cannot be false." -}}
{{- end -}}
{{- if and .Values.auth.weights .Values.auth.existingSecret -}}
{{- fail "auth.weights has no effect with auth.existingSecret. Put the weights in that Secret's tokens.yaml." -}}
{{- end -}}
{{- range $tenant, $_ := .Values.auth.weights -}}
{{- if not (has $tenant (append ($.Values.auth.tenants | default list) "operator")) -}}
{{- fail (printf "auth.weights names %q, which is not in auth.tenants." $tenant) -}}
{{- end -}}
{{- end -}}
{{- if and .Values.gateway.engineKeySecret (not .Values.daemonSet.enabled) -}}
{{- fail "gateway.engineKeySecret is for engines that you deploy. It needs daemonSet.enabled." -}}
{{- end -}}
{{- end -}}

{{- define "kvtide.checkVolumes" -}}
{{- with .Values.disk.volume -}}
{{- if not (include "kvtide.bytes" $.Values.hostSize | int64) -}}
{{- fail "pages reach the disk by way of the host tier. Raise hostSize, or leave disk.volume out." -}}
{{- end -}}
{{- if lt (include "kvtide.bytes" $.Values.disk.size | int64) 1048576 -}}
{{- fail "disk.size must be at least 1Mi. To have no disk, leave disk.volume out." -}}
{{- end -}}
{{- if and (or .persistentVolumeClaim .nfs) (or $.Values.daemonSet.enabled (gt (int $.Values.worker.replicas) 1)) -}}
{{- fail "disk.volume would be one folder for all workers, and a host tier locks its folder. Use hostPath or ephemeral." -}}
{{- end -}}
{{- end -}}
{{- with .Values.store -}}
{{- if and .url .volume -}}
{{- fail "store.url and store.volume each name a store. Keep one of the two." -}}
{{- end -}}
{{- if and .existingSecret (not .url) -}}
{{- fail "store.existingSecret has the credentials for store.url, which is missing." -}}
{{- end -}}
{{- if or (hasKey .volume "emptyDir") (hasKey .volume "ephemeral") -}}
{{- fail "store.volume must be one folder for the head and every worker, such as a ReadWriteMany claim." -}}
{{- end -}}
{{- if and (or .url .volume) (not (include "kvtide.bytes" $.Values.hostSize | int64)) -}}
{{- fail "pages reach the store by way of the host tier. Raise hostSize, or leave the store out." -}}
{{- end -}}
{{- end -}}
{{- $paths := list -}}
{{- range $component := list "head" "worker" "gateway" -}}
{{- $own := get $.Values $component -}}
{{- $names := list -}}
{{- range $own.extraVolumes -}}
{{- $names = append $names .name -}}
{{- end -}}
{{- range $own.extraVolumeMounts -}}
{{- $paths = append $paths .mountPath -}}
{{- if not (has .name $names) -}}
{{- fail (printf "%s.extraVolumeMounts names %q, which is not in %s.extraVolumes." $component .name $component) -}}
{{- end -}}
{{- end -}}
{{- end -}}
{{- if and (hasPrefix "/models/" .Values.model) (not .Values.weights.volume) (not $paths) -}}
{{- fail "model is a folder under /models, which is empty. Set weights.volume." -}}
{{- end -}}
{{- end -}}

{{- define "kvtide.checkVllm" -}}
{{- if not .Values.worker.gpus -}}
{{- fail "vllm.enabled needs GPUs, and worker.gpus is 0." -}}
{{- end -}}
{{- range $name, $value := merge (dict) (.Values.worker.env | default dict) (.Values.env | default dict) -}}
{{- if eq $name "VLLM_API_KEY" -}}
{{- fail "env cannot have VLLM_API_KEY under vllm.enabled. vLLM's key is `vllm` in the Secret of auth." -}}
{{- else if and (eq $name "PYTHONPATH") (not (has "/connector" (splitList ":" (toString $value)))) -}}
{{- fail "env.PYTHONPATH must include /connector under vllm.enabled, since vLLM imports the connector from there." -}}
{{- end -}}
{{- end -}}
{{- range .Values.worker.extraVolumeMounts -}}
{{- if eq (clean .mountPath) "/dev/shm" -}}
{{- fail "worker.extraVolumeMounts cannot have /dev/shm under vllm.enabled. The chart mounts it, within vllm.memory." -}}
{{- end -}}
{{- end -}}
{{- /* Each flag's value, by the flag's long name. vLLM takes `--a b` and `--a=b`, with dashes or underscores. */ -}}
{{- $long := dict "-tp" "--tensor-parallel-size" "-pp" "--pipeline-parallel-size" "-dp" "--data-parallel-size"
  "-dpl" "--data-parallel-size-local" "-dcp" "--decode-context-parallel-size" "-pcp" "--prefill-context-parallel-size"
  "-n" "--nnodes"
-}}
{{- $given := dict -}}
{{- $flag := "" -}}
{{- range .Values.vllm.args -}}
{{- if regexMatch `^--?[a-z][a-z_-]*\s` . -}}
{{- fail (printf "vllm.args has %q as one argument. Make the flag and its value two." .) -}}
{{- else if hasPrefix "-" . -}}
{{- $parts := splitn "=" 2 . -}}
{{- $flag = get $long $parts._0 | default (replace "_" "-" $parts._0) -}}
{{- $_ := set $given $flag ($parts._1 | default "") -}}
{{- else -}}
{{- $_ := set $given $flag . -}}
{{- end -}}
{{- end -}}
{{- if hasKey $given "--shutdown-timeout" -}}
{{- fail "vllm.args cannot have --shutdown-timeout, since the pod's grace period must follow it. Set drainSeconds." -}}
{{- end -}}
{{- if and .Values.gateway.enabled (hasKey $given "--api-key") -}}
{{- fail "vllm.args cannot have --api-key: the gateway would not know it. vLLM's key is `vllm` in the Secret of auth." -}}
{{- end -}}
{{- range list "--nnodes" "--decode-context-parallel-size" "--prefill-context-parallel-size" -}}
{{- if gt (get $given . | int) 1 -}}
{{- fail (printf "vllm.args cannot raise %s: each pod runs a vLLM of its own, with no context parallelism." .) -}}
{{- end -}}
{{- end -}}
{{- $tp := get $given "--tensor-parallel-size" | default 1 | int -}}
{{- $pp := get $given "--pipeline-parallel-size" | default 1 | int -}}
{{- $dp := get $given "--data-parallel-size-local" | default (get $given "--data-parallel-size") | default 1 | int -}}
{{- if gt (mul $tp $pp $dp) (int .Values.worker.gpus) -}}
{{- fail (printf "vllm.args needs %d GPUs in each pod (TP %d x PP %d x DP %d), and worker.gpus is %d." (mul $tp $pp $dp) $tp $pp $dp (int .Values.worker.gpus)) -}}
{{- end -}}
{{- end -}}
