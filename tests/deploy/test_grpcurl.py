"""The service as a client that knows nothing of kvtide sees it."""

import json
import os
import subprocess

import pytest

from serving import Secrets, answer, serve_checking

pytestmark = pytest.mark.deploy


def test_grpcurl_lists_the_service_and_generates_with_tls_and_a_token(tmp_path):
    secrets = Secrets(tmp_path)

    def grpcurl(*arguments, tenant="ann", data="{}"):
        header = ["-expand-headers", "-H", "authorization: Bearer ${KVTIDE_TOKEN}"] if tenant else []
        command = ["grpcurl", "-cacert", secrets.ca, *header, "-d", data, served.address, *arguments]
        env = os.environ | {"KVTIDE_TOKEN": secrets.tokens.get(tenant, "")}
        return subprocess.run(command, capture_output=True, text=True, timeout=60, env=env)

    with serve_checking("--device-tokens", 256, *secrets.flags, client=secrets.access("operator")) as served:
        assert "kvtide.v1.Coordinator" in grpcurl("list").stdout.split()
        request = json.dumps({"prompt": {"token_ids": [1, 2, 3]}, "max_new_tokens": 8})
        printed = grpcurl("kvtide.v1.Coordinator/Generate", data=request).stdout
        events = json.loads("[" + printed.replace("}\n{", "},{") + "]")
        assert [token for event in events for token in event.get("token_ids", [])] == answer([1, 2, 3], 8)
        assert "SERVING" in grpcurl("grpc.health.v1.Health/Check").stdout
        assert "Unauthenticated" in grpcurl("list", tenant=None).stderr
        assert "PermissionDenied" in grpcurl("kvtide.v1.Coordinator/Status").stderr
        assert json.loads(grpcurl("kvtide.v1.Coordinator/Status", tenant="operator").stdout)["ready"]
