"""The decisions that more than one state machine needs: admission, eviction and tenants' quotas."""
