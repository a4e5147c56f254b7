"""Write docs/reference.md from the commands, the model spec and the settings.

Run: python scripts/reference.py
"""

import inspect
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, get_args

import typer
from pydantic import BaseModel
from pydantic.fields import FieldInfo

from stoker.cli.app import app
from stoker.spec.model import ModelSpec
from stoker.spec.settings import GIB, MIB, Settings

PAGE = Path(__file__).parents[1] / "docs/reference.md"
# These defaults depend on who asks.
FOLDERS = {"home": "`~/.local/share/stoker`", "cache": "`~/.cache/stoker`"}


def table(headers: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    def line(cells: Sequence[str]) -> str:
        return "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |"

    return "\n".join([line(headers), "|---" * len(headers) + "|", *map(line, rows)])


def commands(command: Any, path: str) -> Iterator[str]:
    if hasattr(command, "commands"):
        for name, member in command.commands.items():
            yield from commands(member, f"{path} {name}")
        return
    pieces = command.collect_usage_pieces(command.context_class(command))
    shown = [
        piece for piece in pieces if piece != "[OPTIONS]" or any(map(is_option, command.params))
    ]
    yield f"### {path}"
    yield f"```text\n{' '.join([path, *shown])}\n```"
    yield inspect.cleandoc(command.help)
    if command.params:
        rows = [(f"`{spelling(param)}`", param.help or "") for param in command.params]
        yield table(("Argument", "Meaning"), rows)


def is_option(param: Any) -> bool:
    return bool(param.opts[0].startswith("-"))


def spelling(param: Any) -> str:
    if not is_option(param):
        return str(param.metavar or param.name.upper())
    names = ", ".join(sorted(param.opts, key=len))
    return names if param.is_flag else f"{names} {param.metavar or param.name.upper()}"


def keys(model: type[BaseModel], prefix: str = "") -> Iterator[tuple[str, str, str]]:
    for name, field in model.model_fields.items():
        yield f"`{prefix}{name}`", default(field), field.description or ""
        for kind in (field.annotation, *get_args(field.annotation)):
            if isinstance(kind, type) and issubclass(kind, BaseModel):
                step = "." if kind is field.annotation else "[]."
                yield from keys(kind, f"{prefix}{name}{step}")


def default(field: FieldInfo) -> str:
    if field.is_required():
        return "required"
    value = field.get_default(call_default_factory=True)
    if value is None or value in ((), {}, []) or isinstance(value, BaseModel):
        return ""
    if type(value) is int and value and value % MIB == 0:
        return f"`{value // GIB}GiB`" if value % GIB == 0 else f"`{value // MIB}MiB`"
    text = str(value) if isinstance(value, str | Path) else json.dumps(value)
    return "`" + re.sub(r"^(\d+)\.0$", r"\1", text) + "`"


def render() -> str:
    settings = [
        (f"`{name}`", FOLDERS.get(name) or default(field), field.description or "")
        for name, field in Settings.model_fields.items()
    ]
    parts = [
        "# Reference",
        "`python scripts/reference.py` writes this page from the code.",
        "## Commands",
        "Commands find the server from `STOKER_HOME`, or from `STOKER_URL` and `STOKER_API_KEY`. "
        "Results go to stdout and progress to stderr. The exit code is 0 on success, 1 on failure, "
        "2 for a mistake in the command line and 130 after Ctrl-C. `stoker --install-completion` "
        "sets up the shell's completion of commands, options and model names.",
        *commands(typer.main.get_command(app), "stoker"),
        "## Model keys",
        "These stand under `models.NAME` in a config file. "
        "A model has exactly one of `source`, `command` and `urls`.",
        table(("Key", "Default", "Meaning"), keys(ModelSpec)),
        "## Settings",
        "A setting comes from a flag of `stoker serve` (`--port 9000`, or `--set NAME=VALUE` for "
        "any), else from a variable (`STOKER_PORT`), else from the config file's `server:` block.",
        table(("Setting", "Default", "Meaning"), settings),
    ]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render())
