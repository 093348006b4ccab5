"""The size of the lease that a request needs, and the engines that can serve it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from kvtide_proto.v1 import coordinator_pb2 as pb
from kvtide_service.gateway.errors import bad_field
from kvtide_service.gateway.request import COMPLETIONS, ApiRequest
from kvtide_service.limits import MAX_LEASE_SEQUENCES

UNKNOWN_PROMPT = [0]  # replaces a prompt that cannot be tokenized here, until the engine reports its real length
COMPLETION_TOKENS = 16  # the default max_tokens of a plain completion. A chat may fill the context
LENGTH_FIELDS = "max_completion_tokens", "max_tokens", "max_output_tokens"

# With these a caller could make an engine read or send another's KV, call another host, or outlive its lease.
REFUSED_FIELDS = frozenset(
    {"kv_transfer_params", "ec_transfer_params", "background"}
    | {"bootstrap_host", "bootstrap_port", "bootstrap_room", "session_params"}
    | {"data_parallel_rank", "routed_dp_rank", "disagg_prefill_dp_rank"}
)


class Choice(NamedTuple):
    """The model, and any adapter, that a request's `model` field names."""

    model: pb.Description
    engines: Sequence[str]  # the addresses of the engines that have it
    adapter: str | None = None


class Demand(NamedTuple):
    choice: Choice
    tokens: Sequence[int]  # of the longest prompt
    max_new_tokens: int
    sequences: int
    may_shorten: bool = False  # the request has no limit of its own, so any version's context will do

    @property
    def engines(self) -> Sequence[str]:
        """The chosen engines whose context is long enough for the request, or all of them if none is."""
        tokens = len(self.tokens) + (1 if self.may_shorten else self.max_new_tokens)
        versions = self.choice.model.versions
        too_small = {address for one in versions if one.max_request_tokens < tokens for address in one.engines}
        return [address for address in self.choice.engines if address not in too_small] or self.choice.engines

    def for_longest_context(self, address: str) -> "Demand | None":
        """Return a demand that only the longest context can meet, if this engine has a shorter one."""
        model = self.choice.model
        shorter = (one for one in model.versions if one.max_request_tokens < model.max_request_tokens)
        if not any(address in one.engines for one in shorter):
            return None
        return self._replace(max_new_tokens=model.max_request_tokens - len(self.tokens), may_shorten=False)


def check_fields(body: dict[str, Any]) -> None:
    """Refuse the fields that must not reach an engine. vLLM also takes them from `vllm_xargs`."""
    for name in REFUSED_FIELDS.intersection(body):
        if body[name] is not None and body[name] is not False:
            raise bad_field(name, f"{name} is not accepted: kvtide decides where a request and its KV go.")
    if isinstance(extra := body.get("vllm_xargs"), dict):
        check_fields({name: extra[name] for name in REFUSED_FIELDS.intersection(extra)})


def demand_of(request: ApiRequest, choice: Choice, prompts: Sequence[Sequence[int]]) -> Demand:
    """Return the request's demand. Values that are out of range are clamped: the engine refuses them."""
    body = request.body
    tokens = max(prompts, key=len, default=UNKNOWN_PROMPT)
    room = choice.model.max_request_tokens - len(tokens)
    if room < 1:  # the engine refuses the prompt, or shortens it
        return Demand(choice, UNKNOWN_PROMPT, 1, 1)
    asked = next((body[name] for name in LENGTH_FIELDS if isinstance(body.get(name), int)), None)
    if asked is None and request.path == COMPLETIONS and "max_tokens" not in body:
        asked = COMPLETION_TOKENS
    new_tokens = room if asked is None else min(max(1, asked), room)
    choices = body["n"] if isinstance(body.get("n"), int) else 1
    sequences = choices * max(1, len(prompts))
    return Demand(choice, tokens, new_tokens, min(max(1, sequences), MAX_LEASE_SEQUENCES), asked is None)
