"""Other systems' admission rules, put into kvtide's own ranks, so that only the rule differs."""

from kvtide.core.policy.admission import Admission
from kvtide.core.protocol.request import WaitReason
from kvtide.core.rank.scheduler import Rank


class Greedy(Admission):
    """Admits whatever fits now, as vLLM and TensorRT-LLM's MAX_UTILIZATION do."""

    def observe(self, *backlog):
        pass

    def check_peak(self, projection):
        return None


class WorstCase(Greedy):
    """Reserves every request's full length, as TensorRT-LLM's GUARANTEED_NO_EVICT does."""

    def check_peak(self, projection):
        reserved = int(self.footprint.bytes_for(self.footprint.blocks(projection.growth_plan.final_tokens)).sum())
        return WaitReason("projection", reserved, self.capacity_bytes) if reserved > self.capacity_bytes else None


def rank_with(rule, *, recomputes=True):
    def make_rank(config, incarnation):
        rank = Rank(config, incarnation, rule(config))
        if not recomputes:
            rank.cache.offloader.drop = lambda suspended, wanted_bytes: None
        return rank

    return make_rank


RULES = {
    "kvtide": Rank,
    "worst case": rank_with(WorstCase),
    "greedy": rank_with(Greedy),
    "greedy, suspend only": rank_with(Greedy, recomputes=False),
}
