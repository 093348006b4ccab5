"""The `kvtide` command. A subcommand that needs numpy, torch or Ray is imported only when it runs."""

import os
import sys
from typing import Annotated, Literal

import typer

from kvtide.errors import InputError, advice_for
from kvtide_service import __version__
from kvtide_service.client.errors import KVTideError
from kvtide_service.commands.generate import generate
from kvtide_service.commands.imports import hide_torch
from kvtide_service.commands.nodes import budget, drain, node
from kvtide_service.commands.remote import with_client
from kvtide_service.commands.requests import cancel, explain, requests
from kvtide_service.commands.show import plain
from kvtide_service.commands.status import status, top
from kvtide_service.logs import configure_logs
from kvtide_service.settings.config import Settings, parse_size
from kvtide_service.settings.flags import JsonFlag, with_fields, with_settings
from kvtide_service.settings.gateway import GatewaySettings, PickerSettings
from kvtide_service.settings.workloads import Planning, Simulation

app = typer.Typer(help="A distributed KV cache for LLM serving.", add_completion=False, pretty_exceptions_enable=False)
bench = typer.Typer(help="Run a benchmark on this machine.")
app.add_typer(bench, name="bench")


def _print_version(wanted: bool) -> None:
    if wanted:
        print("kvtide", __version__)
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    pass


@app.command()
@with_settings(Settings)
def serve(settings: Settings) -> None:
    """Run the service until Ctrl-C or SIGTERM. SIGHUP reloads its tokens and certificates."""
    from kvtide_service.commands.serve import serve

    serve(settings)


@app.command()
@with_fields(GatewaySettings)
def gateway(settings: GatewaySettings) -> None:
    """Serve the OpenAI API over HTTP, in front of the service at ADDRESS."""
    from kvtide_service.commands.gateway import gateway

    gateway(settings)


@app.command()
@with_fields(PickerSettings)
def picker(settings: PickerSettings) -> None:
    """Choose an engine for each request of an Envoy-based gateway, as its ext_proc endpoint picker."""
    from kvtide_service.commands.gateway import picker

    picker(settings)


@app.command()
def demo(
    engine: Annotated[
        Literal["transformers", "vllm"], typer.Option(help="The engine that runs the model.")
    ] = "transformers",
    vllm_args: Annotated[str, typer.Option(help=Settings.model_fields["vllm_args"].description)] = "",
    as_json: JsonFlag = False,
) -> None:
    """Run chats on a small model with too little KV cache, and check that the output is unchanged."""
    from kvtide_service.commands.demo import demo

    raise typer.Exit(0 if demo(engine, vllm_args, as_json=as_json) else 1)


@app.command()
@with_settings(Planning)
def plan(settings: Planning, as_json: JsonFlag = False) -> None:
    """Work out a model's KV size, and how many requests fit. Needs no GPU and no weights."""
    from kvtide_service.commands.plan import plan

    plan(settings, as_json=as_json)


@app.command()
@with_settings(Simulation)
def simulate(settings: Simulation, as_json: JsonFlag = False) -> None:
    """Simulate a workload or a trace on the real scheduler. Needs no GPU and no weights."""
    if settings.gpu and "torch" in sys.modules and sys.modules["torch"] is None:
        del sys.modules["torch"]  # undo `hide_torch`, since the estimate counts the model's weights
    from kvtide_service.commands.simulate import simulate

    simulate(settings, as_json=as_json)


app.command()(node)
for _command in status, top, requests, explain, cancel, generate, budget, drain:
    app.command()(with_client(_command))


@app.command()
def doctor(
    ranks: Annotated[
        int | None, typer.Option(min=1, help="The number of ranks on this node. The default is one for each GPU.")
    ] = None,
    host_size: Annotated[
        str | None,
        typer.Option(envvar="KVTIDE_HOST_SIZE", help="Check that a host tier of this size fits, such as 40GiB."),
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Check this machine's GPUs, memory limits, pinned memory and PCIe speed, and say what to change."""
    host_size_bytes = None if host_size is None else parse_size("--host-size", host_size)
    from kvtide_service.commands.doctor import doctor

    raise typer.Exit(0 if doctor(ranks, host_size_bytes, as_json=as_json) else 1)


@bench.command()
def transfer(
    device: Annotated[str, typer.Option(help="cpu, cuda, or auto to use CUDA if there is a GPU.")] = "auto",
    size: Annotated[str, typer.Option(help="How much KV each case copies.")] = "256MiB",  # well beyond a CPU's caches
    as_json: JsonFlag = False,
) -> None:
    """Measure KV copies to and from host memory, and compare them with one contiguous copy."""
    from kvtide_service.commands.bench import transfer

    transfer(device, parse_size("--size", size), as_json=as_json)


def main() -> None:
    configure_logs("text")
    # By default torch's threads spin for each other, and one other busy process makes a CPU rank ten times as slow.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    if sys.argv[1:2] in (["plan"], ["simulate"], ["generate"]):
        hide_torch()
    try:
        sys.exit(app(args=sys.argv[1:] or ["--help"], prog_name="kvtide", standalone_mode=False))
    except (InputError, KVTideError) as error:
        _fail(str(error), 1)
    except ModuleNotFoundError as error:
        is_gateway = sys.argv[1:2] in (["gateway"], ["picker"], ["generate"])
        _fail(advice_for(error, "kvtide-light[gateway]" if is_gateway else "kvtide"), 1)
    except typer.Abort:
        sys.exit(130)
    except Exception as error:
        if not hasattr(error, "format_message"):  # typer's usage errors, whose class has moved between versions
            raise
        _fail(error.format_message(), 2)


def _fail(message: str, code: int) -> None:
    print("kvtide:", plain(message), file=sys.stderr)
    sys.exit(code)
