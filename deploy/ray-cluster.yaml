# A Ray cluster for kvtide on machines that you reach by SSH. Each has kvtide installed in /opt/kvtide.
# Fill in the addresses and the user, then see "Plain machines" in docs/deployment.md.
cluster_name: kvtide

provider:
  type: local
  head_ip: 192.0.2.10
  worker_ips: [192.0.2.11]

auth:
  ssh_user: kvtide

# Whoever can reach Ray's ports with this token can run code on the machines.
file_mounts:
  ~/.ray/auth_token: ~/.ray/auth_token

setup_commands:
  - chmod 600 ~/.ray/auth_token
  # Ray reports once that reporting is off. `disabled` is no URL, so that goes nowhere.
  - >-
    echo 'export PATH=/opt/kvtide/bin:$PATH RAY_AUTH_MODE=token RAY_worker_niceness=0 RAY_max_kill_memory_buffer_bytes=0
    OMP_WAIT_POLICY=PASSIVE RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=disabled' > ~/.ray/kvtide.env

# The launcher writes ~/ray_bootstrap_config.yaml, which also keeps the head from asking the clouds' metadata
# addresses. So does "TPU": 0. KV never passes through the object store, so it has Ray's least size.
# The head gets ranks like any node. To spare it, add --num-cpus=0 --num-gpus=0.
head_start_ray_commands:
  - . ~/.ray/kvtide.env && ray stop
  - >-
    . ~/.ray/kvtide.env && ray start --head --port=6379 --include-dashboard=false
    --autoscaling-config=~/ray_bootstrap_config.yaml --object-store-memory=83886080 --resources='{"TPU": 0}'

worker_start_ray_commands:
  - . ~/.ray/kvtide.env && ray stop
  - >-
    . ~/.ray/kvtide.env && ray start --address=$RAY_HEAD_IP:6379
    --object-store-memory=83886080 --resources='{"TPU": 0}'
