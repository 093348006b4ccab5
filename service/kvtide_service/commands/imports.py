"""Leaving out what a command does not need."""

import os
import sys


def hide_torch() -> None:
    """Make torch unimportable, in a process that only reads a config or a tokenizer. That halves its start-up."""
    sys.modules["torch"] = None  # type: ignore[assignment]
    os.environ["TRANSFORMERS_NO_ADVISORY_WARNINGS"] = "1"  # that torch is missing
