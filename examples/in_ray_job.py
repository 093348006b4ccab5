"""The rollouts of an RL loop, from a kvtide that runs on the job's own Ray cluster.

    python examples/in_ray_job.py RAY_ADDRESS model=HuggingFaceTB/SmolLM2-135M-Instruct ranks=1

The arguments after the address are settings of `kvtide serve`. Run it on one of the cluster's nodes.
"""

import sys

import ray

from kvtide_service import start_service

PROMPT = list(range(100, 170))


@ray.remote(num_cpus=0)
def reward(tokens: list[int]) -> float:
    """Stands for the job's own work, which shares the cluster with kvtide."""
    return len(set(tokens)) / len(tokens)


def main(ray_address: str, *settings: str) -> None:
    ray.init(address=ray_address)
    with start_service(**dict(setting.split("=", 1) for setting in settings)) as service:
        kv = service.client()
        for step in range(2):
            rollouts = kv.generate_n(PROMPT, 4, max_new_tokens=16, temperature=1.0, seed=step)
            rewards = ray.get([reward.remote(rollout.tokens) for rollout in rollouts])
            cached = min(rollout.cached.total for rollout in rollouts)
            print(f"step {step}: best reward {max(rewards):.2f}, {cached} prompt tokens cached")
    print("the job goes on:", ray.get(reward.remote([1, 2])))


if __name__ == "__main__":
    main(*sys.argv[1:])
