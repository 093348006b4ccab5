# A small model on two CPU workers, to try kvtide on any cluster.
model: HuggingFaceTB/SmolLM2-135M-Instruct
hostSize: 1Gi
settings:
  dtype: fp32
  device_size: 512Mi
worker:
  replicas: 2
  gpus: 0
  cpus: 2
  rankMemory: 3Gi
