"""`fedfreq check` and `fedfreq ledger`, for a node's operator. Nothing leaves the machine."""

from pathlib import Path
from typing import Annotated, Any

import typer

from fedfreq.errors import InputError
from fedfreq_simulations.cli.shared import with_options


@with_options("user", "item", "value", "count", "delimiter", "domain", "value_range")
def check(file: Annotated[Path, typer.Argument(help="A node's table.")], **options: Any) -> None:
    """Show how a node would read a file, and how much of it is in the domain."""
    from fedfreq.data.check import describe
    from fedfreq.data.domains import read_domain
    from fedfreq.data.tables import Columns
    from fedfreq.options import Options

    given = Options.of(options)
    domain = read_domain(given.domain, given.value_range) if given.domain else None
    print(describe(file, Columns.of(given), domain))


def ledger(
    file: Annotated[
        Path | None, typer.Argument(help="By default fedfreq-ledger.sqlite in FLWR_HOME.")
    ] = None,
) -> None:
    """Show what a node's users have spent."""
    from fedfreq.privacy.ledger import Ledger, adjacency_of, ledger_path, spent
    from fedfreq.results.text import aligned, printable

    path = file or ledger_path({})
    if not path.is_file():
        raise InputError(f"there is no ledger at {path}: no node has answered a query from there")
    entries = Ledger(path).entries()
    queries: dict[tuple[str, int], list[Any]] = {}
    for entry in entries:
        queries.setdefault((entry.query, entry.pseudonym), []).append(entry)
    table = [["time", "query", "what", "rounds", "epsilon", "delta", "adjacency"]]
    for (query, _), rounds in queries.items():
        cost, first = spent(rounds), rounds[0]
        noiseless = any(entry.epsilon == float("inf") for entry in rounds)
        figures = ["no noise", ""] if noiseless else [f"{cost.epsilon:.3f}", f"{cost.delta:.2g}"]
        named = [first.time, printable(query[:8]), printable(first.what), str(len(rounds))]
        table.append([*named, *figures, adjacency_of(rounds)])
    total = spent(entries)
    print("\n".join(aligned(table)))
    print(f"Total: epsilon {total.epsilon:.3f}, delta {total.delta:.2g} ({adjacency_of(entries)})")
