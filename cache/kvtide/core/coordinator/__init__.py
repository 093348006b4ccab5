"""The coordinator's decisions: one queue for each served model, placement, and leases.

Why every request finishes, which the seeded simulation checks under faults:

1. A request that cannot fit alone is refused, by the arithmetic that admission uses. So an empty rank admits anything.
2. A rank never reserves more than its pool. A sequence reserves its cached prefix, the rest of its prompt and its
   drafts at once or not at all, and each later page before it takes it.
3. Reserved pages can always be found. Every other page is free, cached, in flight, or a suspended sequence's. Copies
   end. Cached and suspended pages go to the host tier, and are dropped if that is full, absent or silent.
4. Some sequence can always grow. Under `max_utilization` the latest tickets are suspended until the rest fit, and by
   (1) the earliest fits alone. It keeps its tokens, so even a recompute makes progress. Under `guaranteed_no_evict` a
   reservation grows only if the sequences can still finish one after another (the banker's algorithm).
5. Every request becomes the earliest. A ticket is fixed at first admission, a rank admits no later ticket while an
   earlier one is suspended on it, and each sequence ends within a context's length or is preempted. A waiting request
   rises to the front by age, and then a rank is reserved for it, for twice as long each time. Leases expire.

So a request waits, for each one ahead of it, no longer than a context takes to generate or a lease lasts, times a few
doublings. The exception is a request that no rank can hold beside its endless streams under `guaranteed_no_evict`.
"""
