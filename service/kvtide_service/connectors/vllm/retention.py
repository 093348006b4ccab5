"""Having vLLM keep the windows and the recurrent state that a shared prefix needs, so that they are stored.

By default it keeps them at a prompt's end, and where a prompt parts from the full-attention blocks in its own pool.
"""

from typing import Any

from kvtide.core.pages.arrays import Flags
from kvtide.core.pages.footprint import Footprint


def keep_every_window(coordinator: Any, footprint: Footprint) -> None:
    """Keep all blocks of a model that has only windows, since none of its groups would show where prompts part."""
    if not (footprint.lasting_bytes or footprint.states) and coordinator.retention_interval == 0:
        coordinator.retention_interval = None


def mark_shared_prefix(request: Any, present: Flags, hit_tokens: int, footprint: Footprint) -> None:
    """Tell vLLM how far the host tier has a prompt's full-attention blocks, if that is beyond the hit.

    `present` is [groups, blocks]. vLLM ends a chunk there if it must, and keeps what a later prompt needs to hit.
    """
    if footprint.sliding and footprint.lasting_bytes:
        full = [group for group in footprint.attention if group not in footprint.windows]
        shared_tokens = int(present[full].all(axis=0).cumprod().sum()) * footprint.block_size
        if shared_tokens > max(hit_tokens, request.shared_prefix_boundary):
            request.shared_prefix_boundary = shared_tokens
