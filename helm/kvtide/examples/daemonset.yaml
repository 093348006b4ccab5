# A host tier on each GPU node, for the vLLM and SGLang Deployments that you have. It needs no KubeRay.
hostSize: 128Gi
daemonSet:
  enabled: true
worker:
  cpus: 2
  nodeSelector: {nvidia.com/gpu.present: "true"}
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
