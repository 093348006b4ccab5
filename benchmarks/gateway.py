"""What one gateway process costs, beside an engine that costs nothing.

    python benchmarks/gateway.py [latency] [sizes] [chunks] [--router PATH]

    latency   short chats, one at a time
    sizes     a chat of the usual size, and ones with ten times the text or ten times the messages. The first turn of
              each conversation is timed apart from the later turns, which add two messages each
    chunks    many streams at once, and ten times as many, with and without pauses between a stream's chunks

With --router, which names a `vllm-router`, that is measured in the same run, with its cache-aware policy. CPU times are
those of the proxy's process and of the coordinator's. They depend less on the machine's load than the other figures.
"""

import argparse
import asyncio
import itertools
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

FULL = {"requests": 1000, "conversations": 5, "turns": 5, "streams": 100, "chunks": 500}
TOY = {"requests": 20, "conversations": 1, "turns": 1, "streams": 2, "chunks": 10}
SIZES = [(41, 800), (41, 8000), (401, 800)]  # messages, and characters in each
KVTIDE = sys.executable, "-m", "kvtide_service"
STREAMS = [(1, 20), (10, 20), (1, 0)]  # times the usual number of streams, and milliseconds between a stream's chunks
CHAT = {"model": "free", "messages": [{"role": "user", "content": "Why does the sea have tides? Answer in a line."}]}
START_S = 120


class Way(NamedTuple):
    """One way to the engine."""

    name: str
    address: str
    pids: tuple[int, ...] = ()  # of the proxy, and of the coordinator

    def cpu_s(self):
        return list(map(process_cpu_s, self.pids))

    def cpu_s_since(self, before_s):
        return [now - then for now, then in zip(self.cpu_s(), before_s, strict=True)]

    def cpu_us(self, before_s, count):
        """The cells for the CPU time since `before_s`, for each of `count` things."""
        return cpu_cells([time_s / count for time_s in self.cpu_s_since(before_s)])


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


async def sizes(http, ways, arguments):
    """The text is this repository's source. Each conversation starts elsewhere in it, so its first turn is new."""
    text = "".join(file.read_text() for file in sorted(Path(__file__).parents[1].glob("service/**/*.py")))
    starts = itertools.count(step=1009)
    yield "messages", "KiB", "way", "first turn: proxy's CPU, µs", "coordinator's", "later turn", "coordinator's"
    for count, chars in SIZES:
        for way in ways[1:]:
            first_s, later_s = [], []
            for start in itertools.islice(starts, arguments.conversations):
                messages = [
                    {"role": ("user", "assistant")[index % 2], "content": text[start + index * chars :][:chars]}
                    for index in range(count + 2 * arguments.turns)
                ]
                for turn in range(arguments.turns + 1):
                    before_s = way.cpu_s()
                    await ask(http, way, messages=messages[: count + 2 * turn])
                    await asyncio.sleep(0.01)  # for the lease's release
                    (later_s if turn else first_s).append(way.cpu_s_since(before_s))
            yield count, count * chars // 1024, way.name, *median_us(first_s), *median_us(later_s)


def median_us(samples_s):
    return cpu_cells([statistics.median(times_s) for times_s in zip(*samples_s, strict=True)])


def cpu_cells(times_s):
    """Return the cells for the proxy and for the coordinator, which not every way has."""
    return [f"{time_s * 1e6:,.1f}" for time_s in times_s] + [""] * (2 - len(times_s))


async def chunks(http, ways, arguments):
    """A proxy that falls behind reads several chunks at once, so a chunk costs the most when there are pauses."""
    yield "streams", "between chunks", "way", "chunks/s", "proxy's CPU, µs a chunk", "coordinator's"
    for scale, pause_ms in STREAMS:
        streams = scale * arguments.streams
        count = streams * arguments.chunks
        for way in ways:
            fields = {"stream": True, "max_tokens": arguments.chunks, "pause_ms": pause_ms}
            began_s, before_s = time.perf_counter(), way.cpu_s()
            await asyncio.gather(*(ask(http, way, **fields) for _ in range(streams)))
            rate = count / (time.perf_counter() - began_s)
            yield streams, f"{pause_ms} ms", way.name, f"{rate:,.0f}", *way.cpu_us(before_s, count)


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


TABLES = {"latency": latency, "sizes": sizes, "chunks": chunks}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--router", help="the path of a vllm-router")
    with tempfile.NamedTemporaryFile() as log, ExitStack() as stack:
        try:
            uvloop.run(main(arguments_for(parser, TABLES, FULL, TOY), stack, log))
        except Exception:
            print(Path(log.name).read_text(), file=sys.stderr)
            raise
