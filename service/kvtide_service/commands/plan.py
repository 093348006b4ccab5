"""`kvtide plan`: what a model's KV takes, and what fits in the pools and the host tier."""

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
    """Return the host budget that `serve` would resolve on this machine."""
    ranks = settings.ranks or 1
    stated_bytes = None if settings.host_size is None else int(settings.host_size)
    if settings.host_tokens is not None:
        stated_bytes = _budget_bytes_for(settings.host_tokens, layout, ranks, packing)
    return resolve_budget(read_memory(), ranks=ranks, host_size_bytes=stated_bytes)


def _budget_bytes_for(tokens: int, layout: Layout, ranks: int, packing: Packing) -> int:
    """Return the budget of a host tier that holds every whole block of this many tokens, however its slabs are cut."""
    budget_bytes = layout.bytes_for(tokens)
    needed_bytes = layout.bytes_for(tokens - tokens % layout.block_size)
    while (lacking_bytes := needed_bytes - _usable_host_bytes(budget_bytes, layout, ranks, packing)) > 0:
        budget_bytes += max(lacking_bytes, packing.geometry(layout.page_bytes, budget_bytes).slab_bytes)
    return budget_bytes


def _usable_host_bytes(budget_bytes: int, layout: Layout, ranks: int, packing: Packing) -> int:
    geometry = packing.geometry(layout.page_bytes, budget_bytes)
    return ranks * SlotManager(0, geometry, layout.page_bytes, ranks, packing).grant_bytes


def planned_host_bytes(budget: Budget) -> int:
    """Return the stated size, if there is one, whatever this machine would allow. A plan is often for another."""
    return budget.terms.get("host_size", budget.bytes)


def plan(settings: Planning, *, as_json: bool) -> None:
    if bool(settings.isl) != bool(settings.osl):
        raise InputError("a workload needs both --isl and --osl.")
    layout = resolve_model(settings).layout
    ranks = settings.ranks or 1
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
    """Return the `--host-size` for `--concurrency` or `--agents`. Without lengths, it assumes the longest sequences."""
    ranks = settings.ranks or 1
    longest = config.max_tokens if config else layout.max_seq_len
    isl = settings.isl or 1
    osl = settings.osl or longest - 1
    if settings.agents:
        need = for_agents(settings.agents, layout, config, ranks, isl + osl)
    elif not settings.concurrency:
        return None
    elif config:
        need = for_requests(settings.concurrency, config, ranks, isl, osl)
    else:
        raise InputError("--concurrency needs the size of each rank's pool. Set --device-tokens or --device-size.")
    if isl + osl > longest:
        need = Need(None, f"The longest sequence is {longest:,} tokens, so these requests would be refused.")
    host_bytes = need.tokens and _budget_bytes_for(need.tokens, layout, ranks, packing)
    return need._asdict() | {"bytes": host_bytes, "sequence_tokens": isl + osl}


def _concurrency(config: RankConfig, ranks: int, host_bytes: int, isl: int, osl: int) -> dict[str, int]:
    """Return how many requests with these lengths can run at once, on all the ranks together."""
    worst = config.footprint.sequence_bytes(isl + osl)
    mean = byte_steps(config.footprint, isl, osl) / osl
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
    out.print(table(("layer type", "layers", "window", "KV heads x size", "size per block"), groups), "")
    device = result["device"]
    host = result["host"]
    held = result["concurrency"]
    pool = "set --device-tokens or --device-size to see what it holds"
    if device:
        pool = f"{size(device['bytes'])}, or {device['tokens']:,} tokens"
        if device["longest_sequence"] < layout.max_seq_len:
            pool += f". It limits a sequence to {device['longest_sequence']:,} tokens"
    with_state = ", with its share of a state snapshot" if layout.state_bytes else ""
    facts = {
        "KV per token": f"{layout.bytes_per_token:,} bytes in {layout.kv_dtype}",
        "KV per block": f"{size(layout.cached_block_bytes)} for {layout.block_size:,} tokens{with_state}",
        "KV at full context": f"{size(result['longest_sequence_bytes'])} for {layout.max_seq_len:,} tokens",
        "pool per rank": pool,
        "host tier": f"{size(host['bytes'])}, or {host['tokens']:,} tokens. "
        f"Each rank is guaranteed {size(host['grant_bytes'])}",
        "on this machine": budget.explain(),
    }
    if held:
        counts = (
            f"{held['ages_spread']:,} in steady state, {held['started_together']:,} in a burst, "
            f"{held['at_full_length']:,} in the worst case"
        )
        facts["each request"] = f"{settings.isl:,} tokens in, {settings.osl:,} out"
        facts["concurrent requests"] = counts if held["at_full_length"] else "none: such a request would be refused"
    if need := result["host_needed"]:
        clients = f"{settings.agents:,} agents" if settings.agents else f"{settings.concurrency:,} requests"
        verdict = "no size is enough" if need["bytes"] is None else size(need["bytes"]) if need["bytes"] else "none"
        facts["host tier needed"] = (
            f"{verdict}, for {clients} of up to {need['sequence_tokens']:,} tokens. {need['reason']}"
        )
    print_facts(facts)
