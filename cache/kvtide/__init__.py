"""kvtide: a paged, tiered KV cache whose admission knows every tier."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from kvtide.core.pages.pool import Shortfall
    from kvtide.errors import InputError, KVLostError
    from kvtide.library.cache import KVCache
    from kvtide.library.handles import Handle, Step

__all__ = ["Handle", "InputError", "KVCache", "KVLostError", "Shortfall", "Step"]


def __getattr__(name: str) -> object:
    """These load torch, which most importers of the package do without."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module("kvtide.library.cache"), name)
