"""Turns the settings models into flags, so that defaults and help have one home."""

import inspect
from collections.abc import Callable
from typing import Annotated, Any, TypeVar

import typer
from pydantic import BaseModel

_Command = TypeVar("_Command", bound=Callable[..., None])


def with_settings(*kinds: type[BaseModel]) -> Callable[[_Command], _Command]:
    """Give a command's `**settings` a flag for each field. Values arrive as typed, or None; the models parse them."""

    def decorate(command: _Command) -> _Command:
        signature = inspect.signature(command)
        own = [each for each in signature.parameters.values() if each.kind is not each.VAR_KEYWORD]
        flags = [_flag(kind, name) for kind in kinds for name in kind.model_fields]
        command.__signature__ = signature.replace(parameters=[*own, *flags])  # type: ignore[attr-defined]
        command.__annotations__.update({flag.name: flag.annotation for flag in flags})
        return command

    return decorate


def _flag(kind: type[BaseModel], name: str) -> inspect.Parameter:
    field = kind.model_fields[name]
    default = "" if field.default is None else f" Default: {field.default}."
    option = typer.Option(help=f"{field.description}{default}", metavar="VALUE", rich_help_panel=kind.__name__)
    annotation: Any = Annotated[str | None, option]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
