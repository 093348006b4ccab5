"""Leaving out what a command does not need."""

import os
import sys


def hide_torch() -> None:
    """For a process that only reads a config or a tokenizer. Importing torch would double transformers' time."""
    sys.modules["torch"] = None  # type: ignore[assignment]
    os.environ["TRANSFORMERS_NO_ADVISORY_WARNINGS"] = "1"  # that torch is missing
