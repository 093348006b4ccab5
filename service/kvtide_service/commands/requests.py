"""`kvtide requests`, `explain` and `cancel`."""

import sys
from collections.abc import Mapping
from typing import Annotated, Any

import typer
from google.protobuf.json_format import MessageToDict

from kvtide_proto.v1 import coordinator_pb2 as pb
from kvtide_service.client.results import Cached
from kvtide_service.client.sync import Client
from kvtide_service.commands.show import (
    WAITS_FOR,
    hits,
    misses,
    out,
    plain,
    print_facts,
    print_json,
    print_unbroken,
    table,
)
from kvtide_service.limits import MAX_LISTED
from kvtide_service.settings.flags import JsonFlag

SHOWN_ROWS = 50
SHOWN_MODEL_CHARS = 40  # from its end, since the name may be a path
SHOWN_WAIT_S = 0.0005  # a shorter one would be shown as 0.000 s

RequestId = Annotated[
    str, typer.Argument(metavar="ID", help="The request's id, from its response or from `kvtide requests`.")
]
TenantFlag = Annotated[str, typer.Option(help="Only the requests of this tenant.")]


def requests(
    client: Client,
    tenant: TenantFlag = "",
    model: Annotated[str, typer.Option(help="Only the requests for this model.")] = "",
    state: Annotated[str, typer.Option(help="Only this state: waiting, running, suspended, paused or leased.")] = "",
    older_than: Annotated[float, typer.Option(min=0, help="Only requests at least this many seconds old.")] = 0,
    limit: Annotated[
        int | None, typer.Option(min=1, max=MAX_LISTED, help=f"How many to list: {SHOWN_ROWS}, or all for --json.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """List a running service's open requests and leases, the oldest first."""
    limit = limit or (MAX_LISTED if as_json else SHOWN_ROWS)
    answer = client.list_requests(tenant=tenant, model=model, state=state, min_age_s=older_than, limit=limit)
    if as_json:
        print_json([_plain_data(record) for record in answer.requests])
    elif answer.requests:
        headers = "request", "tenant", "model", "state", "rank", "age", "prompt", "cached", "generated"
        print_unbroken(table(headers, map(_row, answer.requests), (0, 1, 2, 3)))
    else:
        out.print("no open requests")
    _note_the_rest(answer, "Raise --limit, or filter them.")
    if answer.without_lease:
        _note(f"{answer.without_lease:,} more reached the engines without a lease, and cannot be listed or cancelled.")


def explain(client: Client, request_id: RequestId, tenant: TenantFlag = "", as_json: JsonFlag = False) -> None:
    """Show where a request's time went, and what it found in the cache. It may be open or recently ended."""
    answer = client.explain(request_id, tenant=tenant)
    if as_json:
        print_json([_plain_data(record) for record in answer.requests])
    else:
        for number, record in enumerate(answer.requests):
            if number:
                out.print()
            out.print(plain(record.request_id), soft_wrap=True)
            print_facts({name: text for name, text in _explanation(record).items() if text})
    _note_the_rest(answer, "To see another, give its whole id and its tenant.")


def cancel(
    client: Client,
    request_id: RequestId,
    every: Annotated[bool, typer.Option("--all", help="Take ID as a tenant, and cancel all its requests.")] = False,
    tenant: Annotated[str, typer.Option(help="The request's tenant, if several tenants use this id.")] = "",
    reason: Annotated[str, typer.Option(help="A message for the request's client.")] = "",
) -> None:
    """Cancel an open request or lease, or all that a tenant has open."""
    if every and tenant:
        raise typer.BadParameter("with --all, ID names the tenant.", param_hint="--tenant")
    if every:
        answer = client.cancel_all(request_id, reason=reason)
    else:
        answer = client.cancel(request_id, tenant=tenant, reason=reason)
    out.print(f"{answer.cancelled:,} cancelled")
    if answer.engine_leases:
        out.print(f"{answer.engine_leases:,} of them run in engines, and stop when their frontends abort them")


def _row(record: pb.RequestRecord) -> tuple[object, ...]:
    rank = record.rank if record.HasField("rank") else ""
    tokens = record.prompt_tokens, record.cached_tokens, record.generated_tokens
    model = record.model if len(record.model) <= SHOWN_MODEL_CHARS else f"...{record.model[-SHOWN_MODEL_CHARS:]}"
    return record.request_id, record.tenant, model, _state(record), rank, f"{record.elapsed_s:.1f} s", *tokens


def _state(record: pb.RequestRecord) -> str:
    detail = record.outcome or record.waits_for
    return f"{record.state} ({detail})" if detail and detail != record.state else record.state


def _explanation(record: pb.RequestRecord) -> Mapping[str, str]:
    hit_tokens = {tier: record.hit_tokens[tier] for tier in Cached._fields}
    found = record.prefix_break
    return {
        "tenant": record.tenant,
        "model": record.model,
        "session": record.session,
        "state": f"{record.kind}, {_state(record)}, after {record.elapsed_s:.3f} s",
        "because": record.cause or record.explanation,
        "rank": str(record.rank) if record.HasField("rank") else "",
        "prompt": f"{record.prompt_tokens:,} tokens" if record.prompt_tokens else "",
        "waited": _waits(record.waits_s),
        "started": f"after {record.started_s:.3f} s" if record.HasField("started_s") else "",
        "hit": hits(hit_tokens) if record.HasField("started_s") or any(hit_tokens.values()) else "",
        "missed": misses(record.missed_tokens) if record.missed_tokens else "",
        "prefix break": f"at token {found.token:,}, which cost {found.lost_tokens:,} cached tokens"
        if found.lost_tokens
        else "",
        "first token": f"after {record.first_token_s:.3f} s" if record.HasField("first_token_s") else "",
        "generated": f"{record.generated_tokens:,} of at most {record.max_new_tokens:,}"
        if record.max_new_tokens
        else "",
        "suspensions": f"{record.suspensions:,}" if record.suspensions else "",
    }


def _waits(waits_s: Mapping[str, float]) -> str:
    """Describe the waits, longest first. Each ends with its cause's name in the JSON, the metrics and the manual."""
    return ", ".join(
        f"{waited_s:.3f} s for {WAITS_FOR.get(cause, cause)} ({cause})"
        for cause, waited_s in sorted(waits_s.items(), key=lambda wait: -wait[1])
        if waited_s >= SHOWN_WAIT_S
    )


def _plain_data(record: pb.RequestRecord) -> dict[str, Any]:
    return MessageToDict(record, always_print_fields_with_no_presence=True, preserving_proto_field_name=True)


def _note_the_rest(answer: pb.RequestList, advice: str) -> None:
    if answer.total > len(answer.requests):
        _note(f"showing {len(answer.requests):,} of {answer.total:,}. {advice}")


def _note(text: str) -> None:
    print(text, file=sys.stderr)
