"""`fedfreq init`, `check` and `ledger`, for a node's operator. Nothing leaves the machine."""

from pathlib import Path
from typing import Annotated, Any

import typer

from fedfreq.errors import InputError
from fedfreq_simulations.cli.shared import with_options


def init(
    name: Annotated[str, typer.Argument(help="The node's name in the roster: one word.")],
    ledger: Annotated[
        Path | None, typer.Option(help="By default fedfreq-ledger.sqlite in FLWR_HOME.")
    ] = None,
) -> None:
    """Make a node's ledger and signing key, and print its line for the roster."""
    from fedfreq.privacy.ledger import Ledger, ledger_path
    from fedfreq.privacy.roster import roster_line

    key = Ledger(ledger or ledger_path({})).initialise(name)
    print(roster_line(name, key.public_key().public_bytes_raw()))


@with_options("user", "item", "value", "count", "delimiter", "encoding", "domain", "value_range")
def check(file: Annotated[Path, typer.Argument(help="A node's table.")], **options: Any) -> None:
    """Show how a node would read a file, and how much of it is in the domain."""
    from fedfreq.data.check import describe
    from fedfreq.data.domains import read_domain
    from fedfreq.data.tables import Columns
    from fedfreq.domain import FROM_DATA
    from fedfreq.options import Options

    given = Options.of(options)
    listed = given.domain not in (None, FROM_DATA) or None
    domain = listed and read_domain(str(given.domain), given.value_range, encoding=given.encoding)
    print(describe(file, Columns.of(given), domain))


def ledger(
    file: Annotated[
        Path | None, typer.Argument(help="By default fedfreq-ledger.sqlite in FLWR_HOME.")
    ] = None,
) -> None:
    """Show what a node's users have spent, and what is left."""
    from fedfreq.privacy.budget import (
        MOST_REPEATS,
        adjacency_of,
        composed,
        counting,
        repeats,
        spent,
    )
    from fedfreq.privacy.ledger import Ledger, ledger_path
    from fedfreq.privacy.policy import Policy
    from fedfreq.results.text import aligned, printable

    path = file or ledger_path({})
    if not path.is_file():
        raise InputError(f"there is no ledger at {path}: no node has answered a query from there")
    entries = Ledger(path).entries()
    queries: dict[tuple[str, int], list[Any]] = {}
    for entry in entries:
        queries.setdefault(entry.owner, []).append(entry)
    table = [["time", "query", "what", "rounds", "epsilon", "delta", "adjacency"]]
    for (query, _), rounds in queries.items():
        cost, first = spent(rounds), rounds[0]
        noiseless = any(entry.epsilon == float("inf") for entry in rounds)
        figures = ["no noise", ""] if noiseless else [f"{cost.epsilon:.3f}", f"{cost.delta:.2g}"]
        named = [first.time, printable(query[:8]), printable(first.what), str(len(rounds))]
        table.append([*named, *figures, adjacency_of(rounds)])
    print("\n".join(aligned(table)))
    limits = (noted := Ledger(path).limits()) or Policy().limits
    counted, budget = counting(entries, limits.days), limits.total
    total = spent(counted)
    used = composed(entries, limits)
    period = f"in any {limits.days:g} days" if limits.days else "for ever"
    origin = "as set at the last query" if noted else "the default"
    print(f"Total: epsilon {total.epsilon:.3f}, delta {total.delta:.2g} ({adjacency_of(counted)})")
    print(f"Budget: epsilon {budget.epsilon:g}, delta {budget.delta:g}, {period} ({origin})")
    print(f"Used: epsilon {used:.3f}, by the tightest composition")
    left = f"Left: epsilon {max(budget.epsilon - used, 0):.3f}"
    if counted:
        more = repeats(entries, limits)
        left += f", enough for {more:,}{'+' * (more == MOST_REPEATS)} more like the last query"
    print(left)
