"""Metrics as Prometheus reads them, written a little at a time so that a scrape holds up no request."""

import asyncio
from copy import copy

from prometheus_client import generate_latest
from prometheus_client.core import Metric
from prometheus_client.registry import Collector

SAMPLES_PER_TURN = 256  # about two milliseconds


async def exposition(collector: Collector) -> bytes:
    """A collector may yield a large family in parts, one after the other. They are written as one."""
    texts, last_name, unbroken = [], "", 0
    for family in collector.collect():
        for start in range(0, len(family.samples) or 1, SAMPLES_PER_TURN):
            part = copy(family)
            part.samples = family.samples[start : start + SAMPLES_PER_TURN]
            text = generate_latest(_OneFamily(part))
            texts.append(text.split(b"\n", 2)[2] if family.name == last_name else text)  # HELP and TYPE come once
            last_name = family.name
            unbroken += len(part.samples)
            if unbroken >= SAMPLES_PER_TURN:
                unbroken = 0
                await asyncio.sleep(0)
    return b"".join(texts)


class _OneFamily(Collector):
    def __init__(self, family: Metric) -> None:
        self._family = family

    def collect(self) -> list[Metric]:
        return [self._family]
