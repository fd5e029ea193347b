"""`fedfreq sweep`, `fedfreq reproduce` and `fedfreq report`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fedfreq.errors import FedfreqError, InputError
from fedfreq_simulations.cli.shared import progress_bar

if TYPE_CHECKING:
    from fedfreq_simulations.report.script import ScriptResult
    from fedfreq_simulations.studies.store import Sweep

Quick = Annotated[bool, typer.Option("--quick", help="Run the study's small form.")]
Inputs = Annotated[
    list[str] | None,
    typer.Option("--input", metavar="NAME=FILE", help="A file that the study asks for."),
]
Resume = Annotated[bool, typer.Option("--resume", help="Run only the trials that --out lacks.")]
Engine = Annotated[str, typer.Option(help="Where trials run (auto, ray, local).")]
Workers = Annotated[int | None, typer.Option(help="Most trials at once, on Ray.")]
Address = Annotated[str | None, typer.Option(help="Join this Ray cluster.")]


def sweep(
    study: Annotated[Path, typer.Argument(help="A TOML file of settings, axes and cases.")],
    out: Annotated[Path, typer.Option(help="Folder for the table and the report.")],
    quick: Quick = False,
    inputs: Inputs = None,
    resume: Resume = False,
    engine: Engine = "auto",
    workers: Workers = None,
    ray_address: Address = None,
) -> None:
    """Simulate every combination of a study's settings, and report error and cost."""
    from fedfreq_simulations.studies import sweeping

    with progress_bar() as progress:
        result = sweeping.sweep(
            study,
            out,
            quick=quick,
            inputs=_named(inputs),
            resume=resume,
            progress=progress,
            engine=engine,
            workers=workers,
            ray_address=ray_address,
        )
    print(result)
    _finish([result])


def reproduce(
    name: Annotated[str | None, typer.Argument(help="A study from --list, or all.")] = None,
    out: Annotated[Path | None, typer.Option(help="Folder for the tables and reports.")] = None,
    list_: Annotated[bool, typer.Option("--list", help="Name the studies.")] = False,
    quick: Quick = False,
    inputs: Inputs = None,
    resume: Resume = False,
    engine: Engine = "auto",
    workers: Workers = None,
    ray_address: Address = None,
) -> None:
    """Run the papers' experiments, with the published methods beside fedfreq's."""
    from fedfreq_simulations.studies import shipped

    if list_:
        print("\n".join(shipped.listing()))
        return
    if name is None or out is None:
        raise InputError("give a study's name and --out, or --list to see the names")
    with progress_bar() as progress:
        results = shipped.reproduce(
            name,
            out,
            quick=quick,
            inputs=_named(inputs),
            resume=resume,
            progress=progress,
            engine=engine,
            workers=workers,
            ray_address=ray_address,
        )
    for each, result in results.items():
        print(f"Skipped {each}, as {result}" if isinstance(result, str) else result, end="\n\n")
    _finish([result for result in results.values() if not isinstance(result, str)])


def report(
    folder: Annotated[Path, typer.Argument(help="The output folder of a run or a study.")],
) -> None:
    """Write report.html and its figures again, from what the folder holds."""
    from fedfreq_simulations.report import write_report

    print(f"Written: {write_report(folder)}")


def _named(inputs: list[str] | None) -> dict[str, str]:
    named: dict[str, str] = {}
    for entry in inputs or ():
        name, _, path = entry.partition("=")
        if not path or name in named:
            raise InputError(f"--input takes NAME=FILE, each name once, not {entry!r}")
        named[name] = path
    return named


def _finish(results: list["Sweep | ScriptResult"]) -> None:
    for result in results:
        print(f"Written: {result.folder / 'report.html'}")
    if any(getattr(result, "failures", None) for result in results):
        raise FedfreqError("some trials failed; the rest are saved, and --resume tries those again")
