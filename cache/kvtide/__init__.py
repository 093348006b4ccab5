"""kvtide: a paged, tiered KV cache whose admission knows every tier."""

from importlib import import_module
from typing import TYPE_CHECKING

from kvtide.errors import InputError, KVLostError, advice_for

if TYPE_CHECKING:
    from kvtide.core.pages.pool import Shortfall
    from kvtide.library.cache import KVCache
    from kvtide.library.handles import Handle, Step

__all__ = ["Handle", "InputError", "KVCache", "KVLostError", "Shortfall", "Step"]


def __getattr__(name: str) -> object:
    """These load torch, which most importers of the package do without."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    try:
        return getattr(import_module("kvtide.library.cache"), name)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(f"kvtide.{name}: {advice_for(error)}", name=error.name) from None
