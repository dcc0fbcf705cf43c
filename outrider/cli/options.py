"""The commands' shared options. Each field of a pydantic model becomes a flag, so that it is declared once."""

import functools
import inspect
import json
import typing
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from pydantic import BaseModel
from pydantic.fields import FieldInfo

from outrider.config import Config
from outrider.errors import ConfigError

if TYPE_CHECKING:
    from outrider.client.handle import Handle

Command = Callable[..., None]


@dataclass(frozen=True)
class Service:
    """One to start from a config or, without a config, one that is running under a name."""

    config: Config | None
    name: str | None
    address: str | None

    def open(self) -> "Handle":
        from outrider.llm import LLM, connect

        if self.config:
            return LLM(self.config)
        assert self.name
        return connect(self.name, self.address)


def json_object(text: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except ValueError as error:
        raise typer.BadParameter(f"not JSON: {error}") from None
    if not isinstance(value, dict):
        raise typer.BadParameter("not a JSON object")
    return value


def _flag(name: str, field: FieldInfo, panel: str) -> inspect.Parameter:
    """Values stay text, for the model to check and convert."""
    kinds = [field.annotation, *typing.get_args(field.annotation)]
    origins = [typing.get_origin(kind) or kind for kind in kinds]
    literals = [kind for kind in kinds if typing.get_origin(kind) is typing.Literal]
    choices = [choice for literal in literals for choice in typing.get_args(literal)]
    value_type: Any = list[str] if list in origins else bool if bool in origins else str
    settings: dict[str, Any] = {"metavar": "TEXT" if choices or str in origins or list in origins else "N"}
    if dict in origins or any(inspect.isclass(origin) and issubclass(origin, BaseModel) for origin in origins):
        settings = {"parser": json_object, "metavar": "JSON"}
    elif value_type is bool:  # in one table with the others, its --no- form would get every name cut short
        settings, panel = {}, f"{panel} (on or off)"
    description = (field.description or "") + (f" One of {', '.join(choices)}." if choices else "")
    option = typer.Option(help=description, rich_help_panel=panel, **settings)
    return _keyword(name, Annotated[value_type | None, option])


def _keyword(name: str, annotation: Any) -> inspect.Parameter:
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)


def _expand(command: Command, name: str, flags: list[inspect.Parameter], build: Callable[..., Any]) -> Command:
    """Replaces the command's parameter `name` by `flags`, whose given values `build` turns into its argument."""

    @functools.wraps(command)
    def run(**values: Any) -> None:
        given = {flag.name: value for flag in flags if (value := values.pop(flag.name)) is not None}
        command(**values, **{name: build(**given)})

    kept = [parameter for parameter in inspect.signature(command).parameters.values() if parameter.name != name]
    parameters = [parameter.replace(kind=inspect.Parameter.KEYWORD_ONLY) for parameter in [*flags, *kept]]
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run


def with_fields(name: str, model: type[BaseModel], panel: str) -> Callable[[Command], Command]:
    """The command's parameter `name` gets a dict of the fields that were given."""
    flags = [_flag(field_name, field, panel) for field_name, field in model.model_fields.items()]
    return lambda command: _expand(command, name, flags, dict)


def with_config(command: Command) -> Command:
    """The command's parameter `config` gets a `Config`, from a MODEL argument, a file and flags."""
    return _expand(command, "config", _config_flags(model_is_optional=False), _build_config)


def with_service(command: Command) -> Command:
    """The command's parameter `service` gets a `Service`: a config, or just the name of a running one."""
    return _expand(command, "service", _config_flags(model_is_optional=True), build_service)


def with_model_options(command: Command) -> Command:
    """The command's parameter `model_options` gets the arguments for `build_service`, which may be none."""
    return _expand(command, "model_options", _config_flags(model_is_optional=True), dict)


def _config_flags(model_is_optional: bool) -> list[inspect.Parameter]:
    model = _keyword("model", Annotated[str | None, typer.Argument(help=Config.model_fields["model"].description)])
    draft = typer.Option(help="A draft model.", metavar="MODEL", rich_help_panel="Model")
    config_file = typer.Option("--config", help="A YAML file of these options.", rich_help_panel="Model")
    return [
        model if model_is_optional else model.replace(default=inspect.Parameter.empty),
        _keyword("draft", Annotated[str | None, draft]),
        _keyword("config_file", Annotated[Path | None, config_file]),
        *(_flag(name, field, "Model") for name, field in Config.model_fields.items() if name != "model"),
    ]


def build_service(**options: Any) -> Service:
    if "model" in options or "config_file" in options:
        config = _build_config(**options)
        return Service(config, config.name, config.address)
    if not options.get("name") or options.keys() - {"name", "address"}:
        raise ConfigError("give MODEL or --config, or else the --name of a running service and no model options")
    return Service(None, options["name"], options.get("address"))


def _build_config(draft: str | None = None, config_file: Path | None = None, **options: Any) -> Config:
    if draft:
        options["speculative_config"] = options.get("speculative_config", {}) | {"model": draft}
    return Config.from_yaml(config_file, **options) if config_file else Config.of(**options)
