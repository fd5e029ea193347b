"""What commands have in common: the options, and a progress bar."""

import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import fields
from typing import Any, TypeVar

import typer

from fedfreq.options import Options, flag

F = TypeVar("F", bound=Callable[..., Any])


def with_options(*names: str) -> Callable[[F], F]:
    """Give a command's ``**options`` the named options, or all of them."""

    def decorate(command: F) -> F:
        own = inspect.signature(command).parameters.values()
        parameters = [p for p in own if p.kind is not p.VAR_KEYWORD]
        for option in fields(Options):
            if names and option.name not in names:
                continue
            rules = option.metadata
            described = typer.Option(
                option.default,
                flag(option.name),
                help=rules["help"] + (f" ({', '.join(rules['choices'])})" * bool(rules["choices"])),
                rich_help_panel=rules["group"],
                show_default=option.default not in (None, False),
            )
            kind = tuple[float, float] if rules["kind"] is tuple else rules["kind"]
            parameters.append(
                inspect.Parameter(
                    option.name, inspect.Parameter.KEYWORD_ONLY, default=described, annotation=kind
                )
            )
        command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        command.__annotations__ = {p.name: p.annotation for p in parameters}
        return command

    return decorate


@contextmanager
def progress_bar() -> Iterator[Callable[[str, float], None]]:
    """Yield a function of (what is under way, share done). Off a terminal it prints lines."""
    if not sys.stderr.isatty():
        shown = [""]

        def line(doing: str, done: float) -> None:
            if doing != shown[0] and done:
                print(f"{done:4.0%} {doing}", file=sys.stderr)
                shown[0] = doing

        yield line
        return
    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task("starting", total=1)
        yield lambda doing, done: bar.update(task, description=doing, completed=done)
