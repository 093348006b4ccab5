"""The Triton kernel that computes decode attention on the pages in place."""

import triton
import triton.language as tl


@triton.jit(do_not_specialize=["queries", "blocks", "span"])  # type: ignore[untyped-decorator]
def attend_span(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    table: tl.tensor,
    plan: tl.tensor,
    outputs: tl.tensor,
    totals: tl.tensor,
    queries: tl.int32,
    blocks: tl.int32,
    span: tl.int32,
    scale: tl.float32,
    PAGE_STRIDE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SHARED: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    SOFTCAP: tl.constexpr,
    TILE_HEADS: tl.constexpr,
    TILE_DIM: tl.constexpr,
    TILE_KEYS: tl.constexpr,
) -> None:
    """One query token's attention, in the SHARED heads of one KV head, over one `span` of its keys.

    q is [queries, heads, HEAD_DIM], and `table` [sequences, blocks]. `plan` is [4, queries]: a query's sequence; its
    sinks, which are its first keys; the position of the next key; and its keys in all. The results are `outputs`
    [queries, heads, spans, HEAD_DIM], and the log of the sum of the weights in `totals` [queries, heads, spans].
    """
    query = tl.program_id(0).to(tl.int64)
    kv_head = tl.program_id(1)
    part = tl.program_id(2)
    pages = table + tl.load(plan + query).to(tl.int64) * blocks
    sinks = tl.load(plan + queries + query)
    first = tl.load(plan + 2 * queries + query)
    start = part * span
    stop = tl.minimum(start + span, tl.load(plan + 3 * queries + query))

    shared = tl.arange(0, TILE_HEADS)
    dims = tl.arange(0, TILE_DIM)[None, :]
    heads = (query * KV_HEADS + kv_head) * SHARED + shared
    wanted = (shared < SHARED)[:, None] & (dims < HEAD_DIM)
    query_heads = tl.load(q + heads[:, None] * HEAD_DIM + dims, mask=wanted, other=0.0)

    best = tl.full([TILE_HEADS], float("-inf"), tl.float32)
    total = tl.full([TILE_HEADS], 0.0, tl.float32)
    output = tl.full([TILE_HEADS, TILE_DIM], 0.0, tl.float32)
    while start < stop:
        key = start + tl.arange(0, TILE_KEYS)
        live = key < stop
        position = tl.where(key < sinks, key, key - sinks + first)
        page = tl.load(pages + position // BLOCK_SIZE, mask=live, other=0).to(tl.int64)
        at = (page * PAGE_STRIDE + (position % BLOCK_SIZE * KV_HEADS + kv_head) * HEAD_DIM)[:, None] + dims
        # Slots past the end are never loaded, because a weight of 0 would not cancel a NaN.
        readable = live[:, None] & (dims < HEAD_DIM)
        keys = tl.load(k + at, mask=readable, other=0.0).to(query_heads.dtype)
        values = tl.load(v + at, mask=readable, other=0.0).to(query_heads.dtype)
        scores = tl.dot(query_heads, tl.trans(keys), input_precision="ieee") * scale
        if SOFTCAP > 0:
            scores = SOFTCAP * (2 / (1 + tl.exp(scores * (-2 / SOFTCAP))) - 1)  # tanh
        scores = tl.where(live[None, :], scores, float("-inf"))
        highest = tl.maximum(best, tl.max(scores, 1))
        weights = tl.exp(scores - highest[:, None])
        rescale = tl.exp(best - highest)
        total = total * rescale + tl.sum(weights, 1)
        output = output * rescale[:, None] + tl.dot(weights.to(query_heads.dtype), values, input_precision="ieee")
        best = highest
        start += TILE_KEYS

    # The highest score alone has a weight of 1, so this changes only a span with no keys, whose log stays -inf.
    total = tl.maximum(total, 1.0)
    results = heads * tl.num_programs(2) + part
    tl.store(outputs + results[:, None] * HEAD_DIM + dims, output / total[:, None], mask=wanted)
    tl.store(totals + results, best + tl.log(total), mask=shared < SHARED)
