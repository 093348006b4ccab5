"""Reading a vLLM request's `session_id` and `kv_hints`. As in vLLM, what is malformed or unknown is skipped."""

from itertools import islice
from typing import Any

from kvtide.core.protocol.connector import Hint
from kvtide_service.limits import DEFAULT_RETAIN_S, MAX_NAME_BYTES

PROTOCOL_VERSION, ACTION_VERSION = "0.1", "1"  # of the envelope, and the major one of an action
MAX_TTL_S = 3600.0  # as in vLLM's own offloading
MAX_HINTS = 16  # of one request


def session_of(request: Any) -> str:
    return _name(request.session_id)


def hints_of(request: Any) -> tuple[Hint, ...]:
    """Return the actions that are meant for a host tier: those that vLLM's own offloading takes."""
    envelope = request.kv_hints
    if envelope is None or envelope.protocol_version != PROTOCOL_VERSION:
        return ()
    actions = (action for action in envelope.actions if action.action_version.split(".")[0] == ACTION_VERSION)
    hints = (_hint(action.action_type, action.payload, session_of(request)) for action in actions)
    return tuple(islice(filter(None, hints), MAX_HINTS))


def _hint(kind: str, payload: dict[str, Any], session: str) -> Hint | None:
    """vLLM calls the name of a retain its `lease_id`. It has nothing to do with kvtide's leases."""
    given = payload.get("lease_id")
    if kind == "cpu.invalidate" and "scope" in payload:
        return Hint("invalidate") if payload["scope"] == "request" and given is None else None
    if not (name := session if given is None and kind != "cpu.invalidate" else _name(given)):
        return None
    ttl_s = DEFAULT_RETAIN_S if payload.get("ttl_s") is None else payload["ttl_s"]
    match kind:
        case "cpu.retain" if type(ttl_s) in (int, float) and ttl_s > 0:
            return Hint("retain", name, float(min(ttl_s, MAX_TTL_S)))
        case "cpu.release":
            return Hint("release", name)
        case "cpu.invalidate":
            return Hint("invalidate", name)
    return None


def _name(value: object) -> str:
    """A string that is not printable may not be encodable either."""
    return value if isinstance(value, str) and value.isprintable() and len(value.encode()) <= MAX_NAME_BYTES else ""
