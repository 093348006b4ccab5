"""Reading and writing the messages of Envoy's ext_proc, as the Gateway API Inference Extension uses them."""

from collections.abc import Iterable, Iterator, Mapping

import orjson

from kvtide_proto import ext_proc_pb2 as envoy
from kvtide_service.gateway.errors import ApiError

DESTINATION = "x-gateway-destination-endpoint"  # the name of a header, and of a key of the metadata
DESTINATION_NAMESPACE = "envoy.lb"
SUBSET = "x-gateway-destination-endpoint-subset"
SUBSET_NAMESPACE = "envoy.lb.subset_hint"
CHUNK_BYTES = 62_000  # some data planes take no more than 64 KB in a message
WRONG_MODES = "ext_proc's request_body_mode and response_body_mode must both be FULL_DUPLEX_STREAMED."


def check_modes(first: envoy.ProcessingRequest) -> None:
    """In any other mode the request would hang, or its lease would end with the response's headers."""
    modes = {first.protocol_config.request_body_mode, first.protocol_config.response_body_mode}
    if first.HasField("protocol_config") and modes != {envoy.FULL_DUPLEX_STREAMED}:
        raise ApiError(500, WRONG_MODES)


def headers_of(message: envoy.HttpHeaders) -> dict[str, str]:
    return {header.key: header.raw_value.decode(errors="replace") for header in message.headers.headers}


def subset_of(first: envoy.ProcessingRequest) -> list[str] | None:
    """Return the only endpoints that the request may go to, if the data plane names any."""
    hint = first.metadata_context.filter_metadata.get(SUBSET_NAMESPACE)
    if hint is None or SUBSET not in hint.fields:
        return None
    return [endpoint.string_value for endpoint in hint.fields[SUBSET].list_value.values]


def send_to(endpoint: str, headers: Mapping[str, str], removed: Iterable[str]) -> envoy.ProcessingResponse:
    """Answer a request's headers. Data planes differ in where they read the endpoint, so it is in both places."""
    mutation = _mutation({**headers, DESTINATION: endpoint}, removed)
    response = envoy.ProcessingResponse(request_headers={"response": {"header_mutation": mutation}})
    response.dynamic_metadata.update({DESTINATION_NAMESPACE: {DESTINATION: endpoint}})
    return response


def request_body(data: bytes, has_trailers: bool) -> Iterator[envoy.ProcessingResponse]:
    for start in range(0, len(data), CHUNK_BYTES):
        end = start + CHUNK_BYTES
        chunk = envoy.HttpBody(body=data[start:end], end_of_stream=end >= len(data) and not has_trailers)
        yield envoy.ProcessingResponse(request_body=_streamed(chunk))
    if has_trailers:
        yield envoy.ProcessingResponse(request_trailers=envoy.Trailers())


def passed_on(part: envoy.ProcessingRequest, headers: Mapping[str, str]) -> envoy.ProcessingResponse:
    """Let a part of the engine's response through. Its headers gain `headers`."""
    if part.HasField("response_body"):
        return envoy.ProcessingResponse(response_body=_streamed(part.response_body))
    if part.HasField("response_headers"):
        return envoy.ProcessingResponse(response_headers={"response": {"header_mutation": _mutation(headers)}})
    return envoy.ProcessingResponse(response_trailers=envoy.Trailers())


def last_chunk(data: bytes) -> envoy.ProcessingResponse:
    """End an answer that has begun with these bytes. Envoy then closes its call of the engine."""
    return envoy.ProcessingResponse(response_body=_streamed(envoy.HttpBody(body=data, end_of_stream=True)))


def answer(status: int, body: object, headers: Mapping[str, str]) -> envoy.ProcessingResponse:
    """Have Envoy answer with this JSON, and call no engine."""
    mutation = _mutation({**headers, "content-type": "application/json"})
    immediate = envoy.ImmediateResponse(status={"code": status}, headers=mutation, body=orjson.dumps(body))
    return envoy.ProcessingResponse(immediate_response=immediate)


def _streamed(chunk: envoy.HttpBody) -> envoy.PhaseResponse:
    return envoy.PhaseResponse(response={"body_mutation": {"streamed_response": chunk}})


def _mutation(headers: Mapping[str, str], removed: Iterable[str] = ()) -> envoy.HeaderMutation:
    """No header is both removed and set, since the protocol does not say which of the two comes first."""
    mutation = envoy.HeaderMutation(remove_headers=sorted(set(removed) - {name.lower() for name in headers}))
    for name, value in headers.items():
        header = envoy.HeaderValue(key=name.lower(), raw_value=value.encode())
        mutation.set_headers.add(header=header, append_action="OVERWRITE_IF_EXISTS_OR_ADD")
    return mutation
