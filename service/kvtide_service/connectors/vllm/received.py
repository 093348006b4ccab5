"""Telling which requests depend on KV that another connector has loaded, such as NIXL from a prefill server.

Nothing says which weights made that KV. So neither it nor any KV computed on top of it may be stored under this
engine's keys, also not by a later request that finds it in vLLM's own prefix cache.
"""

from typing import Any, NamedTuple


def awaits_remote_prefill(request: Any) -> bool:
    """Whether a prefill server holds this request's KV, which another connector has yet to load."""
    return bool(request.kv_transfer_params and request.kv_transfer_params.get("do_remote_prefill"))


class _Load(NamedTuple):
    tokens: int
    blocks: list[int]


class ReceivedKV:
    """Every block that vLLM hands out is untrusted, unless it goes to a request that depends on no received KV."""

    def __init__(self, manager: Any) -> None:
        self._untrusted_blocks: set[int] = set()
        self._untrusted_requests: set[str] = set()
        self._loads: dict[str, _Load] = {}  # by request, until vLLM says whether the load is ours
        self._new_blocks: list[int] = []  # since the last allocation began
        # vLLM tells a connector neither of another's load nor which blocks a request has hit.
        pool = manager.block_pool
        self._get_new_blocks, pool.get_new_blocks = pool.get_new_blocks, self._hand_out
        self._allocate_slots, manager.allocate_slots = manager.allocate_slots, self._allocate

    def is_trusted(self, request_id: str, own_tokens: int) -> bool:
        """Call it each time that vLLM has admitted the request, with the tokens that kvtide is to load for it."""
        if load := self._loads.pop(request_id, None):
            if load.tokens > own_tokens:
                self._untrusted_requests.add(request_id)
            elif request_id not in self._untrusted_requests:
                self._untrusted_blocks.difference_update(load.blocks)
        return request_id not in self._untrusted_requests

    def forget(self, request_id: str) -> None:
        self._untrusted_requests.discard(request_id)
        self._loads.pop(request_id, None)

    def _hand_out(self, *args: Any, **options: Any) -> Any:
        blocks = self._get_new_blocks(*args, **options)
        ids = [block.block_id for block in blocks]
        self._new_blocks += ids
        self._untrusted_blocks.update(ids)
        return blocks

    def _allocate(
        self,
        request: Any,
        *args: Any,
        new_computed_blocks: Any = None,
        num_external_computed_tokens: int = 0,
        **options: Any,
    ) -> Any:
        """The two arguments are passed on by name, so a vLLM that renames one fails here."""
        self._new_blocks = []
        allocated = self._allocate_slots(
            request,
            *args,
            new_computed_blocks=new_computed_blocks,
            num_external_computed_tokens=num_external_computed_tokens,
            **options,
        )
        if allocated is None:
            return None
        if new_computed_blocks is not None:
            hit = (block.block_id for group in new_computed_blocks.blocks for block in group)
            if not self._untrusted_blocks.isdisjoint(hit):
                self._untrusted_requests.add(request.request_id)
        if num_external_computed_tokens:
            self._loads[request.request_id] = _Load(num_external_computed_tokens, self._new_blocks)
        elif request.request_id not in self._untrusted_requests:
            self._untrusted_blocks.difference_update(self._new_blocks)
        return allocated
