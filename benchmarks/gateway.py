"""What one gateway process costs, beside an engine that costs nothing.

    python benchmarks/gateway.py [latency] [chunks] [--router PATH]

With --router, which names a `vllm-router`, that is measured in the same run. CPU times are of the proxy's process, and
of the coordinator's, and they depend far less on what else the machine does than the other figures.
"""

import argparse
import asyncio
import secrets
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple

import aiohttp
import orjson
import uvloop
from peers.vllm_server import SMOLLM2, free_port
from tables import arguments_for, print_table, process_cpu_s

FULL = {"requests": 1000, "streams": 200, "chunks": 500}
TOY = {"requests": 20, "streams": 4, "chunks": 10}
KVTIDE = sys.executable, "-m", "kvtide_service"
PAUSES_MS = {"10 ms": 10, "no pause": 0}
CHAT = {"model": "free", "messages": [{"role": "user", "content": "Why does the sea have tides? Answer in a line."}]}
START_S = 120


class Way(NamedTuple):
    """One way to the engine."""

    name: str
    address: str
    pids: tuple[int, ...] = ()  # of the proxy, and of the coordinator

    def cpu_s(self):
        return list(map(process_cpu_s, self.pids))

    def cpu_us(self, before_s, count):
        """The cells for the CPU time since `before_s`, for each of `count` things."""
        cells = [f"{(now - then) / count * 1e6:,.1f}" for now, then in zip(self.cpu_s(), before_s, strict=True)]
        return cells + [""] * (2 - len(cells))


async def ask(http, way, **fields):
    body = orjson.dumps(CHAT | {"max_tokens": 1} | fields)
    async with http.post(f"{way.address}/v1/chat/completions", data=body) as response:
        answer = await response.read()
    assert answer.count(b'"choices"') == fields.get("max_tokens", 1), answer[-500:]


async def latency(http, ways, arguments):
    """One request at a time. The ways take turns, with a pause in which a lease's release is done."""
    times_ms, before_s = {way: [] for way in ways}, {way: way.cpu_s() for way in ways}
    for _ in range(arguments.requests):
        for way in ways:
            began_s = time.perf_counter()
            await ask(http, way)
            times_ms[way].append((time.perf_counter() - began_s) * 1e3)
            await asyncio.sleep(0.002)
    yield "way", "median, ms", "added, ms", "p99, ms", "proxy's CPU, µs", "coordinator's CPU, µs"
    for way, times in times_ms.items():
        median, p99 = statistics.median(times), statistics.quantiles(times, n=100)[-1]
        added = median - statistics.median(times_ms[ways[0]])
        yield way.name, f"{median:.2f}", f"{added:.2f}", f"{p99:.2f}", *way.cpu_us(before_s[way], len(times))


async def chunks(http, ways, arguments):
    """A proxy that falls behind reads several chunks at once, so a chunk costs the most when there are pauses."""
    yield "between a stream's chunks", "way", "chunks/s", "proxy's CPU, µs a chunk", "coordinator's"
    count = arguments.streams * arguments.chunks
    for name, pause_ms in PAUSES_MS.items():
        for way in ways:
            fields = {"stream": True, "max_tokens": arguments.chunks, "pause_ms": pause_ms}
            began_s, before_s = time.perf_counter(), way.cpu_s()
            await asyncio.gather(*(ask(http, way, **fields) for _ in range(arguments.streams)))
            yield name, way.name, f"{count / (time.perf_counter() - began_s):,.0f}", *way.cpu_us(before_s, count)


def start(stack, log, *command):
    process = stack.enter_context(subprocess.Popen(list(map(str, command)), stdout=log, stderr=log))
    stack.callback(process.terminate)
    return process.pid


async def answers(http, way):
    async with asyncio.timeout(START_S):
        while True:
            with suppress(aiohttp.ClientError):
                return await ask(http, way)
            await asyncio.sleep(0.2)


async def main(arguments, stack, log):
    socket, service = f"kvtide-{secrets.token_hex(6)}", f"127.0.0.1:{free_port()}"
    engine, gateway, router = (free_port() for _ in range(3))
    flags = "--engine", "none", "--socket", socket, "--listen", service, "--host-size", "64MiB"
    coordinator = start(stack, log, *KVTIDE, "serve", *flags)
    start(stack, log, sys.executable, Path(__file__).with_name("free_server.py"), socket, engine, SMOLLM2)
    pid = start(stack, log, *KVTIDE, "gateway", service, "--listen", f"127.0.0.1:{gateway}")
    ways = [
        Way("direct", f"http://127.0.0.1:{engine}"),
        Way("kvtide", f"http://127.0.0.1:{gateway}", (pid, coordinator)),
    ]
    options = {"headers": {"Content-Type": "application/json"}, "raise_for_status": True}
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), **options) as http:
        for way in ways:
            await answers(http, way)
        if arguments.router:
            flags = "--worker-urls", ways[0].address, "--policy", "cache_aware", "--log-level", "error"
            flags += "--host", "127.0.0.1", "--port", router, "--prometheus-host", "127.0.0.1"
            pid = start(stack, log, arguments.router, *flags, "--prometheus-port", free_port())
            ways.append(Way("vllm-router", f"http://127.0.0.1:{router}", (pid,)))
            await answers(http, ways[-1])
        for name in arguments.tables:
            print_table(name, [row async for row in TABLES[name](http, ways, arguments)])


TABLES = {"latency": latency, "chunks": chunks}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--router", help="the path of a vllm-router")
    with tempfile.NamedTemporaryFile() as log, ExitStack() as stack:
        try:
            uvloop.run(main(arguments_for(parser, TABLES, FULL, TOY), stack, log))
        except Exception:
            print(Path(log.name).read_text(), file=sys.stderr)
            raise
