"""The `kvtide` command."""

import os
import sys
from typing import Annotated

import typer

from kvtide.errors import InputError
from kvtide_service.client.errors import KVTideError
from kvtide_service.client.sync import Client
from kvtide_service.commands.remote import with_client
from kvtide_service.commands.show import plain
from kvtide_service.logs import configure_logs
from kvtide_service.settings.config import Settings, parse_size
from kvtide_service.settings.flags import JsonFlag, with_settings
from kvtide_service.settings.workloads import Planning, Simulation

app = typer.Typer(help="A distributed KV cache for LLM serving.", add_completion=False, pretty_exceptions_enable=False)
bench = typer.Typer(help="Measure this machine.")
app.add_typer(bench, name="bench")


@app.command()
@with_settings(Settings)
def serve(settings: Settings) -> None:
    """Serve a model over gRPC until Ctrl-C, SIGTERM or SIGHUP."""
    from kvtide_service.commands.serve import serve

    serve(settings)


@app.command()
def demo(as_json: JsonFlag = False) -> None:
    """Hold conversations with a small model on pools that are too small, and check every token."""
    from kvtide_service.commands.demo import demo

    raise typer.Exit(0 if demo(as_json=as_json) else 1)


@app.command()
@with_settings(Planning)
def plan(settings: Planning, as_json: JsonFlag = False) -> None:
    """Size a model's cache, with no GPU and no weights."""
    from kvtide_service.commands.plan import plan

    plan(settings, as_json=as_json)


@app.command()
@with_settings(Simulation)
def simulate(settings: Simulation, as_json: JsonFlag = False) -> None:
    """Run a workload or a trace through the real scheduler, in virtual time."""
    from kvtide_service.commands.simulate import simulate

    simulate(settings, as_json=as_json)


@app.command()
@with_client
def status(client: Client, as_json: JsonFlag = False) -> None:
    """Show a running service's ranks, tiers and queue."""
    from kvtide_service.commands.status import status

    status(client, as_json=as_json)


@app.command()
@with_client
def top(client: Client, interval: Annotated[float, typer.Option(help="Seconds between frames.")] = 1) -> None:
    """Watch a running service's ranks, tiers and queue, until Ctrl-C."""
    from kvtide_service.commands.top import top

    top(client, interval)


@app.command()
@with_client
def generate(
    client: Client,
    prompt: Annotated[str, typer.Argument(help="Text, or - for standard input.")],
    max_new_tokens: Annotated[int | None, typer.Option(help="By default 256, or what the context has left.")] = None,
    temperature: Annotated[float, typer.Option(help="0 is greedy.")] = 0,
    seed: int | None = None,
    raw: Annotated[bool, typer.Option("--raw", help="Continue the text, with no chat template.")] = False,
    tokenizer: Annotated[str | None, typer.Option(help="By default that of the service's model.")] = None,
) -> None:
    """Stream a running service's answer to a prompt."""
    from kvtide_service.commands.generate import generate

    generate(client, prompt, tokenizer, max_new_tokens, raw=raw, temperature=temperature, seed=seed)


@app.command()
@with_client
def budget(
    client: Client,
    size: Annotated[str, typer.Argument(help="For each node, such as 40GiB.")],
    node: Annotated[str, typer.Option(help="Only for the node whose id begins so.")] = "",
) -> None:
    """Change a running service's host budget."""
    from kvtide_service.commands.budget import budget

    budget(client, parse_size("the budget", size), node)


@app.command()
@with_client
def drain(
    client: Client,
    node: Annotated[str, typer.Argument(help="The start of its id, as `kvtide status` shows it.")],
    undo: Annotated[bool, typer.Option("--undo", help="Give the node ranks again.")] = False,
) -> None:
    """Move a running service's requests off a node, and stop its ranks."""
    from kvtide_service.commands.drain import drain

    drain(client, node, undo=undo)


@app.command()
def doctor(
    ranks: Annotated[int | None, typer.Option(min=1, help="On this node. By default one for each GPU.")] = None,
    host_size: Annotated[str | None, typer.Option(envvar="KVTIDE_HOST_SIZE", help="The tier that you want.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Check this machine's GPUs, pinning, memory limits and link, and say what to change."""
    host_size_bytes = None if host_size is None else parse_size("--host-size", host_size)
    from kvtide_service.commands.doctor import doctor

    raise typer.Exit(0 if doctor(ranks, host_size_bytes, as_json=as_json) else 1)


@bench.command()
def transfer(
    device: Annotated[str, typer.Option(help="cpu, cuda, or cuda if there is one.")] = "auto",
    size: Annotated[str, typer.Option(help="The bytes that each case moves.")] = "256MiB",  # well beyond a CPU's caches
    as_json: JsonFlag = False,
) -> None:
    """Time the mover beside one contiguous copy."""
    from kvtide_service.commands.bench import transfer

    transfer(device, parse_size("--size", size), as_json=as_json)


def main() -> None:
    configure_logs("text")
    # By default torch's threads spin for each other, and one other busy process makes a CPU rank ten times as slow.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    if sys.argv[1:2] in (["plan"], ["simulate"]):
        hide_torch()
    try:
        sys.exit(app(args=sys.argv[1:] or ["--help"], prog_name="kvtide", standalone_mode=False))
    except (InputError, KVTideError) as error:
        _fail(str(error), 1)
    except typer.Abort:
        sys.exit(130)
    except Exception as error:
        if not hasattr(error, "format_message"):  # typer's usage errors, whose class has moved between versions
            raise
        _fail(error.format_message(), 2)


def hide_torch() -> None:
    """For a process that only reads a config. transformers would import torch for that, which doubles its time."""
    sys.modules["torch"] = None  # type: ignore[assignment]
    os.environ["TRANSFORMERS_NO_ADVISORY_WARNINGS"] = "1"  # that torch is missing


def _fail(message: str, code: int) -> None:
    print("kvtide:", plain(message), file=sys.stderr)
    sys.exit(code)
