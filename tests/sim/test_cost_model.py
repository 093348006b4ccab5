"""The terms of the cost model that matter for long contexts, and their estimate for a GPU."""

from dataclasses import replace

import pytest
import transformers

from kvtide.core.config import RankConfig
from kvtide.layout.groups import Group
from kvtide.layout.resolve import resolve_layout
from kvtide.sim.cluster import Cluster, ClusterConfig
from kvtide.sim.gpus import GPUS, active_weights, estimate_cost
from kvtide.sim.replay import Replay
from kvtide.sim.traces import TraceRequest
from kvtide.sim.workload import Workload
from kvtide.sim.world import CostModel, World
from simulated import LAYOUT, TOKEN_BYTES

NEARLY_FREE = CostModel(step_s=1e-6, prefill_tokens_per_s=1e12, message_s=1e-9)
HALF_WINDOWED = replace(LAYOUT, groups=(*LAYOUT.groups, Group("window", (1,), 1, 64, window=100)))


def run(requests, layout=LAYOUT, host_tokens=0, disk_tokens=0, **cost):
    rank = RankConfig(layout, layout.bytes_for(2560), max_prefill_tokens=300)
    config = ClusterConfig(rank, 1, layout.bytes_for(host_tokens), disk_bytes=layout.bytes_for(disk_tokens))
    return Replay(Cluster(config, World(replace(NEARLY_FREE, **cost))), Workload(requests)).run()


@pytest.mark.parametrize(("layout", "tokens_read"), [(LAYOUT, 2050), (HALF_WINDOWED, 2050 + 100)])
def test_a_step_takes_the_time_to_read_the_kv_in_view(layout, tokens_read):
    outcome = run([TraceRequest(0, 2000, 101)], layout, kv_bytes_per_s=1000 * TOKEN_BYTES)
    assert outcome.seconds - outcome.first_token_s.max == pytest.approx(100 * tokens_read / 1000, rel=0.001)


@pytest.mark.parametrize(("layout", "pairs"), [(LAYOUT, 2e6), (HALF_WINDOWED, (2e6 + 1950 * 100) / 2)])
def test_a_prefill_grows_with_the_tokens_that_it_attends_to(layout, pairs):
    outcome = run([TraceRequest(0, 2000, 1)], layout, attention_pairs_per_s=1e6)
    assert outcome.first_token_s.max == pytest.approx(pairs / 1e6, rel=0.02)


def twice(documents):
    """Each of these prompts of 2,049 tokens, a minute apart, and then each again."""
    return [TraceRequest(60 * at, 2049, 1, at % documents) for at in range(2 * documents)]


def test_a_hit_on_the_disk_is_counted_and_takes_the_time_of_its_bytes():
    outcome = run(twice(8), host_tokens=4096, disk_tokens=40_000, disk_bytes_per_s=2048 * TOKEN_BYTES, step_s=0.01)
    assert outcome.cached_tokens == {"device": 0, "host": 0, "disk": 8 * 2048}
    assert outcome.hit_rate == pytest.approx(0.5, abs=0.001)
    assert 1 < outcome.queue_wait_s.max < 1.1


def test_a_disk_keeps_no_more_than_its_size():
    assert run(twice(8), host_tokens=4096, disk_tokens=8192, step_s=0.01).hit_rate == 0


def test_the_estimate_for_a_dense_model_follows_from_its_published_size():
    config = transformers.MistralConfig()  # 7.24 billion weights, of which 0.13 are embeddings; 32 layers of 32 x 128
    cost = estimate_cost(GPUS["h100"], config, resolve_layout(config, kv_dtype="bf16"), "bf16")
    assert cost.step_s == pytest.approx(2 * 7.11e9 / (0.8 * 3.35e12), rel=0.01)
    assert cost.prefill_tokens_per_s == pytest.approx(0.5 * 989e12 / (2 * 7.11e9), rel=0.01)
    assert cost.attention_pairs_per_s == pytest.approx(0.5 * 989e12 / (4 * 32 * 32 * 128))


def test_only_the_experts_that_a_token_is_sent_to_count():
    assert active_weights(transformers.MixtralConfig()) == pytest.approx(12.9e9 - 0.13e9, rel=0.01)
