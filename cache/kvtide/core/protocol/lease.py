"""How a lease is matched to the requests that an engine behind a connector makes of it.

A frontend puts the lease's token into the request's id. The engine adds prefixes and suffixes of its own, such as in
`1_cmpl-TOKEN-0-9f3a12bc` for the second choice of the first prompt, so the token is searched for.
"""

import re

from kvtide.core.pages.keys import digest

LEASE_TOKEN_PREFIX = "kvt"  # and then 24 hex digits
LEASE_TOKEN = re.compile(LEASE_TOKEN_PREFIX + "[0-9a-f]{24}")
NO_TAG = 0


def lease_tag(request_id: str, salt: str) -> int:
    """Return the number that a lease and its requests have in common, or NO_TAG if the id has no token.

    A token shows up in logs and responses. The tag also covers the salt, so that another tenant's request with that
    token is neither taken for the lease's nor charged to it.
    """
    if not (token := LEASE_TOKEN.search(request_id)):
        return NO_TAG
    return int.from_bytes(digest(token[0].encode(), salt.encode(errors="surrogatepass"))[:7])
