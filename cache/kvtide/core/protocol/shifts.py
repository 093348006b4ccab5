"""The context shift of a hosted sequence: when its context is full, half of it goes."""

from kvtide.errors import InputError
from kvtide.layout.groups import Layout

SHIFTED_KV_LOST = (
    "the KV of this request's shifted context was lost, and the tokens that remain would give another answer. "
    "Send what you have as a new request, or raise --host-size if it was lost for lack of room."
)


def shift_range(layout: Layout, keep: int) -> tuple[int, int]:
    """Return the range of tokens to discard from a full context. Raises InputError if this layout allows no shift."""
    if kind := next((group.kind for group in layout.groups if group.kind in ("chunked", "state")), None):
        raise InputError(f"a model with {kind} layers cannot shift its context. Leave out shift_keep.")
    computed = layout.max_seq_len - 1
    keep = max(keep, *(group.sinks for group in layout.groups))
    discard = (computed - keep) // 2
    if windows := [group.window for group in layout.groups if group.window and group.window < layout.max_seq_len]:
        # What has left a window must not come back into view. Whole blocks need no page beyond the window's own.
        discard = min(discard, computed - keep - max(windows) + 1)
        discard -= discard % layout.block_size
    if discard < 1:
        raise InputError(
            f"keeping {keep:,} of a context of {layout.max_seq_len:,} tokens leaves nothing to discard. "
            "Lower shift_keep or raise --max-seq-len."
        )
    return keep, keep + discard
