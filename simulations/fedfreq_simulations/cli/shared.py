"""What commands have in common: the options, and a progress bar."""

import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import click
from typer.core import TyperCommand, TyperOption

from fedfreq.option import flag

F = TypeVar("F", bound=Callable[..., Any])
_METAVARS = {int: "INTEGER", float: "NUMBER", str: "TEXT", tuple: "LOW HIGH", list: "A,B,C"}
_USUAL = (
    "user",
    "item",
    "value",
    "value_range",
    "domain",
    "epsilon",
    "statistic",
    "by",
    "groups",
    "edges",
    "nodes",
)


def with_options(*names: str, own: bool = False) -> Callable[[F], F]:
    """Give a command's ``**options`` the named options or all, and with ``own`` the protocols'.

    They are looked up when the command is chosen, since that imports the protocols.
    """

    class Command(TyperCommand):
        def make_context(self, *args: Any, **kwargs: Any) -> click.Context:
            self.params += _parameters(names, own)
            return super().make_context(*args, **kwargs)

    def decorate(command: Any) -> Any:
        fixed = inspect.signature(command).parameters.values()
        command.__signature__ = inspect.Signature([p for p in fixed if p.kind is not p.VAR_KEYWORD])
        command.cls = Command
        return command

    return decorate


def _parameters(names: tuple[str, ...], own: bool) -> Iterator[TyperOption]:
    from fedfreq.options import COMMON, built_in_options

    known = built_in_options()
    for name in dict.fromkeys((*_USUAL, *known)):
        option = known[name]
        if (name in names or not names) if name in COMMON else own:
            yield TyperOption(
                param_decls=[name, flag(name)],
                is_flag=option.kind is bool or None,
                nargs=2 if option.kind is tuple else 1,
                metavar=_METAVARS.get(option.kind),
                help=option.help + f" ({', '.join(option.choices)})" * bool(option.choices),
                show_default=str(option.default) if option.default else False,
                rich_help_panel="Usual options" if name in _USUAL else option.group,
            )
    if own:
        text = "An option of a protocol from outside fedfreq."
        shown: dict[str, Any] = {
            "metavar": "NAME=VALUE",
            "help": text,
            "rich_help_panel": "Protocol",
        }
        yield TyperOption(param_decls=["--set"], multiple=True, **shown)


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
