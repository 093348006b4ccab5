"""The `kvtide` command."""

import logging
import sys
from typing import Annotated

import typer

from kvtide.errors import InputError
from kvtide_service.client.errors import KVTideError
from kvtide_service.config import Settings, parse_size
from kvtide_service.flags import JsonFlag, with_settings
from kvtide_service.workloads import Planning, Simulation

app = typer.Typer(help="A distributed KV cache for LLM serving.", add_completion=False, pretty_exceptions_enable=False)
bench = typer.Typer(help="Measure this machine.")
app.add_typer(bench, name="bench")


@app.command()
@with_settings(Settings)
def serve(settings: Settings) -> None:
    """Serve a model over gRPC until Ctrl-C or SIGTERM."""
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
def status(address: Annotated[str, typer.Argument()] = "127.0.0.1:50051", as_json: JsonFlag = False) -> None:
    """Show a running service's ranks, tiers and queue."""
    from kvtide_service.commands.status import status

    status(address, as_json=as_json)


@bench.command()
def transfer(
    device: Annotated[str, typer.Option(help="cpu, cuda, or cuda if there is one.")] = "auto",
    size: Annotated[str, typer.Option(help="The bytes that each case moves.")] = "256MiB",
    as_json: JsonFlag = False,
) -> None:
    """Time the mover beside one contiguous copy."""
    from kvtide_service.commands.bench import transfer

    transfer(device, parse_size("--size", size), as_json=as_json)


def main() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%H:%M:%S"))
    for name in ("kvtide", "kvtide_service"):
        logging.getLogger(name).addHandler(handler)
        logging.getLogger(name).setLevel(logging.INFO)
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


def _fail(message: str, code: int) -> None:
    print("kvtide:", *message.split(), file=sys.stderr)
    sys.exit(code)
