"""The processes that Ray places: ranks and host tiers."""
