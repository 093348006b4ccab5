"""The settings. Flags win over KVTIDE_* variables, which win over the YAML file."""

import re
import shlex
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, PrivateAttr, TypeAdapter, ValidationError, ValidationInfo, field_validator, model_validator
from pydantic_core import ErrorDetails
from pydantic_settings import BaseSettings, EnvSettingsSource, SettingsConfigDict

from kvtide.errors import InputError
from kvtide.layout.groups import Dtype, KVDtype
from kvtide_service.connectors.options import A_SOCKET_NAME, DEFAULT_SOCKET, SOCKET_NAME
from kvtide_service.limits import MIN_DISK_BYTES
from kvtide_service.logs import LogFormat
from kvtide_service.net.addresses import DEFAULT_ADDRESS, is_loopback, split_address
from kvtide_service.net.credentials import check_listener
from kvtide_service.settings.files import read_yaml
from kvtide_service.settings.quantities import A_SIZE, NumbersAsWritten, Size, Windows, check_count
from kvtide_service.settings.store_url import check_store_url

MAX_GROUP_ID = (1 << 32) - 1


class Sizing(BaseSettings):
    """What `serve`, `plan` and `simulate` have in common."""

    model_config = SettingsConfigDict(env_prefix="KVTIDE_", frozen=True, extra="forbid", allow_inf_nan=False)

    model: str = Field(min_length=1, description="A Hugging Face name, a model's folder, or its config.json.")
    ranks: int | None = Field(
        None, ge=1, le=1024, description="Attention-DP ranks. By default one for each GPU, or each node."
    )
    device_tokens: int | None = Field(None, ge=1, description="Each rank's pool, in cached tokens.")
    device_size: Size | None = Field(None, description="Each rank's pool, such as 40GiB. With both set, the smaller.")
    host_size: Size | None = Field(
        None, description="A ceiling for each node's host tier. By default half of what is spare."
    )
    block_size: int = Field(32, ge=1, le=4096, description="Tokens in a block.")
    dtype: Literal["auto"] | Dtype = Field("auto", description="What the model computes in: fp32, fp16 or bf16.")
    kv_dtype: Literal["auto"] | KVDtype = Field("auto", description="How KV is stored: a dtype, fp8, q8_0 or q4_0.")
    policy: Literal["max_utilization", "guaranteed_no_evict"] = Field(
        "max_utilization", description="Or guaranteed_no_evict."
    )
    max_seq_len: int | None = Field(None, ge=2, description="The longest sequence. By default the model's.")
    max_batch_size: int = Field(512, ge=1, le=1 << 14, description="The most sequences that a rank runs at once.")
    max_prefill_tokens: int = Field(8192, ge=2, description="The most prompt tokens in one step of a rank.")
    max_attention_window: Windows = Field(None, description="Narrower windows, repeated over the layers: 1024,4096.")
    sink_tokens: int = Field(0, ge=0, description="Leading tokens that a window never drops.")
    draft_tokens: int = Field(0, ge=0, le=16, description="Speculative tokens for each sequence and step.")
    prefix_reuse: bool = Field(True, description="Let requests reuse each other's blocks.")
    eviction: str = Field("learned", description="Which cached block goes first. Or lru.")
    order: Literal["conversation", "arrival"] = Field(
        "conversation", description="Defer requests that would evict conversations under way. Or arrival."
    )
    max_wait: float | None = Field(
        None, ge=0, description="The most seconds that --order makes a request wait, if it has no deadline."
    )

    @field_validator("eviction")
    @classmethod
    def _is_a_policy(cls, name: str) -> str:
        from kvtide.core.policy.eviction_policies import EVICTION_POLICIES  # loads numpy, which --help does without

        if name not in EVICTION_POLICIES:
            raise ValueError(f"use one of {', '.join(EVICTION_POLICIES)}")
        return name

    @classmethod
    def load(cls, flags: dict[str, Any], file: Path | None = None) -> Self:
        """Raises InputError with the first problem, and where the value came from."""
        in_file = _read_settings(file) if file else {}
        if unknown := in_file.keys() - cls.model_fields.keys() - Settings.model_fields.keys():
            raise InputError(f"{file} has an unknown setting, {min(unknown)}. `kvtide serve --help` lists them.")
        in_environment = EnvSettingsSource(cls)()
        try:
            return cls(**{key: in_file[key] for key in in_file.keys() & cls.model_fields} | in_environment | flags)
        except ValidationError as error:
            problems = error.errors()
        if not problems[0]["loc"]:
            raise InputError(problems[0]["msg"].removeprefix("Value error, "))
        name = str(problems[0]["loc"][0])
        flag = f"--{name.replace('_', '-')}"
        if problems[0]["type"] == "missing":
            raise InputError(f"{flag} is missing. {cls.model_fields[name].description}")
        source = flag if name in flags else f"KVTIDE_{name.upper()}" if name in in_environment else f"{name} in {file}"
        raise _refusal(source, [problem for problem in problems if problem["loc"][0] == name])

    @field_validator("*", mode="before")
    @classmethod
    def _plain_number(cls, value: object, info: ValidationInfo) -> object:
        kind = cls.model_fields[str(info.field_name)].annotation
        if kind in (int, int | None) or info.field_name in ("prefill_rate", "attention_rate"):
            check_count(value)
        if isinstance(value, bool) and kind in (int, int | None, float, float | None):
            raise ValueError("it should be a number")
        return value

    @field_validator(
        "dtype", "kv_dtype", "policy", "eviction", "order", "log_format", mode="before", check_fields=False
    )
    @classmethod
    def _usual_spelling(cls, value: object) -> object:
        spelled = {"float32": "fp32", "float16": "fp16", "bfloat16": "bf16"}
        return spelled.get(name := value.strip().lower().replace("-", "_"), name) if isinstance(value, str) else value


# No rank or host tier depends on these, so a coordinator with other values takes the running ones over.
COORDINATOR_SETTINGS = {
    *("listen", "gateway_listen", "metrics_listen", "ray_address", "nodes", "follow_config", "drain_s", "hung_s"),
    *("tokens_file", "tls_cert", "tls_key", "tls_client_ca", "allow_plaintext", "log_requests", "tenant_metrics"),
    *("host_size", "eviction", "order", "max_wait", "max_queue", "max_request_memory"),
    *("events", "events_listen", "events_replay_listen", "events_connect", "events_topic"),
}


class Settings(Sizing):
    """Everything that `serve` takes."""

    model: str = Field("", description=Sizing.model_fields["model"].description)
    listen: str = Field(DEFAULT_ADDRESS, description="HOST:PORT for gRPC. Port 0 takes any free port.")
    gateway_listen: str | None = Field(None, description="HOST:PORT for OpenAI's API: also run a `kvtide gateway`.")
    ray_address: str | None = Field(None, description="A Ray cluster to join. By default kvtide starts its own.")
    nodes: int = Field(0, ge=0, description="With --ray-address, wait until this many nodes with CPUs have joined.")
    device: Literal["auto", "cpu", "cuda"] = Field("auto", description="cuda, cpu, or cuda if there is one.")
    device_fraction: float = Field(
        0.9,
        gt=0,
        le=1,
        description="The share of a GPU's free memory for pools that have no size. Under vllm, of all of it.",
    )
    engine: str = Field(
        "transformers",
        description="Or vllm; checking, which needs only a config and verifies every byte; package.module:factory; "
        "or none, for vLLM and SGLang behind a connector.",
    )
    vllm_args: str = Field("", description="With --engine vllm, its engine arguments, as `vllm serve` takes them.")
    expert_parallel: bool = Field(False, description="Share the experts among the ranks, which then step together.")
    socket: str = Field(
        DEFAULT_SOCKET, description="With --engine none, the unix socket that engines call: a name, or a file's path."
    )
    socket_group: str | None = Field(None, description="A group, by name or number, that may open the socket's file.")
    disk_path: Path | None = Field(None, description="A folder on each node, for a disk tier that outlasts restarts.")
    disk_size: Size | None = Field(None, description="The most that each node's disk tier may take, such as 500GiB.")
    peer_transport: Literal["tcp", "nixl", "nixl_tcp"] = Field(
        "tcp", description="How host tiers fetch from each other. Or nixl, over RDMA; or nixl_tcp, for trials."
    )
    store: str | None = Field(
        None, description="A tier that all nodes and services share: an s3://, gs://, az:// or file:// URL."
    )
    store_ttl_s: float = Field(86_400, ge=1, le=10**9, description="Seconds after which the store's objects expire.")
    store_sync_s: float = Field(
        60, ge=1, le=86_400, description="Seconds within which an Invalidate reaches here from the store."
    )
    hung_s: float = Field(300, ge=1, description="Seconds after which a rank whose step or copy hangs is restarted.")
    events: bool = Field(False, description="Keep KV events for Watch. They carry the prompts' tokens.")
    events_listen: str | None = Field(None, description="HOST:PORT for KV events in vLLM's format, plus each rank.")
    events_replay_listen: str | None = Field(None, description="HOST:PORT for their replay, plus each rank.")
    events_connect: str | None = Field(None, description="HOST:PORT of a router's own socket, to send KV events to.")
    events_topic: str = Field(
        "kv@{address}@{model}", max_length=256, description="Their topic. {address} is that of each rank's engine."
    )
    max_queue: int = Field(16384, ge=1, description="Waiting requests beyond which new ones are turned away.")
    max_request_memory: Size = Field(
        Size(1 << 30), gt=0, description="The coordinator's memory for open requests' prompts and unsent logprobs."
    )
    drain_s: float = Field(30, ge=0, description="Seconds that open requests get to finish after a signal.")
    follow_config: bool = Field(False, description="Restart when --config's file changes, keeping the ranks if it can.")
    tokens_file: Path | None = Field(
        None, description="YAML with `operator: TOKEN`, `tenants: {NAME: TOKEN}` and any `weights`."
    )
    tls_cert: Path | None = Field(None, description="The service's certificate chain, as PEM.")
    tls_key: Path | None = Field(None, description="Its private key, as PEM.")
    tls_client_ca: Path | None = Field(None, description="Accept only clients with a certificate from this CA.")
    allow_plaintext: bool = Field(False, description="Listen beyond loopback without TLS, behind a mesh or a proxy.")
    metrics_listen: str | None = Field(None, description="HOST:PORT for /metrics, /readyz and /livez, with no token.")
    tenant_metrics: bool = Field(False, description="Add metrics by tenant, which show the tenants' names.")
    log_format: LogFormat = Field("text", description="Or json, one object on each line.")
    log_requests: bool = Field(False, description="Log the end of every request, not only of those that fail.")

    _followed: tuple[dict[str, Any], Path] | None = PrivateAttr(None)  # the flags and the file, under --follow-config

    @classmethod
    def load(cls, flags: dict[str, Any], file: Path | None = None) -> Self:
        settings = super().load(flags, file)
        if settings.follow_config:
            if not file:
                raise InputError("--follow-config needs --config.")
            settings._followed = flags, file
        return settings

    @property
    def followed_file(self) -> Path | None:
        return self._followed[1] if self._followed else None

    def read_again(self) -> Self:
        return self.load(*self._followed) if self._followed else self

    def for_actors(self) -> dict[str, Any]:
        return self.model_dump(mode="json", exclude=COORDINATOR_SETTINGS)

    @property
    def hosts_engine(self) -> bool:
        return self.engine != "none"

    @property
    def keeps_events(self) -> bool:
        return bool(self.events or self.events_listen or self.events_connect)

    @field_validator("engine")
    @classmethod
    def _names_an_engine(cls, engine: str) -> str:
        if not re.fullmatch(r"transformers|vllm|checking|none|\w+(\.\w+)*:\w+", engine):
            raise ValueError("it should be transformers, vllm, checking, none or package.module:factory")
        return engine

    @field_validator("vllm_args")
    @classmethod
    def _is_a_command_line(cls, text: str) -> str:
        shlex.split(text)
        return text

    @model_validator(mode="after")
    def _has_vllm_for_its_arguments(self) -> Self:
        if self.vllm_args and self.engine != "vllm":
            raise ValueError(f"--vllm-args has no effect under --engine {self.engine}. Set --engine vllm.")
        return self

    @field_validator("socket")
    @classmethod
    def _names_a_socket(cls, name: str) -> str:
        if not SOCKET_NAME.fullmatch(name):
            raise ValueError(f"it should be {A_SOCKET_NAME}")
        return name

    @field_validator("socket_group", mode="before")
    @classmethod
    def _names_a_group(cls, group: object) -> object:
        if group is None:
            return None
        if not re.fullmatch(r"\d{1,10}|[A-Za-z_][\w.@-]*", name := str(group), re.ASCII) or isinstance(group, bool):
            raise ValueError("it should be a group's name or number")
        if name.isdecimal() and int(name) >= MAX_GROUP_ID:
            raise ValueError(f"a group's number is below {MAX_GROUP_ID:,}")
        return name

    @model_validator(mode="after")
    def _has_a_file_for_its_group(self) -> Self:
        if self.socket_group and not self.socket.startswith("/"):
            raise ValueError("--socket-group needs a socket file. Set --socket to a path, such as /run/kvtide/socket.")
        return self

    @model_validator(mode="after")
    def _has_a_model(self) -> Self:
        if not self.model and self.engine != "none":
            raise ValueError(f"--model is missing. {Sizing.model_fields['model'].description}")
        return self

    @model_validator(mode="after")
    def _can_share_experts(self) -> Self:
        if self.expert_parallel and self.engine in ("transformers", "checking", "none"):
            raise ValueError(f"--expert-parallel cannot apply under --engine {self.engine}. Use --engine vllm.")
        return self

    @model_validator(mode="after")
    def _can_turn_reuse_off(self) -> Self:
        if self.engine == "none" and not self.prefix_reuse:
            raise ValueError(
                "--no-prefix-reuse cannot apply under --engine none, where each engine decides what it reuses. "
                "Leave it out. To keep prompts apart, give them different salts."
            )
        return self

    @field_validator(
        "listen", "gateway_listen", "metrics_listen", "events_listen", "events_replay_listen", "events_connect"
    )
    @classmethod
    def _host_and_port(cls, address: str | None) -> str | None:
        if address is not None:
            split_address(address)
        return address

    @field_validator("disk_path")
    @classmethod
    def _same_in_every_process(cls, path: Path | None) -> Path | None:
        return path and path.expanduser().absolute()

    @model_validator(mode="after")
    def _whole_disk_tier(self) -> Self:
        if (self.disk_path is None) != (self.disk_size is None):
            raise ValueError("a disk tier needs both --disk-path and --disk-size.")
        if self.disk_size is not None and self.disk_size < MIN_DISK_BYTES:
            raise ValueError(f"--disk-size is {self.disk_size:,} bytes, and must be at least 1MiB.")
        if self.disk_path and self.host_size == 0:
            raise ValueError("pages reach the disk by way of the host tier. Raise --host-size, or drop --disk-path.")
        return self

    @field_validator("store", mode="before")
    @classmethod
    def _is_text(cls, url: object) -> str | None:
        """So that no value fails as this field's, whose error would quote it."""
        return None if url is None else str(url).strip() or None

    @model_validator(mode="after")
    def _usable_store(self) -> Self:
        if self.store:
            check_store_url(self.store)
            if self.host_size == 0:
                raise ValueError("pages reach the store by way of the host tier. Raise --host-size, or drop --store.")
        return self

    @model_validator(mode="after")
    def _safe_to_publish(self) -> Self:
        if self.events_replay_listen and not self.events_listen:
            raise ValueError("--events-replay-listen needs --events-listen.")
        for address in filter(None, (self.events_listen, self.events_replay_listen, self.events_connect)):
            if not split_address(address)[1]:
                raise ValueError(f"KV events cannot use {address}: they need a fixed port.")
            if not (is_loopback(address) or self.allow_plaintext):
                raise ValueError(
                    f"{address} is beyond loopback, and KV events carry every prompt in clear text. "
                    "Set --allow-plaintext if only the router can read them."
                )
        return self

    @model_validator(mode="after")
    def _safe_to_listen(self) -> Self:
        for address in filter(None, (self.listen, self.gateway_listen)):
            if not (is_loopback(address) or self.tokens_file):
                raise ValueError(f"{address} is beyond loopback, where anyone could call it. Set --tokens-file.")
            check_listener(address, self.tls_cert, self.tls_key, self.tls_client_ca, self.allow_plaintext)
        return self


def _read_settings(file: Path) -> dict[str, Any]:
    settings = read_yaml(file, NumbersAsWritten) or {}
    if not isinstance(settings, dict):
        raise InputError(f"{file} should have a setting on each line, such as `host_size: 40GiB`.")
    names = [str(key).lower().replace("-", "_") for key in settings]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise InputError(f"{file} sets {repeated[0]} twice, in two spellings. Remove one.")
    return {name: value for name, value in zip(names, settings.values(), strict=True) if value is not None}


def parse_size(name: str, text: str) -> int:
    try:
        return int(TypeAdapter(Size).validate_python(text))
    except ValidationError as error:
        raise _refusal(name, error.errors()) from None


def _refusal(source: str, problems: list[ErrorDetails]) -> InputError:
    """The error for one value, which has a problem for each type that it could have had."""
    first = problems[0]
    cause = " or ".join(re.sub("^(Value error,|Input should be) ", "", problem["msg"]) for problem in problems)
    if first["type"].startswith("byte_size"):
        cause = A_SIZE
    if cause != first["msg"] and first["type"] != "value_error":
        cause = f"it should be {cause}"
    return InputError(f"{source} cannot be {first['input']!r}: {cause}.")
