# Four attention-DP ranks on one node of four GPUs, which share one host tier.
model: Qwen/Qwen3-8B
hostSize: 256Gi
worker:
  replicas: 1
  gpus: 4
  cpus: 32
  rankMemory: 20Gi  # room to read 16 GB of weights on their way to the GPU
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
weights:
  volume:
    persistentVolumeClaim:
      claimName: models  # ReadWriteMany, since the head mounts it too
