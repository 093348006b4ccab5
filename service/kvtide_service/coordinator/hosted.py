"""The coordinator of hosted ranks, which knows their model before they start."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from kvtide.core.footprint import Footprint
from kvtide_proto.v1 import coordinator_pb2 as pb
from kvtide_service.config import Settings
from kvtide_service.coordinator.gate import Caller
from kvtide_service.coordinator.hub import Hub
from kvtide_service.coordinator.servicer import Servicer
from kvtide_service.coordinator.validation import Rules
from kvtide_service.tokenizer_digest import tokenizer_digest
from kvtide_service.wire import RankHello


def absolute_model(name: str) -> str:
    """Return a name that means this model in any working folder, since ranks and callers each have their own."""
    path = Path(name).expanduser()
    return str(path.absolute()) if path.exists() else name


class HostedHub(Hub):
    """Adds to the rules the model's weights and tokenizer, and that a hosted engine applies no adapter."""

    def __init__(self, settings: Settings, footprint: Footprint, weights: Mapping[str, float]) -> None:
        super().__init__(settings, footprint, weights)
        self._tokenizer = tokenizer_digest(settings.model)
        self._hosted_rules: Rules | None = None

    @property
    def rules(self) -> Rules:
        self.check_serving()
        return self._hosted_rules or super().rules

    def weights_of(self, rank: int) -> str:
        return self._hosted_rules.weights_identity if self._hosted_rules else ""

    def _greet(self, index: int, node: str, hello: RankHello) -> None:
        super()._greet(index, node, hello)
        if index not in self.core.ranks:
            self.faults["rank", str(index)] = "it has other weights than the first rank had. Restart the service"
        if self._rules and not self._hosted_rules:
            self._hosted_rules = replace(
                self._rules, weights=hello.weights, tokenizer=self._tokenizer, applies_adapters=False
            )


class HostedServicer(Servicer):
    def __init__(self, hub: Hub) -> None:
        super().__init__(hub)
        self._absolute_model = absolute_model(hub.model)

    async def Describe(self, request: pb.Empty, caller: Caller) -> pb.Description:
        description = await super().Describe(request, caller)
        description.model = self._absolute_model
        return description

    async def Invalidate(self, request: pb.InvalidateRequest, caller: Caller) -> pb.InvalidateResponse:
        if request.model == self._absolute_model:
            request.model = self._hub.model
        return await super().Invalidate(request, caller)
