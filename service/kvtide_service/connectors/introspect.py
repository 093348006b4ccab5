"""Finding an engine's private objects and wrapping their methods, for what its connector interface does not tell."""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Any

Hook = Callable[..., object]


def calling_instance(package: str, class_name: str) -> Any:
    """Return the nearest `self` up the call stack that is an instance of this class of the package's, or None."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        owner = frame.f_locals.get("self")
        for kind in type(owner).__mro__:
            if kind.__name__ == class_name and kind.__module__.startswith(f"{package}."):
                return owner
    return None


def wrap(owner: object, name: str, before: Hook | None = None, after: Hook | None = None) -> None:
    """Have the hooks run around each call of this object's method, with the call's arguments."""
    method = getattr(owner, name)

    @wraps(method)  # vLLM decodes a call's arguments by the signature
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        if before:
            before(*args, **kwargs)
        result = method(*args, **kwargs)
        if after:
            after(*args, **kwargs)
        return result

    setattr(owner, name, wrapped)
