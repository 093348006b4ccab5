"""Command-line flags from a settings class, so that each setting is written down once."""

from collections.abc import Callable, Iterable
from inspect import Parameter, Signature, signature
from pathlib import Path
from typing import Annotated, Any, TypeVar

import typer
from pydantic.fields import FieldInfo

from kvtide_service.settings.config import Sizing
from kvtide_service.settings.quantities import Size

S = TypeVar("S", bound=Sizing)

JsonFlag = Annotated[bool, typer.Option("--json", help="Print only JSON on standard output.")]
_ConfigFlag = Annotated[Path | None, typer.Option(envvar="KVTIDE_CONFIG", help="A YAML file with these settings.")]
_METAVARS: dict[object, str] = {
    **dict.fromkeys([Size, Size | None], "SIZE"),
    **dict.fromkeys([int, int | None, float, float | None], "N"),
    Path | None: "PATH",
}


def with_settings(kind: type[S]) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Give a command a flag for each field of `kind`, and pass it the validated settings as its first argument."""

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        def run(config: Path | None, **arguments: Any) -> None:
            flags = {name: arguments.pop(name) for name in kind.model_fields}
            command(kind.load({name: value for name, value in flags.items() if value is not None}, config), **arguments)

        annotations: dict[str, Any] = {"config": _ConfigFlag}
        for name, field in kind.model_fields.items():
            metavar = _METAVARS.get(field.annotation)
            option = typer.Option(help=field.description, show_default=_shown_default(field), metavar=metavar)
            annotations[name] = Annotated[bool | None if field.annotation is bool else str | None, option]
        added = (
            Parameter(name, Parameter.KEYWORD_ONLY, default=None, annotation=hint) for name, hint in annotations.items()
        )
        return signed(run, command, added)

    return decorate


def _shown_default(field: FieldInfo) -> str | bool:
    """Return a setting's default as a user would write it, or False if it has none."""
    if field.is_required() or field.default in (None, ""):
        return False
    if isinstance(field.default, Size):
        return field.default.human_readable(decimal=field.default % 1000 == 0)
    if isinstance(field.default, bool):
        return "on" if field.default else "off"
    return str(field.default)


def with_fields(kind: Callable[..., object]) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """As `with_settings`, for a dataclass whose fields are annotated for typer."""

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        added = signature(kind).parameters

        def run(**arguments: Any) -> None:
            command(kind(**{name: arguments.pop(name) for name in added}), **arguments)

        return signed(run, command, added.values())

    return decorate


def signed(run: Callable[..., None], command: Callable[..., None], added: Iterable[Parameter]) -> Callable[..., None]:
    """Make `run` look like `command` to typer, without the first parameter and with these at the end."""
    own = list(signature(command).parameters.values())[1:]
    parameters = [parameter.replace(kind=Parameter.KEYWORD_ONLY) for parameter in (*own, *added)]
    run.__name__ = command.__name__
    run.__doc__ = command.__doc__
    run.__signature__ = Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run
