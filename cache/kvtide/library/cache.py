"""The cache as a library, for people who write an engine. docs/library.md is its manual."""

from __future__ import annotations

import os
from collections import abc
from itertools import count
from typing import TYPE_CHECKING, Self

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from kvtide.core.config import RankConfig, pool_bytes_for
from kvtide.core.pages.footprint import in_view
from kvtide.core.pages.keys import model_key, root_key
from kvtide.core.pages.pool import Shortfall
from kvtide.core.policy.eviction_policies import new_eviction_policy
from kvtide.core.protocol.request import new_request
from kvtide.core.rank import edits
from kvtide.core.rank.block_tables import Sequence
from kvtide.errors import InputError, KVLostError
from kvtide.layout.groups import KVDtype, Layout
from kvtide.library.arguments import accepted_counts, check_at_least, check_length, packed_tokens, resolve_model
from kvtide.library.handles import Cached, Handle, Step
from kvtide.library.states import check_roll_back, inner_snapshots
from kvtide.library.tiers import Tiers, TierUsage
from kvtide.ops.paged import PagedKV, Scales
from kvtide.ops.rope import Rope

if TYPE_CHECKING:
    from transformers import PretrainedConfig

__all__ = ["Handle", "InputError", "KVCache", "KVLostError", "Shortfall", "Step"]


class KVCache:
    """A paged KV cache with prefix reuse, sequence edits and a host tier, for one thread.

    A step is `extend`, the engine's forward pass, and `commit`. A call that lacks room returns a `Shortfall`, and one
    that is misused raises `InputError`. Neither changes any sequence.

    Args:
        model: A hub name, a folder, a transformers config or a `Layout`. Make a layout with `resolve_layout` for
            narrowed windows, attention sinks or draft layers.
        device_tokens, device_bytes: The size of the pool. Give one of them.
        host_bytes: The most host memory to use. It is committed in the background as it fills, and it stops growing
            if the machine runs short.
        device: Where the pool is.
        block_size, kv_dtype, max_seq_len: By default 32, and the model's own. A `Layout` has all three already.
        max_sequences: How many may run at once. Suspended sequences do not count.
        eviction: "learned" or "lru".
        identity: Bytes that name the weights. Every key covers them.
        rope: For `shift`. It is taken from the config where that is possible.
        scales: The fp8 scales of each layer's K and V. They are 1 by default.
    """

    def __init__(
        self,
        model: str | os.PathLike[str] | PretrainedConfig | Layout,
        *,
        device_tokens: int | None = None,
        device_bytes: int | None = None,
        host_bytes: int = 0,
        device: torch.device | str = "cpu",
        block_size: int | None = None,
        kv_dtype: KVDtype | None = None,
        max_seq_len: int | None = None,
        max_sequences: int = 256,
        eviction: str = "learned",
        identity: bytes = b"",
        rope: Rope | None = None,
        scales: Scales | None = None,
    ) -> None:
        if (device_tokens is None) == (device_bytes is None):
            raise InputError("the pool needs one size. Give either device_tokens or device_bytes.")
        check_at_least(1, device_tokens=device_tokens, device_bytes=device_bytes, max_sequences=max_sequences)
        check_at_least(0, host_bytes=host_bytes)
        self.layout, rope, self._no_rope = resolve_model(model, block_size, kv_dtype, max_seq_len, rope)
        self._eviction_policy = new_eviction_policy(eviction, self.layout.block_size)
        # Without RoPE a position may index a table, so those that `remove` leaves unused count against the context.
        self._absolute_positions = rope is None and not isinstance(model, Layout)
        pool_bytes = device_bytes or pool_bytes_for(self.layout, device_tokens or 0)
        rank_config = RankConfig(self.layout, pool_bytes, max_batch_size=max_sequences)
        self._tiers = Tiers(rank_config, device, host_bytes, scales, rope)
        self._cache = self._tiers.cache
        self._tables = self._cache.tables
        self._model_key = model_key(self.layout, identity)
        self._ids = count(1)
        self._step: Step | None = None
        self._shut_down = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.shutdown()

    def shutdown(self) -> None:
        """Stop the mover's threads, and free the pool and the host tier."""
        if not self._shut_down:
            self._shut_down = True
            self._tiers.close()

    def usage(self) -> TierUsage:
        """Return each tier's bytes, once the copies under way have ended."""
        self._check_open()
        self._tiers.host.drain()
        return self._tiers.usage()

    def open(
        self,
        prompt: ArrayLike,
        *,
        salt: str = "",
        adapter_digest: bytes = b"",
        media_digests: abc.Sequence[bytes] = (),
    ) -> Handle | Shortfall:
        """Return a sequence that starts from as much of the prompt as any tier has, short of its last token.

        A block on the device that matches only in part is copied. Prompts share KV only if their salts and their
        digests are equal.
        """
        self._check_idle(new_row=True)
        tokens, _ = packed_tokens([prompt], self.layout)
        check_length(len(tokens), self.layout)
        root = root_key(self._model_key, salt, adapter_digest, media_digests)
        request = new_request(next(self._ids), tokens, 0, root, self.layout.block_size, reuse=True)
        handle = Handle(self._tables, request)
        if shortfall := self._onboard(handle):
            return shortfall
        # Tell the policy only now. A call that lacked room will be made again, which must not count as reuse.
        usage = self._tiers.usage()
        block_bytes = self.layout.cached_block_bytes
        self._eviction_policy.resize(
            sum(tier.total for tier in usage) // block_bytes, sum(tier.held for tier in usage) // block_bytes
        )
        handle.access = self._eviction_policy.begin(request)
        self._eviction_policy.found(handle.access, handle.computed)
        self._tables.set_eviction_bonus(self._running(handle), handle.access.eviction_bonus)
        return handle

    def extend(
        self,
        sequences: abc.Sequence[Handle],
        tokens: abc.Sequence[ArrayLike] | None = None,
        *,
        limit: int | None = None,
    ) -> Step | Shortfall:
        """Append `tokens[i]` to each sequence, and give pages to all that lacks KV, or to `limit` tokens of each."""
        self._check_idle()
        check_at_least(1, limit=limit)
        tables = self._tables
        rows = np.array([self._running(handle).row for handle in sequences], np.int64)
        new, added = packed_tokens([()] * len(rows) if tokens is None else tokens, self.layout)
        if not 0 < (distinct := len(set(sequences))) == len(rows) == len(added):
            raise InputError(
                f"got {len(rows)} sequences, {distinct} of them distinct, and {len(added)} lists of tokens. "
                "Name at least one sequence, each once, with one list each."
            )
        starts = tables.computed[rows]
        lengths = tables.length[rows] + added
        check_length(longest := int(lengths.max()), self.layout)
        if self._absolute_positions:
            check_length(int((lengths + [len(handle.gaps) for handle in sequences]).max()), self.layout)
        counts = np.minimum(lengths - starts, limit or longest)
        if not counts.all():
            raise InputError(f"sequence {counts.argmin()} of the step has nothing to run. Give it a token.")
        tables.ensure_width(longest)
        growth = tables.footprint.blocks(starts + counts) - tables.allocated[rows]
        inner = inner_snapshots(tables, rows, starts + counts)
        if shortfall := self._tiers.with_room(lambda evict: tables.grow(rows, growth, evict=evict, snapshots=inner)):
            return shortfall
        tables.append(rows, added, new)
        batch = tables.batch(rows, starts, counts, starts + counts == lengths, 0 * counts)
        self._step = Step.of(tuple(sequences), batch, self._kv.pool.device)
        return self._step

    def commit(self, step: Step, accepted: ArrayLike | None = None) -> None:
        """Mark the step's KV as written. A sequence that accepts fewer than its new tokens is cut off after those."""
        self._check_step(step)
        kept = step.counts if accepted is None else accepted_counts(accepted, step.counts)
        rows = np.array([handle.sequence.row if handle.sequence else -1 for handle in step.sequences])
        ends = step.starts + kept
        still_open = rows >= 0
        short = still_open & (kept < step.counts)
        check_roll_back(self._tables, rows[short], ends[short])
        for at in np.flatnonzero(short).tolist():
            step.sequences[at].note_roll_back(end := int(ends[at]))
            self._tables.truncate(self._running(step.sequences[at]), end)
        self._tables.advance(rows[still_open], ends[still_open])
        self._step = None
        self._tiers.flush()

    def close(self, sequence: Handle) -> None:
        """End a sequence, at any time. Its full, unedited blocks stay cached."""
        self._check_state(sequence, "running", "suspended")
        if sequence.access:
            self._eviction_policy.end(sequence.access, sequence.length - sequence.access.prompt_tokens)
        if sequence.state == "running":
            self._release(sequence)
        else:
            self._cache.offloader.discard(sequence.request.handle)
        sequence.move_to("closed")
        self._tiers.flush()

    def fork(self, sequence: Handle) -> Handle | Shortfall:
        """Return a second sequence with the same tokens. The two share their full blocks until one edits them."""
        self._check_idle(new_row=True)
        parent = self._running(sequence)
        child = self._tiers.with_room(lambda evict: edits.fork(self._tables, parent, next(self._ids), evict=evict))
        if isinstance(child, Shortfall):
            return child
        handle = Handle(self._tables, child.request, sequence.gaps)
        handle.move_to("running", child)
        return handle

    def remove(self, sequence: Handle, start: int, end: int) -> Shortfall | None:
        """Drop the computed tokens `start .. end`. Later ones keep their positions; with none, this is a roll-back."""
        return self._cut(sequence, start, end, keep_positions=True)

    def shift(self, sequence: Handle, start: int, end: int) -> Shortfall | None:
        """Drop the computed tokens `start .. end`, and move later ones down by as many positions, rotating their K."""
        if self._kv.rope is None:
            raise InputError(self._no_rope)
        for group in range(len(self.layout.groups)):
            self._kv.check_shift(group)
        return self._cut(sequence, start, end, keep_positions=False)

    def suspend(self, sequence: Handle) -> None:
        """Start to move a sequence to the host tier. What the tier cannot take stays until the room is needed."""
        self._check_idle()
        running = self._running(sequence)
        if sequence.computed:
            sequence.request = self._cache.offloader.suspend(running, ticket=next(self._ids))
            self._cache.offloader.flush(sequence.request.handle)
        else:
            self._release(sequence)
        sequence.move_to("suspended")
        self._tiers.flush()

    def resume(self, sequence: Handle, *, recompute_edited: bool = False) -> Shortfall | None:
        """Bring a sequence back. If some of its KV had to be dropped, `computed` is lower than it was.

        Edited KV cannot be computed again, so then this raises `KVLostError`, unless `recompute_edited` is set.
        """
        self._check_idle(new_row=True)
        self._check_state(sequence, "suspended")
        return self._onboard(sequence, whole=sequence.request.discarded > 0 and not recompute_edited)

    def compact(self) -> int:
        """Move the pool's pages to its bottom, evicting none. Returns the bytes in which they then lie."""
        self._check_idle()
        return self._tiers.compact()

    def shrink(self, *, device_bytes: int | None = None, host_bytes: int | None = None) -> TierUsage:
        """Give memory back, as far as running sequences allow. Suspended sequences may lose KV.

        The pool is made anew, so drop your views of it first, and take them again afterwards.
        """
        self._check_idle()
        check_at_least(0, device_bytes=device_bytes, host_bytes=host_bytes)
        self._tiers.shrink(device_bytes, host_bytes)
        return self.usage()

    def group_of(self, layer: int) -> int:
        """Return the index of this attention layer's block table and slot mapping in a step."""
        if (group := self._kv.group_of.get(layer)) is None:
            raise InputError(f"layer {layer} keeps no keys and values. The layout's groups list those that do.")
        return group

    def view(self, layer: int, group: int | None = None) -> tuple[Tensor, ...]:
        """Return K and V, or MLA's latent, in place: [pages, block_size, kv_heads, head_dim].

        For the keys of a sparse-attention indexer, give its `group`.
        """
        return self._kv.view(layer, self.group_of(layer) if group is None else group)

    def state(self, layer: int) -> tuple[Tensor, Tensor]:
        """Return a recurrent layer's snapshots, in place: [pages, recurrent_elements] and [pages, conv_elements].

        A sequence starts from the page of block `(step.starts - 1) // block_size`, or from nothing at position 0. For
        each index `i` in `step.snapshots`, write the state after `step.tokens[i]` into the page
        `step.slot_mappings[group][i] // block_size`. Those are each sequence's last token, and a few ends of blocks.
        Other blocks have no page of their own, and their slots name the last page.
        """
        return self._kv.state(layer)

    @torch.no_grad()
    def write(self, step: Step, layer: int, *planes: Tensor) -> None:
        """Store a step's K and V, or MLA's latent, in the cache's format: each [tokens, kv_heads, head_dim]."""
        self._check_step(step)
        group = self.group_of(layer)
        spec = self.layout.groups[group]
        slots = step.slot_mappings[group]
        wanted = [[len(slots), spec.kv_heads, spec.head_dim]] * spec.planes
        if (shapes := [list(plane.shape) for plane in planes]) != wanted:
            raise InputError(f"layer {layer} got tensors of {shapes}. Give it {wanted}.")
        self._kv.write(layer, slots // self.layout.block_size, slots % self.layout.block_size, *planes)

    def read(self, sequence: Handle, layer: int, dtype: torch.dtype = torch.float32) -> tuple[Tensor, ...]:
        """Return decoded copies of what the sequence's next token attends to, then of its tokens in the open step."""
        group = self.group_of(layer)
        row = self._running(sequence).row
        end = sequence.computed + (self._step.count_of.get(sequence, 0) if self._step else 0)
        blocks, places = np.divmod(in_view(self.layout.groups[group], sequence.computed, end), self.layout.block_size)
        offsets = self._cache.pool.offsets[self._tables.tables[group, row, blocks]]
        return self._kv.read(layer, offsets // self.layout.page_bytes[group], places, dtype)

    @property
    def _kv(self) -> PagedKV:
        self._check_open()
        return self._tiers.kv

    def _onboard(self, handle: Handle, *, whole: bool = False) -> Shortfall | None:
        if isinstance(found := self._tiers.onboard(handle.request, whole=whole), Shortfall):
            return found
        sequence, host_tokens = found
        handle.move_to("running", sequence)
        handle.cached = Cached(handle.computed - host_tokens, host_tokens)
        self._change_private_keys(sequence)
        return None

    def _cut(self, handle: Handle, start: int, end: int, *, keep_positions: bool) -> Shortfall | None:
        self._check_idle()
        sequence = self._running(handle)
        shift = 0 if keep_positions else start - end
        if not 0 <= start < end <= handle.computed:
            raise InputError(
                f"cannot drop tokens {start:,} .. {end:,} of a sequence with {handle.computed:,} computed. "
                "Give a range that is not empty, within those."
            )
        short = self._tiers.with_room(lambda evict: edits.cut(self._tables, sequence, start, end, shift, evict=evict))
        if short:
            return short
        if start == self._tables.length[sequence.row]:
            handle.note_roll_back(start)
        else:
            handle.note_cut(start, end, keep_positions=keep_positions)
        self._change_private_keys(sequence)
        return None

    def _release(self, handle: Handle) -> None:
        sequence = self._running(handle)
        handle.request = self._tables.snapshot(sequence)
        self._tables.close(sequence)

    def _change_private_keys(self, sequence: Sequence) -> None:
        """Give the sequence a new id, since recomputed tokens must not share private keys with their edited KV."""
        sequence.request = sequence.request._replace(handle=next(self._ids))

    def _running(self, handle: Handle) -> Sequence:
        self._check_state(handle, "running")
        assert handle.sequence
        return handle.sequence

    def _check_state(self, handle: Handle, *states: str) -> None:
        self._check_open()
        if not isinstance(handle, Handle) or handle.tables is not self._tables:
            raise InputError(f"this {type(handle).__name__} is no sequence of this cache. Use what its open returned.")
        if handle.state not in states:
            raise InputError(f"the sequence is {handle.state}. This call needs one that is {' or '.join(states)}.")

    def _check_open(self) -> None:
        if self._shut_down:
            raise InputError("the cache has been shut down. Make a new one.")

    def _check_idle(self, *, new_row: bool = False) -> None:
        """Raise if a step is open, since an allocation may move pages and so make its block tables wrong."""
        self._check_open()
        if self._step:
            raise InputError("a step is open. Commit it first.")
        if new_row and (rows := len(self._tables.by_row)) == len(self._tables.length):
            raise InputError(f"{rows:,} sequences are running. Close or suspend one, or raise max_sequences.")

    def _check_step(self, step: Step) -> None:
        self._check_open()
        if step is not self._step:
            raise InputError(f"this {type(step).__name__} is not the open step. Use what the last extend returned.")
