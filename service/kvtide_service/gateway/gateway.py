"""What a gateway knows: its callers, the served model with its tokenizer, and the engines. It serves no HTTP itself."""

import asyncio
import gc
import logging
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from typing import Any

from kvtide.errors import InputError
from kvtide_proto.v1 import coordinator_pb2 as pb
from kvtide_service.client.errors import KVTideError
from kvtide_service.gateway.bodies import Bodies
from kvtide_service.gateway.callers import Caller, Callers
from kvtide_service.gateway.demand import Choice, Demand, check_fields, demand_of
from kvtide_service.gateway.engines import Engines, Model
from kvtide_service.gateway.errors import ApiError, bad_field
from kvtide_service.gateway.observe import Observer
from kvtide_service.gateway.prompts import Prompts, plain_prompts
from kvtide_service.gateway.request import COMPLETIONS, ApiRequest
from kvtide_service.gateway.routing import NO_ADDRESS, Router
from kvtide_service.settings.files import read_file
from kvtide_service.settings.gateway import GatewaySettings
from kvtide_service.settings.reload import Reloaded, reloading

log = logging.getLogger(__name__)


class Gateway:
    """All that it holds can be learned again from the service, so any number may run. Make it in its event loop."""

    def __init__(self, settings: GatewaySettings) -> None:
        self._settings = settings
        self._chat_template = _read_template(settings)
        self._keyless = settings.client("")  # for the service's health
        self._loading: tuple[tuple[str, str, int, str], asyncio.Task[Prompts | None]] | None = None
        self._started = int(time.time())
        self.bodies = Bodies()
        self.observer = Observer(every_request=settings.log_requests)
        self.callers = Callers(settings)
        self.router = Router(self.observer)
        self.engines = Engines(settings.engine_key_file)

    @asynccontextmanager
    async def following_changes(self, tls_files: Sequence[Reloaded[Any]]) -> AsyncIterator[None]:
        """Reload its own files and its server's when they change, and notice the keys that the service removes."""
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
            await self._tokenizer(caller.description)
            if not self.engines.have_answered(caller.description.engines):
                await self.models(caller)  # it can do without the service, but not without an engine
            return
        try:
            await self._keyless.wait_ready(timeout=0)
        except KVTideError as error:
            raise ApiError(503, str(error)) from None
        if caller:
            await self.prompts(caller.description)

    async def models(self, caller: Caller) -> list[Model]:
        description = caller.description
        if description.hosted:
            return [Model(description.served_name)]
        if not any(description.engines):
            raise ApiError(503, NO_ADDRESS)
        if not (by_engine := await self.engines.models(description.engines)):
            raise ApiError(503, "no engine answers at its address. If they have an --api-key, set --engine-key-file.")
        return list(dict.fromkeys(model for models in by_engine.values() for model in models))

    async def cards(self, caller: Caller) -> list[dict[str, Any]]:
        """Return the models as /v1/models lists them."""
        description = caller.description
        common = {"object": "model", "created": self._started, "owned_by": "kvtide"}
        # vLLM's own fields. Its benchmarks load their tokenizer from `root`.
        common |= {"root": description.tokenizer_source or None, "max_model_len": description.max_seq_len}
        return [{"id": model.name, "parent": model.parent} | common for model in await self.models(caller)]

    async def choose(self, request: ApiRequest) -> Choice:
        """Find the request's `model`. Without one it gets the served model, as in vLLM."""
        description, name = request.caller.description, request.body.get("model")
        if name is None or name in ("", description.served_name, description.model):
            return Choice(description.engines)
        if not isinstance(name, str):
            raise bad_field("model", "model must be the name of a model. GET /v1/models lists them.")
        if not description.hosted and (found := await self.engines.find(name, description.engines)):
            model = next(iter(found.values()))
            return Choice(list(found), model.name if model.parent else None)
        await self.models(request.caller)  # if no engine answers, that is the error
        raise unknown_model(name)

    async def demand(self, request: ApiRequest) -> Demand:
        """Check a request for an engine behind a connector, and say what lease it needs."""
        check_fields(request.body)
        choice = await self._with_lora_path(request, await self.choose(request))
        if not (prompts := await self._tokens(request)):
            self.observer.untokenized()
        return demand_of(request, choice, prompts)

    async def prompts(self, description: pb.Description) -> Prompts:
        """Return the tokenizer for hosted ranks, which cannot do without one."""
        if prompts := await self._tokenizer(description):
            return prompts
        self._loading = None  # the next call tries again
        raise ApiError(503, "the gateway cannot load the model's tokenizer. See its log, and set --tokenizer.")

    async def _with_lora_path(self, request: ApiRequest, choice: Choice) -> Choice:
        """SGLang also takes an adapter from `lora_path`, unless `model` names one. Of a list, the first counts here."""
        name = request.body.get("lora_path")
        name = name[0] if name and isinstance(name, list) else name
        is_sglang = request.caller.description.engine.startswith("sglang")
        if choice.adapter or not (is_sglang and name and isinstance(name, str)):
            return choice
        having = await self.engines.find(name, request.caller.description.engines)
        return choice._replace(engines=[one for one in choice.engines if one in having] or choice.engines, adapter=name)

    async def _tokens(self, request: ApiRequest) -> Sequence[Sequence[int]]:
        """Return the tokens of each prompt, or no prompts if they cannot be known. The engine may yet take the body."""
        prompts = await self._tokenizer(request.caller.description)
        try:
            if prompts:
                return await prompts.tokens(request)
            if request.path == COMPLETIONS:
                return [one for one in plain_prompts(request.body.get("prompt")) if not isinstance(one, str)]
        except ApiError as error:
            if error.code == "context_length_exceeded":
                raise
        return []

    async def _tokenizer(self, description: pb.Description) -> Prompts | None:
        source = self._settings.tokenizer or description.tokenizer_source
        wanted = source, description.tokenizer, description.max_seq_len, description.engine
        if self._loading is None or self._loading[0] != wanted:
            self._loading = wanted, asyncio.create_task(asyncio.to_thread(self._load, source, description))
        task = self._loading[1]
        return task.result() if task.done() else await asyncio.shield(task)

    def _load(self, source: str, description: pb.Description) -> Prompts | None:
        if not source:
            log.warning("the engines have no tokenizer, so only prompts of token ids are placed by their prefixes")
            return None
        try:
            prompts = Prompts(source, description.max_seq_len, self._chat_template, description.engine)
        except Exception as error:  # transformers raises errors of every kind
            log.error("cannot load the tokenizer of %s. Set --tokenizer to a folder that has it: %s", source, error)
            return None
        gc.freeze()  # or each full collection would walk transformers, and hold up every stream
        return prompts


def unknown_model(name: str) -> ApiError:
    message = f"the model {name[:256]!r} does not exist. GET /v1/models lists those that do."
    return ApiError(404, message, param="model", code="model_not_found")


def _read_template(settings: GatewaySettings) -> str | None:
    try:
        return read_file(settings.chat_template).decode("utf-8-sig") if settings.chat_template else None
    except UnicodeDecodeError:
        raise InputError(f"{settings.chat_template} is not UTF-8 text.") from None
