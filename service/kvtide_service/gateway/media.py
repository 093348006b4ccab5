"""Keeping tenants' images and other media apart in an engine's caches."""

from collections.abc import Iterator
from hashlib import sha256
from typing import Any

import orjson


def salt_media_ids(body: bytes, salt: str) -> bytes:
    """Put each content part's `uuid` under the salt. The body is as orjson writes it.

    vLLM caches media by that id alone, whatever the `cache_salt`. So a request with the id that another tenant has
    used would be answered about that tenant's image.
    """
    if not (salt and b'"uuid":' in body):
        return body
    fields = orjson.loads(body)
    for message in _objects(fields, "messages", "input", "previous_input_messages"):
        for part in _objects(message, "content", "output"):
            if part.get("uuid") is not None:
                part["uuid"] = sha256(orjson.dumps([salt, part["uuid"]])).hexdigest()
    return orjson.dumps(fields)


def _objects(parent: dict[str, Any], *names: str) -> Iterator[dict[str, Any]]:
    """Yield the objects that these fields list. The engine refuses any other shape."""
    for name in names:
        if isinstance(items := parent.get(name), list):
            yield from (item for item in items if isinstance(item, dict))
