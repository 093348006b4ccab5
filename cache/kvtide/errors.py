"""The errors for input that a user can put right, and for a message that a peer should not have sent."""


class InputError(ValueError):
    """A setting, file or model that kvtide cannot use. The message is one line: the cause, and what to change."""


class BadMessage(ValueError):
    """A peer's message is malformed, ill-typed or out of range. It has changed nothing, and ends that link alone."""


class NotFiniteError(ArithmeticError):
    """A model's logits are NaN or infinite, so no token can be picked from them."""


class KVLostError(RuntimeError):
    """An edited sequence's KV was dropped, and its tokens alone would not give the same KV again."""


def advice_for(error: ModuleNotFoundError, install: str = "kvtide") -> str:
    """Say what to install for a module that kvtide-light leaves out. Under the full distribution, raise the error."""
    from importlib import metadata

    if any(metadata.distributions(name="kvtide")) or not any(metadata.distributions(name="kvtide-light")):
        raise error
    return f"this needs {error.name}, which kvtide-light leaves out. Install {install}."


def first_line(error: BaseException) -> str:
    """Return the start of a library's message, to quote in one of ours."""
    return str(error).strip().partition("\n")[0][:300].rstrip(".") or type(error).__name__
