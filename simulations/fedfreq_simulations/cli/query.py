"""`fedfreq run`, `fedfreq decode` and `fedfreq compare`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from fedfreq_simulations.cli.shared import progress_bar, with_options


@with_options(own=True)
def run(
    data: Annotated[str, typer.Argument()],
    out: Annotated[Path, typer.Option(help="Folder for the results.")],
    **options: Any,
) -> None:
    """Estimate frequencies, means, totals or distributions privately, on simulated Flower nodes.

    DATA is a CSV, Parquet, Excel or JSON Lines file, or names, gaussian, power-law or linear.
    """
    from fedfreq.options import built_in_options

    for name, option in built_in_options().items():  # a typo should not wait for other imports
        option.checked(name, options.get(name) or None)
    from fedfreq_simulations import running

    with progress_bar() as progress:
        result = running.run(data, out, progress=progress, **options)
    _show(result, out)


def decode(
    folder: Annotated[Path, typer.Argument(help="The output folder of a run.")],
    estimator: Annotated[str | None, typer.Option(help="By default the run's own.")] = None,
    round: Annotated[int | None, typer.Option(help="Read this round's users alone.")] = None,
    out: Annotated[Path | None, typer.Option(help="A new folder for the results.")] = None,
) -> None:
    """Read a run's saved sums again. This asks no node and spends no privacy."""
    import fedfreq_strategies

    _show(fedfreq_strategies.decode(folder, estimator=estimator, round=round, out=out), out)


def compare(
    old: Annotated[Path, typer.Argument(help="The output folder of the earlier run.")],
    new: Annotated[Path, typer.Argument(help="The output folder of the later run.")],
    out: Annotated[Path | None, typer.Option(help="A new folder for the changes.")] = None,
) -> None:
    """Give each item's change between two runs, with its interval. This spends no privacy."""
    from fedfreq_simulations import comparing

    _show(comparing.compare(old, new, out), out)


def _show(result: object, out: Path | None) -> None:
    print(result)
    if out:
        from fedfreq_simulations.report import write_report

        write_report(out)
        print(f"Written: {out}")
