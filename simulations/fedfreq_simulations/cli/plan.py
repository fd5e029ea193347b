"""`fedfreq plan`."""

from typing import Annotated, Any

import typer

from fedfreq_simulations.cli.shared import with_options
from fedfreq_simulations.planner.options import READING, SETTINGS


@with_options(*READING, *SETTINGS, own=True)
def plan(
    sample: Annotated[
        str | None, typer.Argument(help="Data like yours: a file, or a built-in name.")
    ] = None,
    domain_size: Annotated[
        int | None, typer.Option(help="Number of possible items, if a list has them.")
    ] = None,
    zipf: Annotated[
        float | None, typer.Option(help="Without a sample: Zipf exponent, 1 unless given.")
    ] = None,
    items_per_user: Annotated[
        float | None, typer.Option(help="Without a sample: a user's mean number of items.")
    ] = None,
    values: Annotated[
        bool, typer.Option("--values", help="Without a sample: items have values.")
    ] = False,
    max_upload: Annotated[int | None, typer.Option(help="Most bytes that a node may send.")] = None,
    local: Annotated[
        bool, typer.Option("--local", help="Compare only the protocols that trust nobody.")
    ] = False,
    **options: Any,
) -> None:
    """Recommend a protocol, rounds and sizes, with their error and bytes. No node is asked."""
    from fedfreq_simulations.planner import recommending

    given: dict[str, Any] = {
        "zipf": zipf,
        "items_per_user": items_per_user,
        "values": values,
        "local": local,
    }
    print(
        recommending.plan(
            sample, domain_size=domain_size, max_upload=max_upload, **given, **options
        )
    )
