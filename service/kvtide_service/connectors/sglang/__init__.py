"""A storage backend for SGLang's HiCache."""

from kvtide_service.connectors.sglang.storage import KVTideStorage

__all__ = ["KVTideStorage"]
