"""The record of the connectors' protocol. Run this file to record an addition, or a new version."""

import json
import sys
from pathlib import Path
from typing import get_args, get_type_hints

from kvtide.core.protocol.connector import FromConnector, ToConnector
from kvtide_service.net import compatibility, wire

RECORD = Path(__file__).with_suffix(".json")


def protocol(messages=compatibility.MESSAGES):
    """By tag: who sends the message, how many fields it must have, and the name and type of each."""
    tags = {kind: tag for tag, kind in messages.items()}
    senders = {"connector": get_args(FromConnector), "host tier": get_args(ToConnector)}
    return {
        str(tag): {
            "name": kind.__name__,
            "senders": [sender for sender, kinds in senders.items() if kind in kinds],
            "required": len(kind._fields) - len(kind._field_defaults),
            "fields": [f"{name}: {wire.describe(hint, tags)}" for name, hint in get_type_hints(kind).items()],
        }
        for tag, kind in sorted(messages.items())
    }


def breaks(old, new):
    """Return the names of the old messages that the new protocol has done more than add to."""

    def extends(was, now):
        kept = now["fields"][: len(was["fields"])] == was["fields"]
        return kept and (now["senders"], now["required"]) == (was["senders"], was["required"])

    return [was["name"] for tag, was in old.items() if tag not in new or not extends(was, new[tag])]


if __name__ == "__main__":
    recorded = json.loads(RECORD.read_text()) if RECORD.exists() else {"version": 0}
    if recorded["version"] == compatibility.VERSION and (broken := breaks(recorded["messages"], protocol())):
        sys.exit(f"{', '.join(broken)} changed in a way that cuts off running engines. Undo that, or raise VERSION.")
    RECORD.write_text(json.dumps({"version": compatibility.VERSION, "messages": protocol()}, indent=1) + "\n")
