from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class FinishReason(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    FINISH_REASON_UNSPECIFIED: _ClassVar[FinishReason]
    FINISH_REASON_LENGTH: _ClassVar[FinishReason]
    FINISH_REASON_STOP: _ClassVar[FinishReason]
FINISH_REASON_UNSPECIFIED: FinishReason
FINISH_REASON_LENGTH: FinishReason
FINISH_REASON_STOP: FinishReason

class Empty(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Prompt(_message.Message):
    __slots__ = ("token_ids", "packed_tokens", "salt", "adapter", "tokenizer", "model")
    TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    PACKED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    SALT_FIELD_NUMBER: _ClassVar[int]
    ADAPTER_FIELD_NUMBER: _ClassVar[int]
    TOKENIZER_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    token_ids: _containers.RepeatedScalarFieldContainer[int]
    packed_tokens: bytes
    salt: str
    adapter: str
    tokenizer: str
    model: str
    def __init__(self, token_ids: _Optional[_Iterable[int]] = ..., packed_tokens: _Optional[bytes] = ..., salt: _Optional[str] = ..., adapter: _Optional[str] = ..., tokenizer: _Optional[str] = ..., model: _Optional[str] = ...) -> None: ...

class TraceContext(_message.Message):
    __slots__ = ("traceparent", "tracestate")
    TRACEPARENT_FIELD_NUMBER: _ClassVar[int]
    TRACESTATE_FIELD_NUMBER: _ClassVar[int]
    traceparent: str
    tracestate: str
    def __init__(self, traceparent: _Optional[str] = ..., tracestate: _Optional[str] = ...) -> None: ...

class GenerateRequest(_message.Message):
    __slots__ = ("prompt", "max_new_tokens", "request_id", "ignore_eos", "stop_tokens", "temperature", "top_k", "top_p", "seed", "priority", "timeout_s", "lease_id", "shift_keep", "resend", "received", "weights", "logprobs", "session", "ends_session", "start_timeout_s", "trace")
    PROMPT_FIELD_NUMBER: _ClassVar[int]
    MAX_NEW_TOKENS_FIELD_NUMBER: _ClassVar[int]
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    IGNORE_EOS_FIELD_NUMBER: _ClassVar[int]
    STOP_TOKENS_FIELD_NUMBER: _ClassVar[int]
    TEMPERATURE_FIELD_NUMBER: _ClassVar[int]
    TOP_K_FIELD_NUMBER: _ClassVar[int]
    TOP_P_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    PRIORITY_FIELD_NUMBER: _ClassVar[int]
    TIMEOUT_S_FIELD_NUMBER: _ClassVar[int]
    LEASE_ID_FIELD_NUMBER: _ClassVar[int]
    SHIFT_KEEP_FIELD_NUMBER: _ClassVar[int]
    RESEND_FIELD_NUMBER: _ClassVar[int]
    RECEIVED_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    SESSION_FIELD_NUMBER: _ClassVar[int]
    ENDS_SESSION_FIELD_NUMBER: _ClassVar[int]
    START_TIMEOUT_S_FIELD_NUMBER: _ClassVar[int]
    TRACE_FIELD_NUMBER: _ClassVar[int]
    prompt: Prompt
    max_new_tokens: int
    request_id: str
    ignore_eos: bool
    stop_tokens: _containers.RepeatedScalarFieldContainer[int]
    temperature: float
    top_k: int
    top_p: float
    seed: int
    priority: int
    timeout_s: float
    lease_id: int
    shift_keep: int
    resend: bool
    received: _containers.RepeatedScalarFieldContainer[int]
    weights: str
    logprobs: int
    session: str
    ends_session: bool
    start_timeout_s: float
    trace: TraceContext
    def __init__(self, prompt: _Optional[_Union[Prompt, _Mapping]] = ..., max_new_tokens: _Optional[int] = ..., request_id: _Optional[str] = ..., ignore_eos: bool = ..., stop_tokens: _Optional[_Iterable[int]] = ..., temperature: _Optional[float] = ..., top_k: _Optional[int] = ..., top_p: _Optional[float] = ..., seed: _Optional[int] = ..., priority: _Optional[int] = ..., timeout_s: _Optional[float] = ..., lease_id: _Optional[int] = ..., shift_keep: _Optional[int] = ..., resend: bool = ..., received: _Optional[_Iterable[int]] = ..., weights: _Optional[str] = ..., logprobs: _Optional[int] = ..., session: _Optional[str] = ..., ends_session: bool = ..., start_timeout_s: _Optional[float] = ..., trace: _Optional[_Union[TraceContext, _Mapping]] = ...) -> None: ...

class Logprobs(_message.Message):
    __slots__ = ("values", "top_token_ids", "top_values")
    VALUES_FIELD_NUMBER: _ClassVar[int]
    TOP_TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    TOP_VALUES_FIELD_NUMBER: _ClassVar[int]
    values: _containers.RepeatedScalarFieldContainer[float]
    top_token_ids: _containers.RepeatedScalarFieldContainer[int]
    top_values: _containers.RepeatedScalarFieldContainer[float]
    def __init__(self, values: _Optional[_Iterable[float]] = ..., top_token_ids: _Optional[_Iterable[int]] = ..., top_values: _Optional[_Iterable[float]] = ...) -> None: ...

class GenerateEvent(_message.Message):
    __slots__ = ("token_ids", "summary", "weights", "logprobs")
    TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    SUMMARY_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    token_ids: _containers.RepeatedScalarFieldContainer[int]
    summary: Summary
    weights: str
    logprobs: Logprobs
    def __init__(self, token_ids: _Optional[_Iterable[int]] = ..., summary: _Optional[_Union[Summary, _Mapping]] = ..., weights: _Optional[str] = ..., logprobs: _Optional[_Union[Logprobs, _Mapping]] = ...) -> None: ...

class CachedTokens(_message.Message):
    __slots__ = ("device", "host", "disk", "store")
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    HOST_FIELD_NUMBER: _ClassVar[int]
    DISK_FIELD_NUMBER: _ClassVar[int]
    STORE_FIELD_NUMBER: _ClassVar[int]
    device: int
    host: int
    disk: int
    store: int
    def __init__(self, device: _Optional[int] = ..., host: _Optional[int] = ..., disk: _Optional[int] = ..., store: _Optional[int] = ...) -> None: ...

class PrefixBreak(_message.Message):
    __slots__ = ("token", "lost_tokens", "exact")
    TOKEN_FIELD_NUMBER: _ClassVar[int]
    LOST_TOKENS_FIELD_NUMBER: _ClassVar[int]
    EXACT_FIELD_NUMBER: _ClassVar[int]
    token: int
    lost_tokens: int
    exact: bool
    def __init__(self, token: _Optional[int] = ..., lost_tokens: _Optional[int] = ..., exact: bool = ...) -> None: ...

class Summary(_message.Message):
    __slots__ = ("request_id", "finish_reason", "rank", "cached", "suspensions", "queued_s", "suspended_s", "prefix_break")
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    FINISH_REASON_FIELD_NUMBER: _ClassVar[int]
    RANK_FIELD_NUMBER: _ClassVar[int]
    CACHED_FIELD_NUMBER: _ClassVar[int]
    SUSPENSIONS_FIELD_NUMBER: _ClassVar[int]
    QUEUED_S_FIELD_NUMBER: _ClassVar[int]
    SUSPENDED_S_FIELD_NUMBER: _ClassVar[int]
    PREFIX_BREAK_FIELD_NUMBER: _ClassVar[int]
    request_id: str
    finish_reason: FinishReason
    rank: int
    cached: CachedTokens
    suspensions: int
    queued_s: float
    suspended_s: float
    prefix_break: PrefixBreak
    def __init__(self, request_id: _Optional[str] = ..., finish_reason: _Optional[_Union[FinishReason, str]] = ..., rank: _Optional[int] = ..., cached: _Optional[_Union[CachedTokens, _Mapping]] = ..., suspensions: _Optional[int] = ..., queued_s: _Optional[float] = ..., suspended_s: _Optional[float] = ..., prefix_break: _Optional[_Union[PrefixBreak, _Mapping]] = ...) -> None: ...

class MultiplexRequest(_message.Message):
    __slots__ = ("open", "cancel")
    class Open(_message.Message):
        __slots__ = ("call", "request")
        CALL_FIELD_NUMBER: _ClassVar[int]
        REQUEST_FIELD_NUMBER: _ClassVar[int]
        call: int
        request: GenerateRequest
        def __init__(self, call: _Optional[int] = ..., request: _Optional[_Union[GenerateRequest, _Mapping]] = ...) -> None: ...
    OPEN_FIELD_NUMBER: _ClassVar[int]
    CANCEL_FIELD_NUMBER: _ClassVar[int]
    open: _containers.RepeatedCompositeFieldContainer[MultiplexRequest.Open]
    cancel: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, open: _Optional[_Iterable[_Union[MultiplexRequest.Open, _Mapping]]] = ..., cancel: _Optional[_Iterable[int]] = ...) -> None: ...

class MultiplexResponse(_message.Message):
    __slots__ = ("calls", "counts", "token_ids", "ends", "weights", "tokenizer", "logprobs")
    class End(_message.Message):
        __slots__ = ("call", "summary", "code", "message")
        CALL_FIELD_NUMBER: _ClassVar[int]
        SUMMARY_FIELD_NUMBER: _ClassVar[int]
        CODE_FIELD_NUMBER: _ClassVar[int]
        MESSAGE_FIELD_NUMBER: _ClassVar[int]
        call: int
        summary: Summary
        code: int
        message: str
        def __init__(self, call: _Optional[int] = ..., summary: _Optional[_Union[Summary, _Mapping]] = ..., code: _Optional[int] = ..., message: _Optional[str] = ...) -> None: ...
    class LogprobsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: Logprobs
        def __init__(self, key: _Optional[int] = ..., value: _Optional[_Union[Logprobs, _Mapping]] = ...) -> None: ...
    CALLS_FIELD_NUMBER: _ClassVar[int]
    COUNTS_FIELD_NUMBER: _ClassVar[int]
    TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    ENDS_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    TOKENIZER_FIELD_NUMBER: _ClassVar[int]
    LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    calls: _containers.RepeatedScalarFieldContainer[int]
    counts: _containers.RepeatedScalarFieldContainer[int]
    token_ids: _containers.RepeatedScalarFieldContainer[int]
    ends: _containers.RepeatedCompositeFieldContainer[MultiplexResponse.End]
    weights: str
    tokenizer: str
    logprobs: _containers.MessageMap[int, Logprobs]
    def __init__(self, calls: _Optional[_Iterable[int]] = ..., counts: _Optional[_Iterable[int]] = ..., token_ids: _Optional[_Iterable[int]] = ..., ends: _Optional[_Iterable[_Union[MultiplexResponse.End, _Mapping]]] = ..., weights: _Optional[str] = ..., tokenizer: _Optional[str] = ..., logprobs: _Optional[_Mapping[int, Logprobs]] = ...) -> None: ...

class AdmitRequest(_message.Message):
    __slots__ = ("prompt", "max_new_tokens", "priority", "ttl_s", "sequences", "session", "ends_session", "request_id", "any_tokenizer", "may_shorten", "trace", "avoid_engines")
    PROMPT_FIELD_NUMBER: _ClassVar[int]
    MAX_NEW_TOKENS_FIELD_NUMBER: _ClassVar[int]
    PRIORITY_FIELD_NUMBER: _ClassVar[int]
    TTL_S_FIELD_NUMBER: _ClassVar[int]
    SEQUENCES_FIELD_NUMBER: _ClassVar[int]
    SESSION_FIELD_NUMBER: _ClassVar[int]
    ENDS_SESSION_FIELD_NUMBER: _ClassVar[int]
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    ANY_TOKENIZER_FIELD_NUMBER: _ClassVar[int]
    MAY_SHORTEN_FIELD_NUMBER: _ClassVar[int]
    TRACE_FIELD_NUMBER: _ClassVar[int]
    AVOID_ENGINES_FIELD_NUMBER: _ClassVar[int]
    prompt: Prompt
    max_new_tokens: int
    priority: int
    ttl_s: float
    sequences: int
    session: str
    ends_session: bool
    request_id: str
    any_tokenizer: bool
    may_shorten: bool
    trace: TraceContext
    avoid_engines: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, prompt: _Optional[_Union[Prompt, _Mapping]] = ..., max_new_tokens: _Optional[int] = ..., priority: _Optional[int] = ..., ttl_s: _Optional[float] = ..., sequences: _Optional[int] = ..., session: _Optional[str] = ..., ends_session: bool = ..., request_id: _Optional[str] = ..., any_tokenizer: bool = ..., may_shorten: bool = ..., trace: _Optional[_Union[TraceContext, _Mapping]] = ..., avoid_engines: _Optional[_Iterable[str]] = ...) -> None: ...

class LeaseId(_message.Message):
    __slots__ = ("lease_id", "end_session")
    LEASE_ID_FIELD_NUMBER: _ClassVar[int]
    END_SESSION_FIELD_NUMBER: _ClassVar[int]
    lease_id: int
    end_session: str
    def __init__(self, lease_id: _Optional[int] = ..., end_session: _Optional[str] = ...) -> None: ...

class LeaseCalls(_message.Message):
    __slots__ = ("open", "cancel")
    class Open(_message.Message):
        __slots__ = ("call", "admit", "renew", "release", "timeout_s")
        CALL_FIELD_NUMBER: _ClassVar[int]
        ADMIT_FIELD_NUMBER: _ClassVar[int]
        RENEW_FIELD_NUMBER: _ClassVar[int]
        RELEASE_FIELD_NUMBER: _ClassVar[int]
        TIMEOUT_S_FIELD_NUMBER: _ClassVar[int]
        call: int
        admit: AdmitRequest
        renew: LeaseId
        release: LeaseId
        timeout_s: float
        def __init__(self, call: _Optional[int] = ..., admit: _Optional[_Union[AdmitRequest, _Mapping]] = ..., renew: _Optional[_Union[LeaseId, _Mapping]] = ..., release: _Optional[_Union[LeaseId, _Mapping]] = ..., timeout_s: _Optional[float] = ...) -> None: ...
    OPEN_FIELD_NUMBER: _ClassVar[int]
    CANCEL_FIELD_NUMBER: _ClassVar[int]
    open: _containers.RepeatedCompositeFieldContainer[LeaseCalls.Open]
    cancel: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, open: _Optional[_Iterable[_Union[LeaseCalls.Open, _Mapping]]] = ..., cancel: _Optional[_Iterable[int]] = ...) -> None: ...

class LeaseAnswers(_message.Message):
    __slots__ = ("answers",)
    class Answer(_message.Message):
        __slots__ = ("call", "lease", "code", "message")
        CALL_FIELD_NUMBER: _ClassVar[int]
        LEASE_FIELD_NUMBER: _ClassVar[int]
        CODE_FIELD_NUMBER: _ClassVar[int]
        MESSAGE_FIELD_NUMBER: _ClassVar[int]
        call: int
        lease: Lease
        code: int
        message: str
        def __init__(self, call: _Optional[int] = ..., lease: _Optional[_Union[Lease, _Mapping]] = ..., code: _Optional[int] = ..., message: _Optional[str] = ...) -> None: ...
    ANSWERS_FIELD_NUMBER: _ClassVar[int]
    answers: _containers.RepeatedCompositeFieldContainer[LeaseAnswers.Answer]
    def __init__(self, answers: _Optional[_Iterable[_Union[LeaseAnswers.Answer, _Mapping]]] = ...) -> None: ...

class SessionId(_message.Message):
    __slots__ = ("session",)
    SESSION_FIELD_NUMBER: _ClassVar[int]
    session: str
    def __init__(self, session: _Optional[str] = ...) -> None: ...

class Lease(_message.Message):
    __slots__ = ("lease_id", "rank", "cached", "expires_in_s", "address", "dp_rank", "cache_salt", "tokenizer", "request_id", "session", "prefix_break", "stalled_s", "engine_gone")
    LEASE_ID_FIELD_NUMBER: _ClassVar[int]
    RANK_FIELD_NUMBER: _ClassVar[int]
    CACHED_FIELD_NUMBER: _ClassVar[int]
    EXPIRES_IN_S_FIELD_NUMBER: _ClassVar[int]
    ADDRESS_FIELD_NUMBER: _ClassVar[int]
    DP_RANK_FIELD_NUMBER: _ClassVar[int]
    CACHE_SALT_FIELD_NUMBER: _ClassVar[int]
    TOKENIZER_FIELD_NUMBER: _ClassVar[int]
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    SESSION_FIELD_NUMBER: _ClassVar[int]
    PREFIX_BREAK_FIELD_NUMBER: _ClassVar[int]
    STALLED_S_FIELD_NUMBER: _ClassVar[int]
    ENGINE_GONE_FIELD_NUMBER: _ClassVar[int]
    lease_id: int
    rank: int
    cached: CachedTokens
    expires_in_s: float
    address: str
    dp_rank: int
    cache_salt: str
    tokenizer: str
    request_id: str
    session: str
    prefix_break: PrefixBreak
    stalled_s: float
    engine_gone: bool
    def __init__(self, lease_id: _Optional[int] = ..., rank: _Optional[int] = ..., cached: _Optional[_Union[CachedTokens, _Mapping]] = ..., expires_in_s: _Optional[float] = ..., address: _Optional[str] = ..., dp_rank: _Optional[int] = ..., cache_salt: _Optional[str] = ..., tokenizer: _Optional[str] = ..., request_id: _Optional[str] = ..., session: _Optional[str] = ..., prefix_break: _Optional[_Union[PrefixBreak, _Mapping]] = ..., stalled_s: _Optional[float] = ..., engine_gone: bool = ...) -> None: ...

class RequestId(_message.Message):
    __slots__ = ("request_id",)
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    request_id: str
    def __init__(self, request_id: _Optional[str] = ...) -> None: ...

class RequestFilter(_message.Message):
    __slots__ = ("tenant", "model", "state", "min_age_s", "limit")
    TENANT_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    MIN_AGE_S_FIELD_NUMBER: _ClassVar[int]
    LIMIT_FIELD_NUMBER: _ClassVar[int]
    tenant: str
    model: str
    state: str
    min_age_s: float
    limit: int
    def __init__(self, tenant: _Optional[str] = ..., model: _Optional[str] = ..., state: _Optional[str] = ..., min_age_s: _Optional[float] = ..., limit: _Optional[int] = ...) -> None: ...

class RequestRecord(_message.Message):
    __slots__ = ("request_id", "tenant", "model", "kind", "state", "outcome", "cause", "session", "priority", "rank", "prompt_tokens", "max_new_tokens", "generated_tokens", "elapsed_s", "started_s", "first_token_s", "waits_s", "waits_for", "explanation", "suspensions", "cached_tokens", "hit_tokens", "missed_tokens", "prefix_break")
    class WaitsSEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: float
        def __init__(self, key: _Optional[str] = ..., value: _Optional[float] = ...) -> None: ...
    class HitTokensEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    class MissedTokensEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    TENANT_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    KIND_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    OUTCOME_FIELD_NUMBER: _ClassVar[int]
    CAUSE_FIELD_NUMBER: _ClassVar[int]
    SESSION_FIELD_NUMBER: _ClassVar[int]
    PRIORITY_FIELD_NUMBER: _ClassVar[int]
    RANK_FIELD_NUMBER: _ClassVar[int]
    PROMPT_TOKENS_FIELD_NUMBER: _ClassVar[int]
    MAX_NEW_TOKENS_FIELD_NUMBER: _ClassVar[int]
    GENERATED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    ELAPSED_S_FIELD_NUMBER: _ClassVar[int]
    STARTED_S_FIELD_NUMBER: _ClassVar[int]
    FIRST_TOKEN_S_FIELD_NUMBER: _ClassVar[int]
    WAITS_S_FIELD_NUMBER: _ClassVar[int]
    WAITS_FOR_FIELD_NUMBER: _ClassVar[int]
    EXPLANATION_FIELD_NUMBER: _ClassVar[int]
    SUSPENSIONS_FIELD_NUMBER: _ClassVar[int]
    CACHED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    HIT_TOKENS_FIELD_NUMBER: _ClassVar[int]
    MISSED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    PREFIX_BREAK_FIELD_NUMBER: _ClassVar[int]
    request_id: str
    tenant: str
    model: str
    kind: str
    state: str
    outcome: str
    cause: str
    session: str
    priority: int
    rank: int
    prompt_tokens: int
    max_new_tokens: int
    generated_tokens: int
    elapsed_s: float
    started_s: float
    first_token_s: float
    waits_s: _containers.ScalarMap[str, float]
    waits_for: str
    explanation: str
    suspensions: int
    cached_tokens: int
    hit_tokens: _containers.ScalarMap[str, int]
    missed_tokens: _containers.ScalarMap[str, int]
    prefix_break: PrefixBreak
    def __init__(self, request_id: _Optional[str] = ..., tenant: _Optional[str] = ..., model: _Optional[str] = ..., kind: _Optional[str] = ..., state: _Optional[str] = ..., outcome: _Optional[str] = ..., cause: _Optional[str] = ..., session: _Optional[str] = ..., priority: _Optional[int] = ..., rank: _Optional[int] = ..., prompt_tokens: _Optional[int] = ..., max_new_tokens: _Optional[int] = ..., generated_tokens: _Optional[int] = ..., elapsed_s: _Optional[float] = ..., started_s: _Optional[float] = ..., first_token_s: _Optional[float] = ..., waits_s: _Optional[_Mapping[str, float]] = ..., waits_for: _Optional[str] = ..., explanation: _Optional[str] = ..., suspensions: _Optional[int] = ..., cached_tokens: _Optional[int] = ..., hit_tokens: _Optional[_Mapping[str, int]] = ..., missed_tokens: _Optional[_Mapping[str, int]] = ..., prefix_break: _Optional[_Union[PrefixBreak, _Mapping]] = ...) -> None: ...

class RequestList(_message.Message):
    __slots__ = ("requests", "total", "without_lease")
    REQUESTS_FIELD_NUMBER: _ClassVar[int]
    TOTAL_FIELD_NUMBER: _ClassVar[int]
    WITHOUT_LEASE_FIELD_NUMBER: _ClassVar[int]
    requests: _containers.RepeatedCompositeFieldContainer[RequestRecord]
    total: int
    without_lease: int
    def __init__(self, requests: _Optional[_Iterable[_Union[RequestRecord, _Mapping]]] = ..., total: _Optional[int] = ..., without_lease: _Optional[int] = ...) -> None: ...

class ExplainRequest(_message.Message):
    __slots__ = ("request_id", "tenant")
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    TENANT_FIELD_NUMBER: _ClassVar[int]
    request_id: str
    tenant: str
    def __init__(self, request_id: _Optional[str] = ..., tenant: _Optional[str] = ...) -> None: ...

class CancelRequest(_message.Message):
    __slots__ = ("request_id", "all", "tenant", "reason")
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    ALL_FIELD_NUMBER: _ClassVar[int]
    TENANT_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    request_id: str
    all: bool
    tenant: str
    reason: str
    def __init__(self, request_id: _Optional[str] = ..., all: bool = ..., tenant: _Optional[str] = ..., reason: _Optional[str] = ...) -> None: ...

class CancelResponse(_message.Message):
    __slots__ = ("cancelled", "engine_leases")
    CANCELLED_FIELD_NUMBER: _ClassVar[int]
    ENGINE_LEASES_FIELD_NUMBER: _ClassVar[int]
    cancelled: int
    engine_leases: int
    def __init__(self, cancelled: _Optional[int] = ..., engine_leases: _Optional[int] = ...) -> None: ...

class CancelledLeases(_message.Message):
    __slots__ = ("lease_ids", "message")
    LEASE_IDS_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    lease_ids: _containers.RepeatedScalarFieldContainer[int]
    message: str
    def __init__(self, lease_ids: _Optional[_Iterable[int]] = ..., message: _Optional[str] = ...) -> None: ...

class LookupRequest(_message.Message):
    __slots__ = ("prompt",)
    PROMPT_FIELD_NUMBER: _ClassVar[int]
    prompt: Prompt
    def __init__(self, prompt: _Optional[_Union[Prompt, _Mapping]] = ...) -> None: ...

class LookupResponse(_message.Message):
    __slots__ = ("hits",)
    class Hit(_message.Message):
        __slots__ = ("rank", "cached")
        RANK_FIELD_NUMBER: _ClassVar[int]
        CACHED_FIELD_NUMBER: _ClassVar[int]
        rank: int
        cached: CachedTokens
        def __init__(self, rank: _Optional[int] = ..., cached: _Optional[_Union[CachedTokens, _Mapping]] = ...) -> None: ...
    HITS_FIELD_NUMBER: _ClassVar[int]
    hits: _containers.RepeatedCompositeFieldContainer[LookupResponse.Hit]
    def __init__(self, hits: _Optional[_Iterable[_Union[LookupResponse.Hit, _Mapping]]] = ...) -> None: ...

class PromptRequest(_message.Message):
    __slots__ = ("prompt",)
    PROMPT_FIELD_NUMBER: _ClassVar[int]
    prompt: Prompt
    def __init__(self, prompt: _Optional[_Union[Prompt, _Mapping]] = ...) -> None: ...

class PrefetchResponse(_message.Message):
    __slots__ = ("rank", "device_tokens", "moved_bytes")
    RANK_FIELD_NUMBER: _ClassVar[int]
    DEVICE_TOKENS_FIELD_NUMBER: _ClassVar[int]
    MOVED_BYTES_FIELD_NUMBER: _ClassVar[int]
    rank: int
    device_tokens: int
    moved_bytes: int
    def __init__(self, rank: _Optional[int] = ..., device_tokens: _Optional[int] = ..., moved_bytes: _Optional[int] = ...) -> None: ...

class OffloadResponse(_message.Message):
    __slots__ = ("moved_bytes", "unanswered_ranks")
    MOVED_BYTES_FIELD_NUMBER: _ClassVar[int]
    UNANSWERED_RANKS_FIELD_NUMBER: _ClassVar[int]
    moved_bytes: int
    unanswered_ranks: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, moved_bytes: _Optional[int] = ..., unanswered_ranks: _Optional[_Iterable[int]] = ...) -> None: ...

class RetainRequest(_message.Message):
    __slots__ = ("prompt", "ranges")
    class Range(_message.Message):
        __slots__ = ("start", "end", "priority", "duration_s")
        START_FIELD_NUMBER: _ClassVar[int]
        END_FIELD_NUMBER: _ClassVar[int]
        PRIORITY_FIELD_NUMBER: _ClassVar[int]
        DURATION_S_FIELD_NUMBER: _ClassVar[int]
        start: int
        end: int
        priority: int
        duration_s: float
        def __init__(self, start: _Optional[int] = ..., end: _Optional[int] = ..., priority: _Optional[int] = ..., duration_s: _Optional[float] = ...) -> None: ...
    PROMPT_FIELD_NUMBER: _ClassVar[int]
    RANGES_FIELD_NUMBER: _ClassVar[int]
    prompt: Prompt
    ranges: _containers.RepeatedCompositeFieldContainer[RetainRequest.Range]
    def __init__(self, prompt: _Optional[_Union[Prompt, _Mapping]] = ..., ranges: _Optional[_Iterable[_Union[RetainRequest.Range, _Mapping]]] = ...) -> None: ...

class RetainResponse(_message.Message):
    __slots__ = ("blocks",)
    BLOCKS_FIELD_NUMBER: _ClassVar[int]
    blocks: int
    def __init__(self, blocks: _Optional[int] = ...) -> None: ...

class InvalidateRequest(_message.Message):
    __slots__ = ("salt", "adapter", "model", "everything")
    SALT_FIELD_NUMBER: _ClassVar[int]
    ADAPTER_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    EVERYTHING_FIELD_NUMBER: _ClassVar[int]
    salt: str
    adapter: str
    model: str
    everything: bool
    def __init__(self, salt: _Optional[str] = ..., adapter: _Optional[str] = ..., model: _Optional[str] = ..., everything: bool = ...) -> None: ...

class InvalidateResponse(_message.Message):
    __slots__ = ("device_bytes", "host_bytes", "unanswered_ranks", "disk_bytes")
    DEVICE_BYTES_FIELD_NUMBER: _ClassVar[int]
    HOST_BYTES_FIELD_NUMBER: _ClassVar[int]
    UNANSWERED_RANKS_FIELD_NUMBER: _ClassVar[int]
    DISK_BYTES_FIELD_NUMBER: _ClassVar[int]
    device_bytes: int
    host_bytes: int
    unanswered_ranks: _containers.RepeatedScalarFieldContainer[int]
    disk_bytes: int
    def __init__(self, device_bytes: _Optional[int] = ..., host_bytes: _Optional[int] = ..., unanswered_ranks: _Optional[_Iterable[int]] = ..., disk_bytes: _Optional[int] = ...) -> None: ...

class KVHeader(_message.Message):
    __slots__ = ("prompt", "model_key", "layout")
    PROMPT_FIELD_NUMBER: _ClassVar[int]
    MODEL_KEY_FIELD_NUMBER: _ClassVar[int]
    LAYOUT_FIELD_NUMBER: _ClassVar[int]
    prompt: Prompt
    model_key: bytes
    layout: str
    def __init__(self, prompt: _Optional[_Union[Prompt, _Mapping]] = ..., model_key: _Optional[bytes] = ..., layout: _Optional[str] = ...) -> None: ...

class KVPart(_message.Message):
    __slots__ = ("header", "data", "checksum")
    HEADER_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    CHECKSUM_FIELD_NUMBER: _ClassVar[int]
    header: KVHeader
    data: bytes
    checksum: bytes
    def __init__(self, header: _Optional[_Union[KVHeader, _Mapping]] = ..., data: _Optional[bytes] = ..., checksum: _Optional[bytes] = ...) -> None: ...

class ImportResponse(_message.Message):
    __slots__ = ("tokens", "size_bytes")
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    SIZE_BYTES_FIELD_NUMBER: _ClassVar[int]
    tokens: int
    size_bytes: int
    def __init__(self, tokens: _Optional[int] = ..., size_bytes: _Optional[int] = ...) -> None: ...

class KVEvent(_message.Message):
    __slots__ = ("type", "block_hashes", "parent_block_hash", "token_ids", "block_size", "medium", "lora_name", "salt", "group_idx", "kv_cache_spec_kind", "kv_cache_spec_sliding_window", "locality")
    TYPE_FIELD_NUMBER: _ClassVar[int]
    BLOCK_HASHES_FIELD_NUMBER: _ClassVar[int]
    PARENT_BLOCK_HASH_FIELD_NUMBER: _ClassVar[int]
    TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    BLOCK_SIZE_FIELD_NUMBER: _ClassVar[int]
    MEDIUM_FIELD_NUMBER: _ClassVar[int]
    LORA_NAME_FIELD_NUMBER: _ClassVar[int]
    SALT_FIELD_NUMBER: _ClassVar[int]
    GROUP_IDX_FIELD_NUMBER: _ClassVar[int]
    KV_CACHE_SPEC_KIND_FIELD_NUMBER: _ClassVar[int]
    KV_CACHE_SPEC_SLIDING_WINDOW_FIELD_NUMBER: _ClassVar[int]
    LOCALITY_FIELD_NUMBER: _ClassVar[int]
    type: str
    block_hashes: _containers.RepeatedScalarFieldContainer[int]
    parent_block_hash: int
    token_ids: _containers.RepeatedScalarFieldContainer[int]
    block_size: int
    medium: str
    lora_name: str
    salt: str
    group_idx: int
    kv_cache_spec_kind: str
    kv_cache_spec_sliding_window: int
    locality: str
    def __init__(self, type: _Optional[str] = ..., block_hashes: _Optional[_Iterable[int]] = ..., parent_block_hash: _Optional[int] = ..., token_ids: _Optional[_Iterable[int]] = ..., block_size: _Optional[int] = ..., medium: _Optional[str] = ..., lora_name: _Optional[str] = ..., salt: _Optional[str] = ..., group_idx: _Optional[int] = ..., kv_cache_spec_kind: _Optional[str] = ..., kv_cache_spec_sliding_window: _Optional[int] = ..., locality: _Optional[str] = ...) -> None: ...

class KVEventBatch(_message.Message):
    __slots__ = ("rank", "sequence", "events", "model")
    RANK_FIELD_NUMBER: _ClassVar[int]
    SEQUENCE_FIELD_NUMBER: _ClassVar[int]
    EVENTS_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    rank: int
    sequence: int
    events: _containers.RepeatedCompositeFieldContainer[KVEvent]
    model: str
    def __init__(self, rank: _Optional[int] = ..., sequence: _Optional[int] = ..., events: _Optional[_Iterable[_Union[KVEvent, _Mapping]]] = ..., model: _Optional[str] = ...) -> None: ...

class DrainRequest(_message.Message):
    __slots__ = ("node", "undo")
    NODE_FIELD_NUMBER: _ClassVar[int]
    UNDO_FIELD_NUMBER: _ClassVar[int]
    node: str
    undo: bool
    def __init__(self, node: _Optional[str] = ..., undo: bool = ...) -> None: ...

class DescribeRequest(_message.Message):
    __slots__ = ("model",)
    MODEL_FIELD_NUMBER: _ClassVar[int]
    model: str
    def __init__(self, model: _Optional[str] = ...) -> None: ...

class Version(_message.Message):
    __slots__ = ("weights", "tokenizer", "tokenizer_source", "engine", "max_seq_len", "max_request_tokens", "block_size", "bytes_per_token", "ranks", "engines")
    WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    TOKENIZER_FIELD_NUMBER: _ClassVar[int]
    TOKENIZER_SOURCE_FIELD_NUMBER: _ClassVar[int]
    ENGINE_FIELD_NUMBER: _ClassVar[int]
    MAX_SEQ_LEN_FIELD_NUMBER: _ClassVar[int]
    MAX_REQUEST_TOKENS_FIELD_NUMBER: _ClassVar[int]
    BLOCK_SIZE_FIELD_NUMBER: _ClassVar[int]
    BYTES_PER_TOKEN_FIELD_NUMBER: _ClassVar[int]
    RANKS_FIELD_NUMBER: _ClassVar[int]
    ENGINES_FIELD_NUMBER: _ClassVar[int]
    weights: str
    tokenizer: str
    tokenizer_source: str
    engine: str
    max_seq_len: int
    max_request_tokens: int
    block_size: int
    bytes_per_token: int
    ranks: _containers.RepeatedScalarFieldContainer[int]
    engines: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, weights: _Optional[str] = ..., tokenizer: _Optional[str] = ..., tokenizer_source: _Optional[str] = ..., engine: _Optional[str] = ..., max_seq_len: _Optional[int] = ..., max_request_tokens: _Optional[int] = ..., block_size: _Optional[int] = ..., bytes_per_token: _Optional[int] = ..., ranks: _Optional[_Iterable[int]] = ..., engines: _Optional[_Iterable[str]] = ...) -> None: ...

class ModelList(_message.Message):
    __slots__ = ("models",)
    MODELS_FIELD_NUMBER: _ClassVar[int]
    models: _containers.RepeatedCompositeFieldContainer[Description]
    def __init__(self, models: _Optional[_Iterable[_Union[Description, _Mapping]]] = ...) -> None: ...

class Description(_message.Message):
    __slots__ = ("model", "vocab_size", "max_seq_len", "max_request_tokens", "eos_tokens", "block_size", "tokenizer", "tokenizer_source", "engine", "served_name", "hosted", "tenant", "engines", "cache_salt", "versions")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    VOCAB_SIZE_FIELD_NUMBER: _ClassVar[int]
    MAX_SEQ_LEN_FIELD_NUMBER: _ClassVar[int]
    MAX_REQUEST_TOKENS_FIELD_NUMBER: _ClassVar[int]
    EOS_TOKENS_FIELD_NUMBER: _ClassVar[int]
    BLOCK_SIZE_FIELD_NUMBER: _ClassVar[int]
    TOKENIZER_FIELD_NUMBER: _ClassVar[int]
    TOKENIZER_SOURCE_FIELD_NUMBER: _ClassVar[int]
    ENGINE_FIELD_NUMBER: _ClassVar[int]
    SERVED_NAME_FIELD_NUMBER: _ClassVar[int]
    HOSTED_FIELD_NUMBER: _ClassVar[int]
    TENANT_FIELD_NUMBER: _ClassVar[int]
    ENGINES_FIELD_NUMBER: _ClassVar[int]
    CACHE_SALT_FIELD_NUMBER: _ClassVar[int]
    VERSIONS_FIELD_NUMBER: _ClassVar[int]
    model: str
    vocab_size: int
    max_seq_len: int
    max_request_tokens: int
    eos_tokens: _containers.RepeatedScalarFieldContainer[int]
    block_size: int
    tokenizer: str
    tokenizer_source: str
    engine: str
    served_name: str
    hosted: bool
    tenant: str
    engines: _containers.RepeatedScalarFieldContainer[str]
    cache_salt: str
    versions: _containers.RepeatedCompositeFieldContainer[Version]
    def __init__(self, model: _Optional[str] = ..., vocab_size: _Optional[int] = ..., max_seq_len: _Optional[int] = ..., max_request_tokens: _Optional[int] = ..., eos_tokens: _Optional[_Iterable[int]] = ..., block_size: _Optional[int] = ..., tokenizer: _Optional[str] = ..., tokenizer_source: _Optional[str] = ..., engine: _Optional[str] = ..., served_name: _Optional[str] = ..., hosted: bool = ..., tenant: _Optional[str] = ..., engines: _Optional[_Iterable[str]] = ..., cache_salt: _Optional[str] = ..., versions: _Optional[_Iterable[_Union[Version, _Mapping]]] = ...) -> None: ...

class SetBudgetRequest(_message.Message):
    __slots__ = ("bytes", "node")
    BYTES_FIELD_NUMBER: _ClassVar[int]
    NODE_FIELD_NUMBER: _ClassVar[int]
    bytes: int
    node: str
    def __init__(self, bytes: _Optional[int] = ..., node: _Optional[str] = ...) -> None: ...

class Usage(_message.Message):
    __slots__ = ("free", "cached", "held", "in_flight", "total")
    FREE_FIELD_NUMBER: _ClassVar[int]
    CACHED_FIELD_NUMBER: _ClassVar[int]
    HELD_FIELD_NUMBER: _ClassVar[int]
    IN_FLIGHT_FIELD_NUMBER: _ClassVar[int]
    TOTAL_FIELD_NUMBER: _ClassVar[int]
    free: int
    cached: int
    held: int
    in_flight: int
    total: int
    def __init__(self, free: _Optional[int] = ..., cached: _Optional[int] = ..., held: _Optional[int] = ..., in_flight: _Optional[int] = ..., total: _Optional[int] = ...) -> None: ...

class RankStatus(_message.Message):
    __slots__ = ("rank", "node", "incarnation", "pid", "device", "max_tokens", "running", "suspended", "leases", "grant_bytes", "counters", "up", "address", "weights", "unavailable", "model")
    class CountersEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    RANK_FIELD_NUMBER: _ClassVar[int]
    NODE_FIELD_NUMBER: _ClassVar[int]
    INCARNATION_FIELD_NUMBER: _ClassVar[int]
    PID_FIELD_NUMBER: _ClassVar[int]
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    MAX_TOKENS_FIELD_NUMBER: _ClassVar[int]
    RUNNING_FIELD_NUMBER: _ClassVar[int]
    SUSPENDED_FIELD_NUMBER: _ClassVar[int]
    LEASES_FIELD_NUMBER: _ClassVar[int]
    GRANT_BYTES_FIELD_NUMBER: _ClassVar[int]
    COUNTERS_FIELD_NUMBER: _ClassVar[int]
    UP_FIELD_NUMBER: _ClassVar[int]
    ADDRESS_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    UNAVAILABLE_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    rank: int
    node: str
    incarnation: int
    pid: int
    device: Usage
    max_tokens: int
    running: int
    suspended: int
    leases: int
    grant_bytes: int
    counters: _containers.ScalarMap[str, int]
    up: bool
    address: str
    weights: str
    unavailable: str
    model: str
    def __init__(self, rank: _Optional[int] = ..., node: _Optional[str] = ..., incarnation: _Optional[int] = ..., pid: _Optional[int] = ..., device: _Optional[_Union[Usage, _Mapping]] = ..., max_tokens: _Optional[int] = ..., running: _Optional[int] = ..., suspended: _Optional[int] = ..., leases: _Optional[int] = ..., grant_bytes: _Optional[int] = ..., counters: _Optional[_Mapping[str, int]] = ..., up: bool = ..., address: _Optional[str] = ..., weights: _Optional[str] = ..., unavailable: _Optional[str] = ..., model: _Optional[str] = ...) -> None: ...

class Budget(_message.Message):
    __slots__ = ("bytes", "bound_by", "terms", "explanation")
    class TermsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    BYTES_FIELD_NUMBER: _ClassVar[int]
    BOUND_BY_FIELD_NUMBER: _ClassVar[int]
    TERMS_FIELD_NUMBER: _ClassVar[int]
    EXPLANATION_FIELD_NUMBER: _ClassVar[int]
    bytes: int
    bound_by: str
    terms: _containers.ScalarMap[str, int]
    explanation: str
    def __init__(self, bytes: _Optional[int] = ..., bound_by: _Optional[str] = ..., terms: _Optional[_Mapping[str, int]] = ..., explanation: _Optional[str] = ...) -> None: ...

class NodeStatus(_message.Message):
    __slots__ = ("node", "incarnation", "pid", "host", "disk", "host_budget", "committed_bytes", "borrowed_bytes", "counters", "draining", "model_bytes")
    class CountersEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    class ModelBytesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    NODE_FIELD_NUMBER: _ClassVar[int]
    INCARNATION_FIELD_NUMBER: _ClassVar[int]
    PID_FIELD_NUMBER: _ClassVar[int]
    HOST_FIELD_NUMBER: _ClassVar[int]
    DISK_FIELD_NUMBER: _ClassVar[int]
    HOST_BUDGET_FIELD_NUMBER: _ClassVar[int]
    COMMITTED_BYTES_FIELD_NUMBER: _ClassVar[int]
    BORROWED_BYTES_FIELD_NUMBER: _ClassVar[int]
    COUNTERS_FIELD_NUMBER: _ClassVar[int]
    DRAINING_FIELD_NUMBER: _ClassVar[int]
    MODEL_BYTES_FIELD_NUMBER: _ClassVar[int]
    node: str
    incarnation: int
    pid: int
    host: Usage
    disk: Usage
    host_budget: Budget
    committed_bytes: int
    borrowed_bytes: int
    counters: _containers.ScalarMap[str, int]
    draining: bool
    model_bytes: _containers.ScalarMap[str, int]
    def __init__(self, node: _Optional[str] = ..., incarnation: _Optional[int] = ..., pid: _Optional[int] = ..., host: _Optional[_Union[Usage, _Mapping]] = ..., disk: _Optional[_Union[Usage, _Mapping]] = ..., host_budget: _Optional[_Union[Budget, _Mapping]] = ..., committed_bytes: _Optional[int] = ..., borrowed_bytes: _Optional[int] = ..., counters: _Optional[_Mapping[str, int]] = ..., draining: bool = ..., model_bytes: _Optional[_Mapping[str, int]] = ...) -> None: ...

class Waiting(_message.Message):
    __slots__ = ("request_id", "waited_s", "cause", "needed", "available", "explanation", "tenant", "model")
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    WAITED_S_FIELD_NUMBER: _ClassVar[int]
    CAUSE_FIELD_NUMBER: _ClassVar[int]
    NEEDED_FIELD_NUMBER: _ClassVar[int]
    AVAILABLE_FIELD_NUMBER: _ClassVar[int]
    EXPLANATION_FIELD_NUMBER: _ClassVar[int]
    TENANT_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    request_id: str
    waited_s: float
    cause: str
    needed: int
    available: int
    explanation: str
    tenant: str
    model: str
    def __init__(self, request_id: _Optional[str] = ..., waited_s: _Optional[float] = ..., cause: _Optional[str] = ..., needed: _Optional[int] = ..., available: _Optional[int] = ..., explanation: _Optional[str] = ..., tenant: _Optional[str] = ..., model: _Optional[str] = ...) -> None: ...

class Estimate(_message.Message):
    __slots__ = ("size_ratio", "hit_rate")
    SIZE_RATIO_FIELD_NUMBER: _ClassVar[int]
    HIT_RATE_FIELD_NUMBER: _ClassVar[int]
    size_ratio: float
    hit_rate: float
    def __init__(self, size_ratio: _Optional[float] = ..., hit_rate: _Optional[float] = ...) -> None: ...

class CacheStatus(_message.Message):
    __slots__ = ("eviction", "hit_rate", "hit_tokens", "missed_tokens", "estimates")
    class HitTokensEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    class MissedTokensEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    EVICTION_FIELD_NUMBER: _ClassVar[int]
    HIT_RATE_FIELD_NUMBER: _ClassVar[int]
    HIT_TOKENS_FIELD_NUMBER: _ClassVar[int]
    MISSED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    ESTIMATES_FIELD_NUMBER: _ClassVar[int]
    eviction: str
    hit_rate: float
    hit_tokens: _containers.ScalarMap[str, int]
    missed_tokens: _containers.ScalarMap[str, int]
    estimates: _containers.RepeatedCompositeFieldContainer[Estimate]
    def __init__(self, eviction: _Optional[str] = ..., hit_rate: _Optional[float] = ..., hit_tokens: _Optional[_Mapping[str, int]] = ..., missed_tokens: _Optional[_Mapping[str, int]] = ..., estimates: _Optional[_Iterable[_Union[Estimate, _Mapping]]] = ...) -> None: ...

class Fault(_message.Message):
    __slots__ = ("part", "name", "cause")
    PART_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    CAUSE_FIELD_NUMBER: _ClassVar[int]
    part: str
    name: str
    cause: str
    def __init__(self, part: _Optional[str] = ..., name: _Optional[str] = ..., cause: _Optional[str] = ...) -> None: ...

class ModelStatus(_message.Message):
    __slots__ = ("name", "versions", "ranks", "waiting", "host_bytes", "cache", "ages_out_in_s")
    NAME_FIELD_NUMBER: _ClassVar[int]
    VERSIONS_FIELD_NUMBER: _ClassVar[int]
    RANKS_FIELD_NUMBER: _ClassVar[int]
    WAITING_FIELD_NUMBER: _ClassVar[int]
    HOST_BYTES_FIELD_NUMBER: _ClassVar[int]
    CACHE_FIELD_NUMBER: _ClassVar[int]
    AGES_OUT_IN_S_FIELD_NUMBER: _ClassVar[int]
    name: str
    versions: _containers.RepeatedCompositeFieldContainer[Version]
    ranks: int
    waiting: int
    host_bytes: int
    cache: CacheStatus
    ages_out_in_s: float
    def __init__(self, name: _Optional[str] = ..., versions: _Optional[_Iterable[_Union[Version, _Mapping]]] = ..., ranks: _Optional[int] = ..., waiting: _Optional[int] = ..., host_bytes: _Optional[int] = ..., cache: _Optional[_Union[CacheStatus, _Mapping]] = ..., ages_out_in_s: _Optional[float] = ...) -> None: ...

class StoreStatus(_message.Message):
    __slots__ = ("url", "pages", "size_bytes", "unwritten_pages", "shares_epochs")
    URL_FIELD_NUMBER: _ClassVar[int]
    PAGES_FIELD_NUMBER: _ClassVar[int]
    SIZE_BYTES_FIELD_NUMBER: _ClassVar[int]
    UNWRITTEN_PAGES_FIELD_NUMBER: _ClassVar[int]
    SHARES_EPOCHS_FIELD_NUMBER: _ClassVar[int]
    url: str
    pages: int
    size_bytes: int
    unwritten_pages: int
    shares_epochs: bool
    def __init__(self, url: _Optional[str] = ..., pages: _Optional[int] = ..., size_bytes: _Optional[int] = ..., unwritten_pages: _Optional[int] = ..., shares_epochs: bool = ...) -> None: ...

class StatusResponse(_message.Message):
    __slots__ = ("ready", "model", "policy", "block_size", "bytes_per_token", "incarnation", "ranks", "nodes", "waiting", "stalled_s", "counters", "cache", "drained_nodes", "faults", "models", "store", "version")
    class CountersEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    READY_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    POLICY_FIELD_NUMBER: _ClassVar[int]
    BLOCK_SIZE_FIELD_NUMBER: _ClassVar[int]
    BYTES_PER_TOKEN_FIELD_NUMBER: _ClassVar[int]
    INCARNATION_FIELD_NUMBER: _ClassVar[int]
    RANKS_FIELD_NUMBER: _ClassVar[int]
    NODES_FIELD_NUMBER: _ClassVar[int]
    WAITING_FIELD_NUMBER: _ClassVar[int]
    STALLED_S_FIELD_NUMBER: _ClassVar[int]
    COUNTERS_FIELD_NUMBER: _ClassVar[int]
    CACHE_FIELD_NUMBER: _ClassVar[int]
    DRAINED_NODES_FIELD_NUMBER: _ClassVar[int]
    FAULTS_FIELD_NUMBER: _ClassVar[int]
    MODELS_FIELD_NUMBER: _ClassVar[int]
    STORE_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    ready: bool
    model: str
    policy: str
    block_size: int
    bytes_per_token: int
    incarnation: int
    ranks: _containers.RepeatedCompositeFieldContainer[RankStatus]
    nodes: _containers.RepeatedCompositeFieldContainer[NodeStatus]
    waiting: _containers.RepeatedCompositeFieldContainer[Waiting]
    stalled_s: float
    counters: _containers.ScalarMap[str, int]
    cache: CacheStatus
    drained_nodes: _containers.RepeatedScalarFieldContainer[str]
    faults: _containers.RepeatedCompositeFieldContainer[Fault]
    models: _containers.RepeatedCompositeFieldContainer[ModelStatus]
    store: StoreStatus
    version: str
    def __init__(self, ready: bool = ..., model: _Optional[str] = ..., policy: _Optional[str] = ..., block_size: _Optional[int] = ..., bytes_per_token: _Optional[int] = ..., incarnation: _Optional[int] = ..., ranks: _Optional[_Iterable[_Union[RankStatus, _Mapping]]] = ..., nodes: _Optional[_Iterable[_Union[NodeStatus, _Mapping]]] = ..., waiting: _Optional[_Iterable[_Union[Waiting, _Mapping]]] = ..., stalled_s: _Optional[float] = ..., counters: _Optional[_Mapping[str, int]] = ..., cache: _Optional[_Union[CacheStatus, _Mapping]] = ..., drained_nodes: _Optional[_Iterable[str]] = ..., faults: _Optional[_Iterable[_Union[Fault, _Mapping]]] = ..., models: _Optional[_Iterable[_Union[ModelStatus, _Mapping]]] = ..., store: _Optional[_Union[StoreStatus, _Mapping]] = ..., version: _Optional[str] = ...) -> None: ...
