# DeepSeek-R1 under vLLM's model runner, on four attention-DP ranks that share its experts, for 2,048 long answers at
# once. It needs an image built with EXTRA=vllm, and GPUs of 240 GB or more: each holds about 185 GB of weights.
model: deepseek-ai/DeepSeek-R1
hostSize: 160Gi  # as much as the four pools. Every request finishes with any size, 0 included.
settings:
  engine: vllm
  expert_parallel: true
  kv_dtype: fp8
  block_size: 64
  device_size: 39.29Gi
  max_batch_size: 512
  max_seq_len: 16384
  prefix_reuse: false
worker:
  replicas: 1
  gpus: 4
  cpus: 32
  rankMemory: 32Gi
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
weights:
  volume:
    persistentVolumeClaim:
      claimName: models  # ReadWriteMany, since the head mounts it too
