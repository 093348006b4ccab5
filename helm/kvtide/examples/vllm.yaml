# vLLM with four data-parallel ranks on each of two nodes. A node's ranks share one host tier.
model: Qwen/Qwen3-8B
hostSize: 256Gi
vllm:
  enabled: true
  args: [--data-parallel-size, "4"]
  cpus: 24
  memory: 96Gi
worker:
  replicas: 2
  gpus: 4
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
