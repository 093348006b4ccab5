"""The settings of `serve`. Flags override KVTIDE_* variables, which override the YAML file."""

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

    model: str = Field(
        min_length=1, description="A Hugging Face model name, a model's folder, or the path of its config.json."
    )
    ranks: int | None = Field(
        None,
        ge=1,
        le=1024,
        description="The number of data-parallel workers. By default `serve` starts one for each GPU (or for each "
        "node without GPUs), and `plan` and `simulate` assume one.",
    )
    device_tokens: int | None = Field(
        None, ge=1, description="The size of each rank's KV cache pool on its GPU, in tokens."
    )
    device_size: Size | None = Field(
        None,
        description="The size of each rank's KV cache pool, such as 40GiB. If --device-tokens is also set, the "
        "smaller applies.",
    )
    host_size: Size | None = Field(
        None,
        description="The most host memory that each node uses for KV. The default is half of the node's spare memory.",
    )
    block_size: int = Field(32, ge=1, le=4096, description="The number of tokens in a KV block.")
    dtype: Literal["auto"] | Dtype = Field(
        "auto", description="The dtype that the model computes in: fp32, fp16, bf16, or auto for the one in its config."
    )
    kv_dtype: Literal["auto"] | KVDtype = Field(
        "auto", description="The dtype of the KV cache: fp32, fp16, bf16, fp8, q8_0, q4_0, or auto to follow --dtype."
    )
    policy: Literal["max_utilization", "guaranteed_no_evict"] = Field(
        "max_utilization",
        description="The admission policy. max_utilization admits more requests, and suspends some to host memory "
        "when the pool fills. guaranteed_no_evict never suspends a request.",
    )
    max_seq_len: int | None = Field(
        None, ge=2, description="The most tokens in a prompt and its output together. The default is the model's limit."
    )
    max_batch_size: int = Field(512, ge=1, le=1 << 14, description="The most sequences that a rank runs at once.")
    max_prefill_tokens: int = Field(8192, ge=2, description="The most prompt tokens that a rank computes in one step.")
    max_attention_window: Windows = Field(
        None,
        description="Limit attention to sliding windows of these sizes, such as 1024,4096. The list repeats over the "
        "layers.",
    )
    sink_tokens: int = Field(0, ge=0, description="The number of leading tokens that a sliding window always keeps.")
    draft_tokens: int = Field(
        0, ge=0, le=16, description="The number of speculative tokens for each sequence in each step."
    )
    prefix_reuse: bool = Field(True, description="Reuse the cached KV of prompt prefixes across requests.")
    eviction: str = Field(
        "learned", description="The eviction policy: lru, or learned, which predicts reuse from past requests."
    )
    order: Literal["conversation", "arrival"] = Field(
        "conversation",
        description="The order of the queue: arrival, or conversation, which delays requests that would evict the KV "
        "of active conversations.",
    )
    max_wait: float | None = Field(
        None,
        ge=0,
        description="The most seconds by which `--order conversation` delays a request that has no deadline.",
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
        """Merge flags, variables and the file. Raises InputError with the first bad value, and where it came from."""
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
        *("dtype", "kv_dtype", "policy", "eviction", "order", "device", "peer_transport", "log_format"),
        mode="before",
        check_fields=False,
    )
    @classmethod
    def _usual_spelling(cls, value: object) -> object:
        spelled = {"float32": "fp32", "float16": "fp16", "bfloat16": "bf16"}
        return spelled.get(name := value.strip().lower().replace("-", "_"), name) if isinstance(value, str) else value


# Ranks and host tiers do not depend on these, so they keep running when the coordinator restarts with other values.
COORDINATOR_SETTINGS = {
    *("listen", "gateway_listen", "metrics_listen", "ray_address", "nodes", "follow_config", "drain_s", "hung_s"),
    *("tokens_file", "tls_cert", "tls_key", "tls_client_ca", "allow_plaintext", "log_requests", "tenant_metrics"),
    *("host_size", "eviction", "order", "max_wait", "max_queue", "max_request_memory"),
    *("events", "events_listen", "events_replay_listen", "events_connect", "events_topic"),
}


class Settings(Sizing):
    """Everything that `serve` takes."""

    model: str = Field("", description=Sizing.model_fields["model"].description)
    listen: str = Field(DEFAULT_ADDRESS, description="The HOST:PORT of the gRPC API. Port 0 picks a free port.")
    gateway_listen: str | None = Field(
        None, description="Also serve the OpenAI API at this HOST:PORT, by running `kvtide gateway`."
    )
    ray_address: str | None = Field(
        None, description="The address of a Ray cluster to join. By default kvtide starts a local one."
    )
    nodes: int = Field(0, ge=0, description="With --ray-address, wait until this many nodes with CPUs have joined.")
    device: Literal["auto", "cpu", "cuda"] = Field(
        "auto", description="Where the ranks run: cuda, cpu, or auto to use CUDA if there is a GPU."
    )
    device_fraction: float = Field(
        0.9,
        gt=0,
        le=1,
        description="If no pool size is set, the share of a GPU's free memory that its pools take. With --engine "
        "vllm, this is vLLM's --gpu-memory-utilization.",
    )
    engine: str = Field(
        "transformers",
        description="What runs the model: transformers; vllm; package.module:factory for a plug-in; checking, a test "
        "engine that needs no weights; or none, if vLLM or SGLang servers attach through the connector.",
    )
    vllm_args: str = Field("", description="With --engine vllm, further engine arguments, written as for `vllm serve`.")
    expert_parallel: bool = Field(
        False, description="Split an MoE model's experts across the ranks, which then step in lockstep."
    )
    socket: str = Field(
        DEFAULT_SOCKET,
        description="With --engine none, the Unix socket that connectors call: a name, or the path of a file.",
    )
    socket_group: str | None = Field(
        None, description="The name or number of a Unix group that may open the socket's file."
    )
    disk_path: Path | None = Field(
        None, description="A folder on each node for the disk tier, which survives restarts."
    )
    disk_size: Size | None = Field(
        None, description="The most space that each node's disk tier may take, such as 500GiB."
    )
    peer_transport: Literal["tcp", "nixl", "nixl_tcp"] = Field(
        "tcp",
        description="How nodes fetch KV from each other: tcp, nixl (over RDMA), or nixl_tcp (NIXL without RDMA, for "
        "testing).",
    )
    store: str | None = Field(
        None, description="An object store that all nodes and services share: an s3://, gs://, az:// or file:// URL."
    )
    store_ttl_s: float = Field(
        86_400, ge=1, le=10**9, description="The seconds after which objects in the store expire."
    )
    store_sync_s: float = Field(
        60,
        ge=1,
        le=86_400,
        description="The seconds within which this service sees another service's Invalidate, through the store.",
    )
    hung_s: float = Field(300, ge=1, description="Restart a rank whose step or copy has hung for this many seconds.")
    events: bool = Field(False, description="Keep KV events for the Watch call. Events contain the prompts' tokens.")
    events_listen: str | None = Field(
        None, description="Publish KV events in vLLM's format at this HOST:PORT. Rank N uses the port plus N."
    )
    events_replay_listen: str | None = Field(
        None, description="Replay missed KV events at this HOST:PORT. Rank N uses the port plus N."
    )
    events_connect: str | None = Field(None, description="Send KV events to a router that listens at this HOST:PORT.")
    events_topic: str = Field(
        "kv@{address}@{model}",
        max_length=256,
        description="The topic of KV events. {address} stands for the address of the rank's engine.",
    )
    max_queue: int = Field(16384, ge=1, description="Reject new requests while this many are waiting.")
    max_request_memory: Size = Field(
        Size(1 << 30),
        gt=0,
        description="The most memory that the coordinator uses for open requests' prompts and unsent logprobs.",
    )
    drain_s: float = Field(
        30,
        ge=0,
        description="The seconds that open requests get to finish, after a stop signal or when their node is drained.",
    )
    follow_config: bool = Field(
        False, description="Apply changes of the --config file by restarting. The ranks keep running if possible."
    )
    tokens_file: Path | None = Field(
        None,
        description="A YAML file of access tokens: `operator: TOKEN`, and optionally `tenants: {NAME: TOKEN}` and "
        "`weights: {NAME: WEIGHT}`.",
    )
    tls_cert: Path | None = Field(None, description="A PEM file with the service's certificate chain.")
    tls_key: Path | None = Field(None, description="A PEM file with the private key of --tls-cert.")
    tls_client_ca: Path | None = Field(
        None, description="Accept only clients with a certificate from the CA in this PEM file."
    )
    allow_plaintext: bool = Field(
        False, description="Allow addresses other than loopback without TLS, as behind a service mesh or a proxy."
    )
    metrics_listen: str | None = Field(
        None, description="Serve /metrics, /readyz and /livez at this HOST:PORT. They need no token."
    )
    tenant_metrics: bool = Field(
        False, description="Add metrics for each tenant. Their labels reveal the tenants' names."
    )
    log_format: LogFormat = Field(
        "text", description="The format of the log: text, or json for one object on each line."
    )
    log_requests: bool = Field(
        False, description="Log every request when it ends. By default only failed requests are logged."
    )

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
        """Accept any value here. A field's error would quote the URL, which may hold credentials."""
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
    """Return the error for one bad value. pydantic reports a problem for each type that it could have had."""
    first = problems[0]
    cause = " or ".join(re.sub("^(Value error,|Input should be) ", "", problem["msg"]) for problem in problems)
    if first["type"].startswith("byte_size"):
        cause = A_SIZE
    if cause != first["msg"] and first["type"] != "value_error":
        cause = f"it should be {cause}"
    return InputError(f"{source} cannot be {first['input']!r}: {cause}.")
