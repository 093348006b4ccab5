"""A request changes state only through the methods in request_state.py."""

import ast
from dataclasses import fields
from pathlib import Path

import kvtide_service
from kvtide.core.coordinator import request_state

FIELDS = {field.name for field in fields(request_state.RequestState)}


def writes(source):
    """The lines that assign to a field of an `entry`, other than to the queue's notes under `scheduling`."""
    attributes = (node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Attribute))
    for node in (node for node in attributes if isinstance(node.ctx, ast.Store)):
        *_, path = ast.unparse(node).partition("entry.")
        if path.split(".")[0] in FIELDS and not path.startswith("scheduling."):
            yield node.lineno


def test_no_other_file_assigns_to_a_requests_fields():
    assert list(writes("entry.rank, notice.entry.hit.host_tokens = 1, 2\nentry.scheduling.turn = 3")) == [1, 1]
    folders = Path(request_state.__file__).parent, Path(kvtide_service.__file__).parent / "coordinator"
    files = [path for folder in folders for path in folder.rglob("*.py")]
    assert files and not [(path.name, line) for path in files for line in writes(path.read_text())]
