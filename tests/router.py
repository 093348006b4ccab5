"""An index of KV events, as a router keeps one. It hashes the tokens itself, and takes ours as opaque names."""

from collections import defaultdict

from kvtide_service import Cached

MEDIA = "GPU", "CPU", "STORAGE"


class Index:
    def __init__(self):
        self.stored = defaultdict(set)  # by rank and medium: prefixes
        self._prefixes = {None: ()}  # by our hash

    def apply(self, rank, event):
        if event["type"] == "AllBlocksCleared":
            for medium in MEDIA:
                self.stored[rank, medium].clear()
        elif event["type"] == "BlockRemoved":
            for name in event["block_hashes"]:
                self.stored[rank, event["medium"]].remove(self._prefixes[name])
        else:
            prefix, size = self._prefixes[event.get("parent_block_hash")], event["block_size"]
            for at, name in enumerate(event["block_hashes"]):
                prefix = self._prefixes[name] = (*prefix, *event["token_ids"][at * size : (at + 1) * size])
                self.stored[rank, event["medium"]].add(prefix)

    def lookup(self, rank, tokens, size=16):
        ends, end = [], 0
        for count in range(1, 4):
            while end + size <= len(tokens) and any(
                tuple(tokens[: end + size]) in self.stored[rank, m] for m in MEDIA[:count]
            ):
                end += size
            ends.append(end)
        return Cached(ends[0], ends[1] - ends[0], ends[2] - ends[1])

    def agrees_with(self, client, prompts):
        return all(self.lookup(hit.rank, tokens) == hit.cached for tokens in prompts for hit in client.lookup(tokens))
