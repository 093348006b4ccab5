"""Chat and plain completions in front of hosted ranks, which take and give only token ids."""

from kvtide_service.gateway.hosted.completions import complete, stream

__all__ = ["complete", "stream"]
