"""The `fedfreq` command. Commands import their work when called, which keeps `--help` quick."""

import atexit
import gc
import io
import signal
import sys
from pathlib import Path

import click
import typer

from fedfreq.errors import FedfreqError, InputError
from fedfreq_simulations.cli import audit, node, plan, query, studies, supernode

_INTERRUPTED = 130  # what Typer makes of Ctrl-C
_YOUNG_OBJECTS = 100_000  # between two passes of the garbage collector

app = typer.Typer(
    help="Private federated frequency and key-value estimation on Flower.",
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (
    query.run,
    query.decode,
    query.compare,
    plan.plan,
    studies.sweep,
    studies.reproduce,
    studies.report,
    audit.audit,
    node.init,
    supernode.supernode,
    node.check,
    node.ledger,
):
    app.command(cls=getattr(command, "cls", None))(command)


def main() -> None:
    """Exit 2 for bad input, 1 for a run that failed and 130 when interrupted, with one line."""
    # Imports make 300,000 lasting objects. Scanning them often, and at exit, takes half a second.
    gc.set_threshold(_YOUNG_OBJECTS)
    atexit.register(gc.freeze)
    sys.path.append(str(Path.cwd()))  # for a protocol or an estimator in a file here
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if isinstance(sys.stdout, io.TextIOWrapper):  # an item in any script, on any terminal
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        status = app(sys.argv[1:] or ["--help"], "fedfreq", standalone_mode=False)
        if status == _INTERRUPTED:
            _fail("interrupted. A run or a sweep that has an --out goes on with --resume", status)
        sys.exit(status)
    except click.ClickException as error:
        _fail(error.format_message(), 2)
    except FedfreqError as error:
        _fail(str(error), 2 if isinstance(error, InputError) else 1)
    except OSError as error:
        _fail(str(error), 1)
    except MemoryError:
        _fail("out of memory: use fewer users, items or cells, or a larger machine", 1)


def _fail(message: str, status: int) -> None:
    print("Error:", " ".join(message.splitlines()), file=sys.stderr)
    sys.exit(status)
