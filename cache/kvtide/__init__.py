"""kvtide: a paged, tiered KV cache whose admission knows every tier."""
