"""A trace as conversations: which requests are the turns of one, and which of them a closed loop replays."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby, islice, pairwise, takewhile
from typing import TypeVar

from kvtide.core.pages.keys import Key
from kvtide.errors import InputError
from kvtide.sim.traces.request import TraceRequest
from kvtide.sim.traces.rows import WEKA, TraceRow

_Turn = TypeVar("_Turn", TraceRow, TraceRequest)


@dataclass(frozen=True)
class Selection:
    """Which conversations of a trace to replay, and how much of each. By default all."""

    conversations: int | None = None  # the first so many that have `min_turns`
    min_turns: int = 1
    max_turns: int | None = None
    max_tokens: float = math.inf  # a conversation ends before its first turn that is longer, with its answer
    max_think_s: float = math.inf
    subagents: bool = True  # each is a conversation of its own

    def cut(self, turns: Iterable[_Turn]) -> list[_Turn]:
        """Return the turns to replay of one conversation, or none if they are too few."""
        fitting = takewhile(lambda turn: turn.prompt_tokens + max(turn.output_tokens, 1) <= self.max_tokens, turns)
        kept = list(islice(fitting, self.max_turns))
        return kept if len(kept) >= self.min_turns else []


def needed_rows(rows: Iterable[TraceRow], selection: Selection) -> Iterator[TraceRow]:
    """Yield rows until the selection is full. That is known early only of WEKA's, which are stored by conversation."""
    found = 0
    for record, stored in groupby(rows, lambda row: row.turn.record if row.turn and row.format is WEKA else None):
        if record is None:
            yield from stored
            continue
        sessions = defaultdict(list)
        for row in stored:
            if row.turn and (selection.subagents or row.turn.session == record):
                sessions[row.turn.session].append(row)
                yield row
        found += sum(1 for turns in sessions.values() if selection.cut(turns))
        if selection.conversations and found >= selection.conversations:
            return


def in_conversations(
    requests: Sequence[TraceRequest], sessions: Sequence[str | None], block_size: int | None
) -> list[list[TraceRequest]]:
    """Group requests, given in order of arrival, by session or else by prefix. `sessions` is indexed by serial."""
    named = defaultdict(list)
    unnamed = []
    for request in requests:
        if (session := sessions[request.serial]) is None:
            unnamed.append(request)
        else:
            named[session].append(request)
    inferred = _by_prefix(unnamed, block_size) if block_size else [[request] for request in unnamed]
    return sorted([*named.values(), *inferred], key=lambda turns: turns[0].serial)


def _by_prefix(requests: Sequence[TraceRequest], block_size: int) -> list[list[TraceRequest]]:
    """A request continues the conversation whose last prompt, in whole blocks, is its longest prefix."""
    conversations: list[list[TraceRequest]] = []
    by_last_key: dict[Key, list[TraceRequest]] = {}
    seen: set[Key] = set()
    for request in requests:
        keys = request.keys(block_size)
        continued = next((key for key in reversed(keys) if key in by_last_key), None)
        turns = by_last_key.pop(continued) if continued else []
        if not turns:
            conversations.append(turns)
        turns.append(request)
        # A prompt with no block of its own, such as a system prompt and a short question, is a prefix of strangers'.
        if keys and (keys[-1] == continued or keys[-1] not in seen):
            by_last_key[keys[-1]] = turns
        seen.update(keys)
    return conversations


def select(
    conversations: Iterable[list[TraceRequest]], selection: Selection, delays_s: Sequence[float | None], token_s: float
) -> tuple[list[TraceRequest], int]:
    """Return the selected turns with their conversations and think times, and how many conversations were too long.

    `delays_s`, by serial, has the think times that the trace states. Any other is the time between two arrivals, less
    `token_s` for each token of the answer between them.
    """
    requests: list[TraceRequest] = []
    found = too_long = 0
    for whole in conversations:
        if replace(selection, min_turns=1).cut(whole) != whole[: selection.max_turns]:
            too_long += 1
        if not (turns := selection.cut(whole)):
            continue
        requests.append(replace(turns[0], conversation=found))
        for last, turn in pairwise(turns):
            if (think_s := delays_s[turn.serial]) is None:
                think_s = turn.arrival_s - last.arrival_s - last.output_tokens * token_s
            requests.append(replace(turn, conversation=found, think_s=min(max(think_s, 0.0), selection.max_think_s)))
        found += 1
        if found == selection.conversations:
            break
    if not requests:
        raise InputError(
            f"no conversation of the trace has {selection.min_turns:,} or more turns within {selection.max_tokens:,} "
            "tokens. Lower --min-turns, or raise --max-seq-len or the size of the pool."
        )
    return requests, too_long
