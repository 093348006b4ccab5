"""Printing results. Text that came from a user or a model is never read as markup."""

import json
import sys
from collections.abc import Iterable, Mapping, Sequence

from pydantic import ByteSize
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Table

out = Console(markup=False, highlight=False, emoji=False)

TIER_NAMES = {"device": "the device", "host": "host memory", "disk": "disk", "store": "the store"}
MISS_REASONS = {
    "never_seen": "never seen before",
    "prefix_break": "after a changed prefix",
    "evicted": "evicted",
    "invalidated": "invalidated",
    "load_failed": "that failed to load",
    "elsewhere": "cached only on a busy rank",
    "store_not_loaded": "not loaded from the store",
}
WAITS_FOR = {
    "batch": "room in the batch",
    "device": "room in the pool",
    "projection": "room to grow",
    "pace": "paced admission",
    "suspended": "suspended requests to resume",
    "prefix": "a prefix that is being computed",
    "staging": "a prefix that is being loaded",
    "queue": "earlier requests",
    "conversations": "active conversations",
    "paused": "a Resume call",
    "rank": "a rank",
    "engine": "its turn in the engine",
    "preempted": "room to resume",
    "kv_lost": "a restart after its KV was lost",
    "rank_lost": "a restart after its rank was lost",
}


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2))


def size(count: int) -> str:
    return ByteSize(count).human_readable(separator=" ").replace("0B", "0 B")


def printable(text: str, keep: str = "") -> str:
    """Replace control characters, which a terminal would act on."""
    return "".join(char if char.isprintable() or char in keep else " " for char in text)


def plain(text: str) -> str:
    return " ".join(printable(text).split())


def table(headers: Sequence[str], rows: Iterable[Sequence[object]], text_columns: Sequence[int] = (0,)) -> Table:
    grid = Table(box=None, show_header=any(headers), pad_edge=False)
    for index, header in enumerate(headers):
        grid.add_column(header, justify="left" if index in text_columns else "right", overflow="fold")
    for row in rows:
        grid.add_row(*(f"{cell:,}" if isinstance(cell, int) else plain(str(cell)) for cell in row))
    return grid


def print_unbroken(grid: Table) -> None:
    """Print a table as wide as it needs, since an id that is broken over two lines cannot be copied."""
    grid.width = out.measure(grid, options=out.options.update_width(sys.maxsize)).maximum
    out.print(grid, crop=False)


def print_facts(facts: Mapping[str, object]) -> None:
    out.print(table(("", ""), facts.items(), (0, 1)))


def progress() -> Progress:
    """Return a progress bar, which shows on standard error and only in a terminal."""
    console = Console(stderr=True)
    columns = TextColumn("{task.description}"), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    return Progress(*columns, console=console, transient=True, disable=not console.is_terminal, refresh_per_second=4)


def _tokens(count: int) -> str:
    return "1 token" if count == 1 else f"{count:,} tokens"


def hits(tokens: Mapping[str, int]) -> str:
    """Describe counts of cached tokens, which are given by tier."""
    return ", ".join(f"{_tokens(count)} from {TIER_NAMES[tier]}" for tier, count in tokens.items() if count) or "none"


def misses(tokens: Mapping[str, int]) -> str:
    """Describe counts of missed tokens, which are given by reason."""
    counts = (
        f"{_tokens(count)} {MISS_REASONS.get(reason, reason)}" for reason, count in sorted(tokens.items()) if count
    )
    return plain(", ".join(counts)) or "none"


def estimates(hit_rates: Mapping[float, float]) -> str:
    """Describe hit rates, which are given by the ratio of a cache's size to the real one."""
    return ", ".join(f"{rate:.1%} at {times:g}x" for times, rate in hit_rates.items()) + " the cache size"
