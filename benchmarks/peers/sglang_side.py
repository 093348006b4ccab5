"""SGLang's default prefix cache, the unified radix tree with its Rust core, over its own paged allocator."""

import os
from array import array

import torch
from sglang_stand_ins import stand_in
from side import obey


def cache(block_size, pool_tokens):
    from sglang.srt.mem_cache.allocator.paged import PagedTokenToKVPoolAllocator
    from sglang.srt.mem_cache.base_prefix_cache import EvictParams, InsertParams, MatchPrefixParams
    from sglang.srt.mem_cache.cache_init_params import CacheInitParams
    from sglang.srt.mem_cache.radix_cache import RadixKey
    from sglang.srt.mem_cache.unified_cache.components import ComponentType
    from sglang.srt.mem_cache.unified_radix_cache import UnifiedRadixCache

    pool = PagedTokenToKVPoolAllocator(pool_tokens, block_size, torch.bfloat16, "cpu", None, False)
    parts = {"req_to_token_pool": None, "token_to_kv_pool_allocator": pool, "tree_components": (ComponentType.FULL,)}
    tree = UnifiedRadixCache(CacheInitParams(disable=False, page_size=block_size, tree_core_backend="rust", **parts))

    def serve(prompt):
        key = RadixKey(array("q", prompt))
        match = tree.match_prefix(MatchPrefixParams(key=key))
        hit, node = match.device_prefix_len, match.last_device_node
        slots, lock = tree.path_device_indices(node), tree.inc_lock_ref(node)
        if wanted := len(prompt) // block_size * block_size - hit:
            if (short := wanted - pool.available_size()) > 0:
                tree.evict(EvictParams(num_tokens=short))
            slots = torch.cat([slots, pool.alloc(wanted)])
        tree.insert(InsertParams(key=key, value=slots, prev_prefix_len=hit))
        tree.dec_lock_ref(node, lock.to_dec_params())
        return hit

    return serve


torch.set_num_threads(1)
stand_in()
obey(cache=cache)
os._exit(0)  # or Triton prints a page about its own leaks
