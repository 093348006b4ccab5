"""The pages of one tier: their keys, their reference counts, their places in slabs, and their order of eviction."""
