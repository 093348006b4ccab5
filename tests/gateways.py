"""Running `kvtide gateway` in tests, and calling it."""

import re
import ssl
import subprocess
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx2
import openai
from prometheus_client.parser import text_string_to_metric_families

from serving import KVTIDE, until


class Front:
    """A gateway, as its clients see it."""

    def __init__(self, url, ca=None):
        self.url = url
        verify = ssl.create_default_context(cafile=ca) if ca else False
        self.http = httpx2.Client(base_url=url, verify=verify, trust_env=False, timeout=120)

    @classmethod
    def in_log(cls, read_log, ca=None):
        return cls(until(lambda: re.search(r"OpenAI's API on (\S+?)/v1", read_log()), 120)[1], ca)

    def openai(self, key="none"):
        return openai.OpenAI(base_url=f"{self.url}/v1", api_key=key, max_retries=0, http_client=self.http)

    def healthy(self):
        with suppress(httpx2.TransportError):
            return self.http.get("/health").status_code == 200

    def metric(self, name, **labels):
        """The sum of the series that have these labels."""
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        samples = (sample for family in families for sample in family.samples)
        return sum(
            s.value for s in samples if s.name == f"kvtide_gateway_{name}" and labels.items() <= s.labels.items()
        )


@contextmanager
def gateway(address, *flags, **options):
    with tempfile.NamedTemporaryFile() as log:
        command = [*KVTIDE, "gateway", address, "--listen", "127.0.0.1:0", *map(str, flags)]
        with subprocess.Popen(command, stdout=log, stderr=log, **options) as process:
            try:
                front = Front.in_log(Path(log.name).read_text)
                front.process, front.read_log = process, Path(log.name).read_text
                with front.http:
                    yield front
            finally:
                process.kill()
                print(Path(log.name).read_text())
