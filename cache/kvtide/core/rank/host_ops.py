"""The client's side of the host tier's protocol, for ranks and connectors alike."""

from collections.abc import Callable
from itertools import count

from kvtide.core.protocol.host import Complete, FromHost, Grant, PrepareLoad, PrepareStore, Slots, ToHost
from kvtide.core.protocol.rank import Purge

NO_GRANT = Grant(0, 0, 0)


class HostOps:
    """Gives each operation an id, and passes `answered` exactly one Slots for it unless it is completed first.

    If the tier is too slow or is lost, that is a refusal.
    """

    def __init__(
        self, first_id: int, timeout_s: float, send: Callable[[ToHost], None], answered: Callable[[Slots], None]
    ) -> None:
        self.grant = NO_GRANT  # while there is no tier
        self._ids = count(first_id)
        self._timeout_s = timeout_s
        self._send = send
        self._answered = answered
        self._due_s: dict[int, float | None] = {}  # of the unanswered ops

    def begin(self, message: PrepareStore | PrepareLoad | Purge, now_s: float | None = None) -> int:
        """Send the message under a new id, and return that. With no `now_s`, its time runs from the next `expire`."""
        op = next(self._ids)
        self._due_s[op] = None if now_s is None else now_s + self._timeout_s
        self._send(message._replace(handle=op) if isinstance(message, Purge) else message._replace(op=op))
        return op

    def complete(self, message: Complete) -> None:
        """Give an op's slots back, or cancel it if it has no answer yet."""
        self._due_s.pop(message.op, None)
        self._send(message)

    def receive(self, message: FromHost) -> None:
        if isinstance(message, Grant):
            self.grant = message
        elif message.incarnation == self.grant.incarnation and message.op in self._due_s:
            del self._due_s[message.op]
            self._answered(message)

    def expire(self, now_s: float) -> int:
        """Cancel the ops whose time is up, and return how many. A tier that is alive answers each cancellation."""
        expired = 0
        for op, due_s in list(self._due_s.items()):
            if due_s is None:
                self._due_s[op] = now_s + self._timeout_s
            elif due_s <= now_s:
                expired += 1
                self.complete(Complete(op))
                self._answered(Slots(0, op, False))
        return expired

    def lose_tier(self) -> None:
        self.grant = NO_GRANT
        unanswered, self._due_s = self._due_s, {}
        for op in unanswered:
            self._answered(Slots(0, op, False))
