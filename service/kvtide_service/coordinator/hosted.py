"""The coordinator of hosted ranks, which knows their model before they start."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from kvtide.core.pages.footprint import Footprint
from kvtide_proto.v1 import coordinator_pb2 as pb
from kvtide_service.coordinator.api.auth import Caller
from kvtide_service.coordinator.api.servicer import Servicer
from kvtide_service.coordinator.api.validation import Rules
from kvtide_service.coordinator.runtime import Runtime
from kvtide_service.net.wire import RankHello
from kvtide_service.settings.config import Settings
from kvtide_service.tokenizer_digest import tokenizer_digest


def absolute_model(name: str) -> str:
    """Return a name that means this model in any working folder, since ranks and callers each have their own."""
    path = Path(name).expanduser()
    return str(path.absolute()) if path.exists() else name


class HostedRuntime(Runtime):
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
    def __init__(self, runtime: Runtime) -> None:
        super().__init__(runtime)
        self._absolute_model = absolute_model(runtime.model)

    async def Describe(self, request: pb.Empty, caller: Caller) -> pb.Description:
        description = await super().Describe(request, caller)
        description.model = self._absolute_model
        return description

    async def Invalidate(self, request: pb.InvalidateRequest, caller: Caller) -> pb.InvalidateResponse:
        if request.model == self._absolute_model:
            request.model = self._runtime.model
        return await super().Invalidate(request, caller)
