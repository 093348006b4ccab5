"""Checking the URL of --store. No message quotes it, since a mistaken one may have credentials in it."""

import re
from urllib.parse import unquote

BUCKET_URL = re.compile(r"(s3|gs|az)://[A-Za-z0-9][\w.-]*(/[\w.=+,-]+)*", re.ASCII)
FOLDER_URL = re.compile(r"file://(localhost)?/[^?#\x00-\x1f]*")
EXAMPLES = "s3://BUCKET/PREFIX, gs://BUCKET/PREFIX, az://CONTAINER/PREFIX or file:///FOLDER"


def check_store_url(url: str) -> None:
    """Raise ValueError unless this is the URL of a bucket or a folder."""
    if FOLDER_URL.fullmatch(url) and "\x00" not in unquote(url):
        return
    if BUCKET_URL.fullmatch(url.rstrip("/")) and {".", ".."}.isdisjoint(url.split("/")):
        return
    if "@" in url or "?" in url:
        raise ValueError(
            "--store takes no credentials or options in its URL, where they would be seen. "
            "Set them in the AWS_*, GOOGLE_* or AZURE_* variables."
        )
    raise ValueError(f"--store should be {EXAMPLES}. A prefix may have letters, digits and /._-=+,")
