from dataclasses import asdict
from typing import Any

from kvtide.core.config import RankConfig
from kvtide.core.host.slots import SlotManager
from kvtide.core.packing import Packing, default_packing
from kvtide.core.pages.footprint import Footprint
from kvtide.core.policy.admission import Admission
from kvtide.errors import InputError
from kvtide.layout.groups import Layout
from kvtide.memory.budget import Budget, read_memory, resolve_budget
from kvtide.sim.workload import byte_steps
from kvtide_service.commands.host_needed import Need, for_agents, for_requests
from kvtide_service.commands.show import out, print_facts, print_json, size, table
from kvtide_service.settings.sizing import rank_config, resolve_model, stated_pool_bytes
from kvtide_service.settings.workloads import Planning


def planned_budget(settings: Planning, layout: Layout, packing: Packing) -> Budget:
    """The budget that `serve` would resolve on this machine."""
    ranks = settings.ranks or 1
    stated_bytes = None if settings.host_size is None else int(settings.host_size)
    if settings.host_tokens is not None:
        stated_bytes = _budget_bytes_for(settings.host_tokens, layout, ranks, packing)
    return resolve_budget(read_memory(), ranks=ranks, host_size_bytes=stated_bytes)


def _budget_bytes_for(tokens: int, layout: Layout, ranks: int, packing: Packing) -> int:
    """The budget of a host tier that holds every whole block of this many tokens, however its slabs are cut."""
    budget_bytes = layout.bytes_for(tokens)
    needed_bytes = layout.bytes_for(tokens - tokens % layout.block_size)
    while (lacking_bytes := needed_bytes - _usable_host_bytes(budget_bytes, layout, ranks, packing)) > 0:
        budget_bytes += max(lacking_bytes, packing.geometry(layout.page_bytes, budget_bytes).slab_bytes)
    return budget_bytes


def _usable_host_bytes(budget_bytes: int, layout: Layout, ranks: int, packing: Packing) -> int:
    geometry = packing.geometry(layout.page_bytes, budget_bytes)
    return ranks * SlotManager(0, geometry, layout.page_bytes, ranks, packing).grant_bytes


def planned_host_bytes(budget: Budget) -> int:
    """A plan is often for another machine, so a stated size stands, whatever this one would allow."""
    return budget.terms.get("host_size", budget.bytes)


def plan(settings: Planning, *, as_json: bool) -> None:
    if bool(settings.isl) != bool(settings.osl):
        raise InputError("a workload needs both --isl and --osl.")
    layout, ranks = resolve_model(settings).layout, settings.ranks or 1
    packing = default_packing(layout, "cuda")  # a plan is for GPUs, whether or not this machine has one
    budget = planned_budget(settings, layout, packing)
    pool_bytes = stated_pool_bytes(settings, layout)
    config = None if pool_bytes is None else rank_config(settings, layout, pool_bytes)
    host_bytes = _usable_host_bytes(planned_host_bytes(budget), layout, ranks, packing)
    result: dict[str, Any] = layout.describe() | {
        "kv_dtype": layout.kv_dtype,
        "block_size": layout.block_size,
        "max_seq_len": layout.max_seq_len,
        "longest_sequence_bytes": Footprint(layout, settings.draft_tokens).sequence_bytes(layout.max_seq_len),
        "ranks": ranks,
        "device": config
        and {
            "bytes": config.capacity_bytes,
            "tokens": layout.tokens_in(config.capacity_bytes),
            "longest_sequence": config.max_tokens,
        },
        "host": {"bytes": host_bytes, "tokens": layout.tokens_in(host_bytes), "grant_bytes": host_bytes // ranks},
        "host_budget": asdict(budget),
        "concurrency": _concurrency(config, ranks, host_bytes, settings.isl, settings.osl)
        if config and settings.isl and settings.osl
        else None,
        "host_needed": _host_needed(settings, layout, config, packing),
    }
    if as_json:
        print_json(result)
    else:
        _show(settings, layout, budget, result)


def _host_needed(
    settings: Planning, layout: Layout, config: RankConfig | None, packing: Packing
) -> dict[str, Any] | None:
    """The `--host-size` for `--concurrency` or `--agents`. Without lengths, each reaches the longest sequence."""
    ranks, longest = settings.ranks or 1, config.max_tokens if config else layout.max_seq_len
    isl, osl = settings.isl or 1, settings.osl or longest - 1
    if settings.agents:
        need = for_agents(settings.agents, layout, config, ranks, isl + osl)
    elif not settings.concurrency:
        return None
    elif config:
        need = for_requests(settings.concurrency, config, ranks, isl, osl)
    else:
        raise InputError("--concurrency needs the size of each rank's pool. Set --device-tokens or --device-size.")
    if isl + osl > longest:
        need = Need(None, f"The longest sequence is {longest:,} tokens, so each would be refused.")
    host_bytes = need.tokens and _budget_bytes_for(need.tokens, layout, ranks, packing)
    return need._asdict() | {"bytes": host_bytes, "sequence_tokens": isl + osl}


def _concurrency(config: RankConfig, ranks: int, host_bytes: int, isl: int, osl: int) -> dict[str, int]:
    """How many requests of this shape all the ranks can hold."""
    worst, mean = config.footprint.sequence_bytes(isl + osl), byte_steps(config.footprint, isl, osl) / osl
    each = {
        "at_full_length": config.capacity_bytes / worst,
        "started_together": Admission(config).limit_bytes(host_bytes // ranks) / worst,
        "ages_spread": config.capacity_bytes / max(mean, config.footprint.sequence_bytes(isl)),
    }
    fits = isl + osl <= config.max_tokens
    most = min(config.max_batch_size, config.capacity_bytes // config.footprint.sequence_bytes(isl))
    return {name: ranks * min(int(count), most) * fits for name, count in each.items()}


def _show(settings: Planning, layout: Layout, budget: Budget, result: dict[str, Any]) -> None:
    groups = (
        (
            "indexer" if group.indexer else group.kind,
            len(group.layers),
            group.window or "",
            "" if group.state else f"{group.kv_heads} x {group.head_dim}",
            size(page_bytes),
        )
        for group, page_bytes in zip(layout.groups, layout.page_bytes, strict=True)
    )
    out.print(table(("group", "layers", "window", "KV heads", "page"), groups), "")
    device, host, held = result["device"], result["host"], result["concurrency"]
    pool = "set --device-tokens or --device-size to see what it holds"
    if device:
        pool = f"{size(device['bytes'])}, {device['tokens']:,} tokens; sequences up to {device['longest_sequence']:,}"
    in_a_block = "its share of a snapshot" if layout.state_bytes else "a page of every group"
    facts = {
        "a token": f"{layout.bytes_per_token:,} bytes of attention KV in {layout.kv_dtype}",
        "a cached block": f"{layout.block_size:,} tokens, {size(layout.cached_block_bytes)} with {in_a_block}",
        "the longest sequence": f"{layout.max_seq_len:,} tokens, {size(result['longest_sequence_bytes'])}",
        "each rank's pool": pool,
        "the host tier": f"{size(host['bytes'])}, {host['tokens']:,} tokens; "
        f"{size(host['grant_bytes'])} granted to each rank",
        "on this machine": budget.explain(),
    }
    if held:
        counts = (
            f"{held['ages_spread']:,} running with their ages spread, {held['started_together']:,} started together, "
            f"{held['at_full_length']:,} at full length"
        )
        workload = f"{settings.isl:,} in, {settings.osl:,} out"
        facts[workload] = counts if held["at_full_length"] else "never fits, and would be refused"
    if need := result["host_needed"]:
        clients = f"{settings.agents:,} agents" if settings.agents else f"{settings.concurrency:,} requests"
        host_size = f"a host tier of {size(need['bytes'])}" if need["bytes"] else "no host tier"
        verdict = "no host tier is enough" if need["bytes"] is None else f"need {host_size}"
        facts[clients] = f"of up to {need['sequence_tokens']:,} tokens: {verdict}. {need['reason']}"
    print_facts(facts)
