"""KV events: the tiers' changes as a router needs them, with each block's tokens. See docs/events.md."""

import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from kvtide.core.coordinator.cluster import RankView
from kvtide.core.coordinator.coordinator import Coordinator
from kvtide.core.coordinator.outputs import KeyNotice, KeysChanged, Medium, PromptSeen, TiersReset
from kvtide.core.pages.arrays import as_blocks
from kvtide.core.pages.footprint import Footprint
from kvtide.core.pages.keys import Key, group_of, link
from kvtide.core.pages.pool import Change
from kvtide.core.protocol.epochs import Scope
from kvtide.core.protocol.prefix import Prefix
from kvtide.core.protocol.rank import Output
from kvtide.core.protocol.request import Request
from kvtide.core.protocol.store import STORE

Tier = tuple[int | str, Medium]  # of a rank or of a node
KVEvent = dict[str, Any]  # as vLLM sends it
Listener = Callable[[int, int, list[KVEvent]], None]  # takes a rank, a batch's sequence number and its events

IN_STORE: Tier = STORE, "REMOTE"
CLEARED = {"type": "AllBlocksCleared"}
SPEC_KINDS = {  # vLLM's names for the kinds of group. llm-d ignores a group without one, and indexes only the first two
    "full": "full_attention",
    "mla": "mla_attention",
    "window": "sliding_window",
    "chunked": "chunked_local_attention",
    "state": "mamba",
}
KNOWN_S = 120.0  # for how long a block that no tier has is remembered, in case it is on its way to one
LINGER_S = 5.0  # for how long a rank may go on with a request that has ended


@dataclass(slots=True)
class Block:
    parent: Key | None
    tokens: bytes
    depth: int
    scope: Scope
    footprint: Footprint
    touched_s: float


@dataclass(slots=True)
class Answer:
    """A running request's tokens since its last full block."""

    scope: Scope
    footprint: Footprint
    key: Key  # of that block, or the root
    depth: int
    tail: list[int]


class Events:
    """Turns the tiers' changes into KV events.

    Tiers know only keys, so a block is announced once a tier has it and a request has supplied its tokens.
    A node's tiers serve many models and versions, and a rank is told only of the blocks that it could load.
    """

    def __init__(self, core: Coordinator) -> None:
        self.listeners: list[Listener] = []
        self.numbers: dict[int, int] = defaultdict(int)  # by rank: how many batches it has had
        self._core = core
        self._blocks: dict[Key, Block] = {}
        self._announced: dict[Tier, set[Key]] = defaultdict(set)  # the keys of pages
        self._answers: dict[int, Answer] = {}  # by handle
        self._ended: deque[tuple[float, int]] = deque()
        self._sweep_at = 0

    def learn(self, scope: Scope, request: Request, footprint: Footprint) -> None:
        size, keys, now_s = footprint.block_size, request.keys[: request.private_from], time.monotonic()
        contents = as_blocks(request.tokens[: len(keys) * size], size).tolist()
        new = [key for key in keys if key not in self._blocks]
        for depth, (key, tokens) in enumerate(zip(keys, contents, strict=True)):
            self._blocks[key] = Block(keys[depth - 1] if depth else None, tokens, depth, scope, footprint, now_s)
        cluster, present = self._core.cluster, defaultdict[Tier, list[Key]](list)
        for page in Prefix.whole(new, footprint).keys_from(0):
            if (tiers := cluster.directory.tiers_of(page)) & cluster.store_tier:
                present[IN_STORE].append(page)
            for bit, owner in cluster.owners(tiers):
                if isinstance(owner, RankView):
                    present[owner.index, "GPU"].append(page)
                else:
                    present[owner.name, "CPU" if bit == owner.host_tier else "STORAGE"].append(page)
        for tier, pages in present.items():
            self.changed(tier, [Change(True, pages)])
        self._tidy(now_s)

    def started(self, scope: Scope, request: Request, footprint: Footprint) -> None:
        self.learn(scope, request, footprint)
        if (depth := len(request.keys)) < request.private_from:
            tail = request.tokens[depth * footprint.block_size :].tolist()
            key = request.keys[-1] if depth else request.root
            self._answers[request.handle] = Answer(scope, footprint, key, depth, tail)

    def ended(self, handle: int) -> None:
        self._ended.append((time.monotonic(), handle))

    def generated(self, output: Output) -> None:
        now_s = time.monotonic()
        for handle, token in zip(output.handles.repeat(output.counts).tolist(), output.tokens.tolist(), strict=True):
            if answer := self._answers.get(handle):
                answer.tail.append(token)
                while len(answer.tail) >= (size := answer.footprint.block_size):
                    tokens, parent = np.array(answer.tail[:size], np.uint32).tobytes(), answer.key
                    place = answer.depth, answer.scope, answer.footprint
                    block = Block(parent if answer.depth else None, tokens, *place, now_s)
                    answer.key = link(parent, [tokens])[0]
                    answer.depth += 1
                    del answer.tail[:size]
                    self._blocks[answer.key] = block

    def changed(self, tier: Tier, changes: Iterable[Change]) -> None:
        (owner, medium), announced, now_s = tier, self._announced[tier], time.monotonic()
        news: list[Change] = []
        for stored, keys in changes:
            pages = [key for key in dict.fromkeys(keys) if key[:32] in self._blocks and (key in announced) != stored]
            (announced.update if stored else announced.difference_update)(pages)
            for key in pages:
                self._blocks[key[:32]].touched_s = now_s
            news.append(Change(stored, pages))
        if isinstance(owner, int):
            ranks: dict[int, Key | None] = {owner: None}
        elif tier == IN_STORE:
            ranks = {index: rank.model_key for index, rank in self._core.cluster.ranks.items()}
        else:
            node = self._core.cluster.nodes.get(owner)
            ranks = {rank.index: rank.model_key for rank in node.ranks} if node else {}
        events = {model_key: self._events(news, medium, model_key) for model_key in set(ranks.values())}
        for index, model_key in ranks.items():
            if events[model_key]:
                self._publish(index, events[model_key])

    def handle(self, notice: KeyNotice) -> None:
        match notice:
            case PromptSeen(entry, footprint):
                self.learn(entry.scope, entry.request, footprint)
            case KeysChanged(owner, medium, changes):
                self.changed((owner, medium), changes)
            case TiersReset(str(node)):
                tiers: list[Tier] = [IN_STORE] if node == STORE else [(node, "CPU"), (node, "STORAGE")]
                for tier in tiers:
                    self.changed(tier, [Change(False, list(self._announced[tier]))])
                    del self._announced[tier]
            case TiersReset(int(index)):
                self._announced.pop((index, "GPU"), None)
                self._publish(index, self.snapshot(index))

    def restart_numbers(self, index: int) -> None:
        """Publish a snapshot of a rank as its batch number zero."""
        self.numbers[index] = 0
        self._publish(index, self.snapshot(index))

    def has_rank(self, index: int) -> bool:
        return index in self._core.cluster.ranks

    def model_of(self, index: int) -> str:
        rank = self._core.cluster.ranks.get(index)
        return rank.served_name if rank else ""

    def snapshot(self, index: int) -> list[KVEvent]:
        """Events that bring any index of this rank up to date."""
        events: list[KVEvent] = [CLEARED]
        if rank := self._core.cluster.ranks.get(index):
            tiers: list[Tier] = [(index, "GPU"), (rank.node.name, "CPU"), (rank.node.name, "STORAGE"), IN_STORE]
            stored: list[KVEvent] = []
            for tier in tiers:
                stored += self._stored(self._of_version(self._announced[tier], rank.model_key), tier[1])
            groups = rank.footprint.layout.groups
            # A window group may lack a block's parent, which the groups that keep every block then have announced.
            for group in sorted(range(len(groups)), key=lambda group: groups[group].kind not in ("full", "mla")):
                events += _parents_first([event for event in stored if event.get("group_idx", 0) == group])
        return events

    def _publish(self, index: int, events: list[KVEvent]) -> None:
        self.numbers[index] += 1
        for listener in self.listeners:
            listener(index, self.numbers[index] - 1, events)

    def _events(self, changes: list[Change], medium: Medium, model_key: Key | None) -> list[KVEvent]:
        events: list[KVEvent] = []
        for stored, keys in changes:
            pages = self._of_version(keys, model_key)
            events += self._stored(pages, medium) if stored else self._removed(pages, medium)
        return events

    def _of_version(self, pages: Iterable[Key], model_key: Key | None) -> list[Key]:
        """Return the pages that a rank with this `RankView.model_key` could load."""
        return [page for page in pages if model_key is None or self._blocks[page[:32]].scope.model == model_key]

    def _stored(self, pages: Iterable[Key], medium: Medium) -> Iterator[KVEvent]:
        """One event for each run of blocks that follow each other, and a run after the one that it branches from."""
        runs: list[list[Key]] = []
        by_last: dict[Key, list[Key]] = {}
        for page in sorted(pages, key=lambda page: self._blocks[page[:32]].depth):
            if (run := by_last.pop((self._blocks[page[:32]].parent or b"") + page[32:], None)) is None:
                runs.append(run := [])
            run.append(page)
            by_last[page] = run
        for run in runs:
            blocks = [self._blocks[page[:32]] for page in run]
            scope, parent = blocks[0].scope, blocks[0].parent
            event = {
                "type": "BlockStored",
                "block_hashes": list(map(_hash, run)),
                "parent_block_hash": parent and _hash(parent),
                "token_ids": np.frombuffer(b"".join(block.tokens for block in blocks), np.uint32).tolist(),
                "block_size": blocks[0].footprint.block_size,
                "lora_id": None,
                **_place(medium),
                "lora_name": scope.adapter or None,
            }
            if scope.salt and parent is None:
                event["extra_keys"] = [[*filter(None, [scope.adapter]), scope.salt], *[None] * (len(run) - 1)]
            yield event | self._group(run[0], with_kind=True)

    def _removed(self, pages: list[Key], medium: Medium) -> Iterator[KVEvent]:
        for group in sorted(set(map(group_of, pages))):
            some = [page for page in pages if group_of(page) == group]
            event = {"type": "BlockRemoved", "block_hashes": list(map(_hash, some)), **_place(medium)}
            yield event | self._group(some[0])

    def _group(self, page: Key, *, with_kind: bool = False) -> KVEvent:
        """The fields that name a page's group. A model with one group has none."""
        index, groups = group_of(page), self._blocks[page[:32]].footprint.layout.groups
        if len(groups) == 1:
            return {}
        fields: KVEvent = {"group_idx": index}
        if with_kind:
            fields["kv_cache_spec_kind"] = SPEC_KINDS[groups[index].kind]
            fields["kv_cache_spec_sliding_window"] = groups[index].window if groups[index].kind == "window" else None
        return fields

    def _tidy(self, now_s: float) -> None:
        while self._ended and self._ended[0][0] < now_s - LINGER_S:
            self._answers.pop(self._ended.popleft()[1], None)
        if len(self._blocks) > self._sweep_at:
            kept = {page[:32] for pages in self._announced.values() for page in pages}
            recent_s = now_s - KNOWN_S
            self._blocks = {key: one for key, one in self._blocks.items() if one.touched_s > recent_s or key in kept}
            self._sweep_at = 2 * len(self._blocks) + 1024


def _place(medium: Medium) -> KVEvent:
    return {"medium": "STORAGE", "locality": medium} if medium == "REMOTE" else {"medium": medium}


def _hash(key: Key) -> int:
    return int.from_bytes(key[:8])


def _parents_first(events: list[KVEvent]) -> list[KVEvent]:
    """Order events so that each comes after the one with its parent block, which may be of another tier."""
    known = {block for event in events for block in event["block_hashes"]}
    children: dict[int | None, list[KVEvent]] = defaultdict(list)
    for event in events:
        children[event["parent_block_hash"] if event["parent_block_hash"] in known else None].append(event)
    ordered = children.pop(None, [])
    for event in ordered:  # which grows meanwhile
        ordered += [child for block in event["block_hashes"] for child in children.pop(block, [])]
    return ordered
