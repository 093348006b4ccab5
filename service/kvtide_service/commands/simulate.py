"""`kvtide simulate`: from the settings to a simulated cluster and a workload, and the report on the run."""

import math
from dataclasses import asdict, replace
from typing import Any

from kvtide.core.packing import RAW
from kvtide.errors import InputError
from kvtide.layout.resolve import load_config
from kvtide.sim.cluster import Cluster, ClusterConfig
from kvtide.sim.gpus import GPUS, estimate_cost
from kvtide.sim.replay import Replay, ReplayResult, Spread
from kvtide.sim.sweep import keyed, sweep_point, sweep_sizes
from kvtide.sim.traces import Selection, Trace, TraceRequest, load_trace
from kvtide.sim.workload import Workload, agent_turns, synthetic
from kvtide.sim.world import CostModel, World
from kvtide_service.commands.plan import planned_budget, planned_host_bytes
from kvtide_service.commands.show import estimates, hits, misses, out, print_facts, print_json, progress, size, table
from kvtide_service.settings.sizing import rank_config, resolve_model, stated_pool_bytes
from kvtide_service.settings.workloads import Simulation

DEFAULT_REQUESTS = 1000
DEFAULT_TURNS = 20
DEFAULT_THINK_S = 10.0
SWEEP_BLOCK_SIZE = 512  # for a trace of large blocks, where smaller ones take longer and change little
BAR = 40


def simulate(settings: Simulation, *, as_json: bool) -> None:
    if settings.plot:
        from kvtide.sim import plot  # matplotlib takes a second to import

        plot.check_plot_path(settings.plot)
    if settings.sweep:
        _sweep(settings, _load_trace(settings, settings.step_ms / 1000), as_json=as_json)
        return
    config = _cluster(settings)
    cost = _cost(settings)
    trace = _load_trace(settings, cost.step_s, _selection(settings, config) if settings.agents else None)
    workload = _workload(settings, trace)
    with progress() as bar:
        task = bar.add_task("simulating", total=len(workload.requests))
        replay = Replay(Cluster(config, World(cost, settings.seed)), workload, lambda: bar.advance(task))
        outcome = replay.run()
    if as_json:
        spreads = {name: value._asdict() for name, value in vars(outcome).items() if isinstance(value, Spread)}
        inputs = {
            "host_bytes": config.host_bytes,
            "disk_bytes": config.disk_bytes,
            "cost_model": asdict(cost),
            "trace": trace and _trace_json(trace),
        }
        print_json(asdict(outcome) | spreads | inputs)
    else:
        print_facts(({"trace": _trace_text(trace)} if trace else {}) | _facts(outcome, config, cost, workload))
    if settings.plot:
        plot.plot_over_time(replay.samples, settings.plot)


def _cost(settings: Simulation) -> CostModel:
    """Return the cost model. Rates that are set override a GPU's estimate, which overrides the defaults."""
    terms: dict[str, tuple[str, Any]] = {
        "step_ms": ("step_s", settings.step_ms / 1000),
        "prefill_rate": ("prefill_tokens_per_s", settings.prefill_rate),
        "link_rate": ("link_bytes_per_s", settings.link_rate),
        "kv_read_rate": ("kv_bytes_per_s", settings.kv_read_rate),
        "attention_rate": ("attention_pairs_per_s", settings.attention_rate),
        "disk_rate": ("disk_bytes_per_s", settings.disk_rate),
        "disk_latency_ms": ("disk_latency_s", settings.disk_latency_ms / 1000),
        "lockstep": ("lockstep", settings.lockstep),
        "draft_acceptance": ("draft_acceptance", settings.draft_acceptance),
    }
    if not settings.gpu:
        return CostModel(**dict(terms.values()))
    model = resolve_model(settings)
    estimate = estimate_cost(GPUS[settings.gpu], load_config(settings.model), model.layout, model.dtype)
    return replace(estimate, **dict(term for name, term in terms.items() if name in settings.model_fields_set))


def _selection(settings: Simulation, config: ClusterConfig) -> Selection:
    return Selection(
        conversations=settings.conversations,
        min_turns=settings.min_turns,
        max_turns=settings.max_turns,
        max_tokens=min(config.rank.layout.max_seq_len, config.rank.max_tokens),
        max_think_s=math.inf if settings.max_think_s is None else settings.max_think_s,
        subagents=settings.subagents,
    )


def _load_trace(settings: Simulation, token_s: float, selection: Selection | None = None) -> Trace | None:
    if not settings.trace:
        return None
    return load_trace(
        settings.trace,
        settings.requests,
        time_unit=settings.trace_time_unit,
        block_size=settings.trace_block_size,
        token_s=token_s,
        selection=selection,
    )


def _trace_json(trace: Trace) -> dict[str, object]:
    return trace._asdict() | {"requests": len(trace.requests), "seconds": _span_s(trace)}


def _span_s(trace: Trace) -> float:
    return max(request.arrival_s for request in trace.requests)


def _trace_text(trace: Trace) -> str:
    times = {None: "no times", "dates": "times as dates"}.get(trace.time_unit, f"times in {trace.time_unit}")
    blocks = f"blocks of {trace.block_size} tokens" if trace.block_size else "no block ids"
    skipped = f"; {trace.skipped:,} rows with no prompt were skipped" if trace.skipped else ""
    requests = f"{len(trace.requests):,} requests over {_span_s(trace):,.1f} s"
    too_long = (
        f"; {trace.too_long:,} conversations were cut at a turn that is too long for the model or the pool"
        if trace.too_long
        else ""
    )
    return f"{trace.format} format, with {times} and {blocks}. It has {requests}{skipped}{too_long}"


def _sweep(settings: Simulation, trace: Trace | None, *, as_json: bool) -> None:
    if not trace:
        raise InputError("a sweep needs prompts that share prefixes. Give it --trace FILE.")
    layout = resolve_model(settings).layout
    if "block_size" not in settings.model_fields_set and (trace.block_size or SWEEP_BLOCK_SIZE) > layout.block_size:
        layout = replace(layout, block_size=SWEEP_BLOCK_SIZE)
    block_size = layout.block_size
    requests = keyed(trace.requests, block_size)
    with progress() as bar:
        sizes = bar.track(sweep_sizes(requests, layout), description="sweeping")
        points = [sweep_point(requests, layout, tokens) for tokens in sizes]
    if as_json:
        rows = [point._asdict() | {"cache_bytes": layout.bytes_for(point.cache_tokens)} for point in points]
        print_json({"block_size": block_size, "sweep": rows, "trace": _trace_json(trace)})
    else:
        cells = (
            (f"{tokens:,}", size(layout.bytes_for(tokens)), f"{lru:.1%}", f"{learned:.1%}", "#" * round(BAR * learned))
            for tokens, learned, lru in points
        )
        out.print(table(("tokens", "cache size", "lru hits", "learned hits", ""), cells, (4,)))
        out.print(f"Trace: {_trace_text(trace)}.")
        out.print(f"Simulated, in blocks of {block_size} tokens. Running requests need memory on top of the cache.")
    if settings.plot:
        from kvtide.sim.plot import plot_sweep

        plot_sweep(points, layout, settings.plot)


def _workload(settings: Simulation, trace: Trace | None) -> Workload:
    if trace and not (settings.isl or settings.osl):
        requests = trace.requests
    elif settings.isl and settings.osl and not trace:
        requests = _synthetic(settings, settings.isl, settings.osl)
    else:
        raise InputError("say what to simulate: either --trace FILE, or both --isl and --osl.")
    concurrency = settings.concurrency or (len(requests) if settings.ramp_s else None)
    return Workload(
        requests,
        concurrency=concurrency,
        ramp_s=settings.ramp_s,
        speedup=settings.speedup,
        max_new_tokens=settings.max_new_tokens,
        reuse=settings.prefix_reuse,
        agents=settings.agents,
        timeout_s=settings.timeout_s or math.inf,
        session_hints=settings.session_hints,
    )


def _synthetic(settings: Simulation, isl: int, osl: int) -> list[TraceRequest]:
    if not settings.agents:
        return synthetic(settings.requests or DEFAULT_REQUESTS, isl, osl, settings.spread, settings.seed)
    turns = settings.max_turns or DEFAULT_TURNS
    count = settings.conversations or math.ceil((settings.requests or 2 * settings.agents * turns) / turns)
    max_think_s = DEFAULT_THINK_S if settings.max_think_s is None else settings.max_think_s
    return agent_turns(count, turns, isl, osl, max_think_s, settings.spread, settings.seed)[: settings.requests]


def _cluster(settings: Simulation) -> ClusterConfig:
    layout = resolve_model(settings).layout
    if (pool_bytes := stated_pool_bytes(settings, layout)) is None:
        raise InputError(
            "a simulation has no GPU to measure. Set each rank's pool with --device-tokens or --device-size."
        )
    rank = rank_config(settings, layout, pool_bytes)
    host_bytes = planned_host_bytes(planned_budget(settings, layout, RAW))
    return ClusterConfig(
        rank,
        settings.ranks or 1,
        host_bytes,
        eviction=settings.eviction,
        disk_bytes=int(settings.disk_size or 0),
        order=settings.order,
        max_wait_s=settings.max_wait,
    )


def _facts(outcome: ReplayResult, config: ClusterConfig, cost: CostModel, workload: Workload) -> dict[str, str]:
    refusal = f" (the first: {outcome.first_refusal})" if outcome.refused else ""
    share = outcome.bound_steps / max(1, outcome.steps)
    wedged = ", and the rest DEADLOCKED" if outcome.wedged else ""
    disk = f", {size(config.disk_bytes)} of disk" if config.disk_bytes else ""
    timed_out = f", {outcome.timed_out:,} timed out" if outcome.timed_out else ""
    facts = {
        "simulated cluster": f"{config.ranks} x {size(config.rank.capacity_bytes)} of KV pool, "
        f"{size(config.host_bytes)} of host tier{disk}, policy {config.rank.policy}",
        "cost model": _cost_text(cost, config),
        "requests": f"{outcome.finished:,} finished, {outcome.refused:,} refused{refusal}{timed_out}{wedged}",
        "throughput": f"{outcome.tokens_per_s:,.0f} tokens/s and {outcome.requests_per_s:,.3f} requests/s "
        f"over {outcome.seconds:,.0f} s",
        "steps": f"{outcome.steps:,} on the busiest rank. Always-full pools would take "
        f"{outcome.bound_steps:,.0f} ({share:.1%})",
        "mean batch size": f"{outcome.mean_batch:.1f}",
        "load balance": f"the average rank holds {outcome.balance:.0%} as many tokens as the fullest",
        "queue wait": _times(outcome.queue_wait_s),
        "time to first token": _times(outcome.first_token_s),
        "time suspended": _times(outcome.suspended_s),
        "suspensions": f"{outcome.suspensions:,}, of which {outcome.migrations:,} resumed on another rank",
        "recomputed": f"{outcome.recomputed_tokens:,} tokens",
        "host tier peak": f"{size(outcome.host_peak_bytes)}, or {size(outcome.host_peak_held_bytes)} "
        "without cached blocks",
        "hit rate": f"{outcome.hit_rate:.1%} of prompt tokens",
        "hits": hits(outcome.cached_tokens),
        "misses": misses(outcome.missed_tokens),
        "estimated hit rate": estimates(outcome.estimated_hit_rates),
    }
    if workload.agents:
        facts["conversations"] = f"{outcome.conversations:,}, {workload.agents:,} at a time"
        facts["conversation time"] = f"mean {outcome.conversation_s.mean:,.2f} s, {_times(outcome.conversation_s)}"
    return facts


def _cost_text(cost: CostModel, config: ClusterConfig) -> str:
    terms = (
        f"{cost.step_s * 1000:.4g} ms per step",
        cost.kv_bytes_per_s and f"KV read at {cost.kv_bytes_per_s / 1e9:,.0f} GB/s",
        f"{cost.prefill_tokens_per_s:,.0f} prompt tokens/s",
        cost.attention_pairs_per_s and f"attention at {cost.attention_pairs_per_s:.3g} pairs/s",
        f"{cost.link_bytes_per_s / 1e9:g} GB/s to host memory",
        config.disk_bytes and f"disk at {cost.disk_bytes_per_s / 1e9:g} GB/s plus {cost.disk_latency_s * 1000:g} ms",
        "ranks in lockstep" if cost.lockstep else "independent ranks",
    )
    return ", ".join(str(term) for term in terms if term)


def _times(spread: Spread) -> str:
    return f"median {spread.median:,.2f} s, p99 {spread.p99:,.2f} s, max {spread.max:,.2f} s"
