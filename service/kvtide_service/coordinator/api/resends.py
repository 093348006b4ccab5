"""Deciding whether a request that is sent again with part of its answer can go on."""

from collections import OrderedDict

from kvtide_proto.v1 import coordinator_pb2 as pb
from kvtide_service.client.errors import invalid

REMEMBERED_REQUESTS = 1 << 16


class Resends:
    """An answer goes on only under the weights that began it.

    The caller names those weights. It need not for a recent request of this coordinator, whose ranks all keep theirs.
    """

    def __init__(self) -> None:
        self._recent: OrderedDict[int, None] = OrderedDict()

    def remember(self, tenant: str, request_id: str) -> None:
        self._recent[hash((tenant, request_id))] = None
        if len(self._recent) > REMEMBERED_REQUESTS:
            self._recent.popitem(last=False)

    def check(self, tenant: str, message: pb.GenerateRequest, weights: str) -> None:
        if not message.received or message.weights == weights:
            return
        if message.weights:
            cause = (
                "the answer was begun under other weights or another KV dtype than the service has now. Start it anew"
            )
        elif hash((tenant, message.request_id)) not in self._recent:
            cause = "the service does not know which weights began the answer. Set `weights` as the first event gave it"
        else:
            return
        raise invalid(f"cannot carry on from the {len(message.received):,} tokens received: {cause}.")
