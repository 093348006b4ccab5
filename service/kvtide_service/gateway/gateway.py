"""What a gateway knows: its callers, the models with their tokenizers, and the engines. It serves no HTTP itself."""

import asyncio
import gc
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from typing import Any

from kvtide_proto.v1 import coordinator_pb2 as pb
from kvtide_service.client.errors import KVTideError
from kvtide_service.gateway.bodies import Bodies
from kvtide_service.gateway.callers import Caller, Callers
from kvtide_service.gateway.demand import Choice, Demand, check_fields, demand_of
from kvtide_service.gateway.engines import Engines, Model
from kvtide_service.gateway.errors import ApiError, bad_field
from kvtide_service.gateway.model_files import ModelFiles
from kvtide_service.gateway.observe import Observer
from kvtide_service.gateway.prompts import Prompts, plain_prompts
from kvtide_service.gateway.request import COMPLETIONS, ApiRequest
from kvtide_service.gateway.routing import NO_ADDRESS, Router
from kvtide_service.settings.gateway import GatewaySettings
from kvtide_service.settings.reload import Reloaded, reloading


class Gateway:
    """Holds only what it can learn again from the service, so several may run. Create it inside its event loop."""

    def __init__(self, settings: GatewaySettings) -> None:
        self._files = ModelFiles(settings)
        self._keyless = settings.client("")  # for the service's health
        self._started = int(time.time())
        self.bodies = Bodies()
        self.observer = Observer(every_request=settings.log_requests)
        self.callers = Callers(settings)
        self.engines = Engines(settings.engine_key_file)
        self.router = Router(self.observer, self.engines)

    @asynccontextmanager
    async def following_changes(self, tls_files: Sequence[Reloaded[Any]]) -> AsyncIterator[None]:
        """During the block, reload certificates and the engines' key when they change, and recheck the API keys."""
        files = [*tls_files, *self._keyless.tls_files, self.engines.key_file]
        self.observer.report_files(files)
        checking = asyncio.create_task(self.callers.keep_checking())
        try:
            async with reloading(files):
                yield
        finally:
            checking.cancel()

    async def aclose(self) -> None:
        gc.unfreeze()
        await self.router.close()
        await self.engines.close()
        await self.callers.close()
        await self._keyless.close()
        self.observer.close()

    async def check_health(self) -> None:
        """Raise an ApiError that says why, unless a request can be served."""
        caller = await self.callers.anyone()
        if caller and not caller.description.hosted:
            loading = [self._files.load(caller.served, model) for model in caller.served.by_name.values()]
            await asyncio.wait(loading, return_when=asyncio.FIRST_COMPLETED)  # a new model does not make it unhealthy
            if not self.engines.have_answered(caller.served.engines):
                await self._listed(caller)  # the gateway can serve without the coordinator, but not without an engine
            return
        try:
            await self._keyless.wait_ready(timeout=0)
        except KVTideError as error:
            raise ApiError(503, str(error)) from None
        if caller:
            await self.prompts(caller)

    async def cards(self, caller: Caller) -> list[dict[str, Any]]:
        """Return the models as /v1/models lists them, with their engines' other names and adapters."""
        hosted = caller.description.hosted
        by_engine = {} if hosted else await self._listed(caller)
        cards: dict[str, dict[str, Any]] = {}
        for model in caller.served.by_name.values():
            common = {"object": "model", "created": self._started, "owned_by": "kvtide"}
            # vLLM's own fields. Its benchmarks load their tokenizer from `root`.
            common |= {"root": model.tokenizer_source or None, "max_model_len": model.max_seq_len}
            listed = [one for address in model.engines for one in by_engine.get(address, ())]
            for one in [Model(model.served_name)] if hosted else listed:
                if one.name == model.served_name or one.name not in caller.served.by_name:
                    cards.setdefault(one.name, {"id": one.name, "parent": one.parent} | common)
        return list(cards.values())

    async def choose(self, request: ApiRequest) -> Choice:
        """Find the request's `model`. Without one it gets the only model, as in vLLM."""
        caller, name = request.caller, request.body.get("model")
        if name is None or name == "" or (caller.description.hosted and name == caller.description.model):
            if default := caller.served.default:
                return Choice(default, default.engines)
            raise bad_field("model", "model must be set, since there are several. GET /v1/models lists them.")
        if not isinstance(name, str):
            raise bad_field("model", "model must be the name of a model. GET /v1/models lists them.")
        if choice := await self._find(caller, name):
            return choice
        if not caller.description.hosted:
            await caller.refresh()  # the model's first engine may have just joined
            if choice := await self._find(caller, name):
                return choice
            await self._listed(caller)  # if no engine answers, that is the error
        raise unknown_model(name)

    async def demand(self, request: ApiRequest) -> Demand:
        """Check a request for an engine behind a connector, and say what lease it needs."""
        check_fields(request.body)
        choice = await self._with_lora_path(request, await self.choose(request))
        if not (prompts := await self._tokens(request, choice.model)):
            self.observer.untokenized()
        return demand_of(request, choice, prompts)

    async def prompts(self, caller: Caller) -> Prompts:
        """Return the tokenizer for hosted ranks, which cannot do without one."""
        if prompts := await self._tokenizer(caller, caller.description):
            return prompts
        self._files.forget()  # the next call tries again
        raise ApiError(503, "the gateway cannot load the model's tokenizer. See its log, and set --tokenizer.")

    async def _listed(self, caller: Caller) -> dict[str, list[Model]]:
        """Return what each engine that answers lists."""
        if not any(caller.served.engines):
            raise ApiError(503, NO_ADDRESS)
        if not (by_engine := await self.engines.models(caller.served.engines)):
            raise ApiError(503, "no engine answers at its address. If they have an --api-key, set --engine-key-file.")
        return by_engine

    async def _find(self, caller: Caller, name: str) -> Choice | None:
        """Look among the served names, and then among the adapters and the other names that the engines list."""
        if model := caller.served.by_name.get(name):
            return Choice(model, model.engines)
        found = {} if caller.description.hosted else await self.engines.find(name, caller.served.engines)
        if not (owners := caller.served.with_engines(list(found))):
            return None
        if len(owners) > 1:
            raise bad_field("model", f"several models have an adapter or alias {name[:256]!r}. Give each its own name.")
        engines = [address for address in owners[0].engines if address in found]
        listed = found[engines[0]]
        return Choice(owners[0], engines, listed.name if listed.parent else None)

    async def _with_lora_path(self, request: ApiRequest, choice: Choice) -> Choice:
        """SGLang also takes an adapter from `lora_path`, unless `model` names one. Of a list, the first counts here."""
        name = request.body.get("lora_path")
        name = name[0] if name and isinstance(name, list) else name
        is_sglang = choice.model.engine.startswith("sglang")
        if choice.adapter or not (is_sglang and name and isinstance(name, str)):
            return choice
        having = await self.engines.find(name, request.caller.served.engines)
        return choice._replace(engines=[one for one in choice.engines if one in having] or choice.engines, adapter=name)

    async def _tokens(self, request: ApiRequest, model: pb.Description) -> Sequence[Sequence[int]]:
        """Return the tokens of each prompt, or nothing if tokenizing fails. The engine may still accept the body."""
        prompts = await self._tokenizer(request.caller, model)
        try:
            if prompts:
                return await prompts.tokens(request)
            if request.path == COMPLETIONS:
                return [one for one in plain_prompts(request.body.get("prompt")) if not isinstance(one, str)]
        except ApiError as error:
            if error.code == "context_length_exceeded":
                raise
        return []

    async def _tokenizer(self, caller: Caller, model: pb.Description) -> Prompts | None:
        loading = self._files.load(caller.served, model)
        return loading.result() if loading.done() else await asyncio.shield(loading)


def unknown_model(name: str) -> ApiError:
    message = f"the model {name[:256]!r} does not exist. GET /v1/models lists those that do."
    return ApiError(404, message, param="model", code="model_not_found")
