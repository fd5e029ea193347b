"""`fedfreq audit`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from fedfreq.errors import FedfreqError
from fedfreq_simulations.auditing import SETTINGS
from fedfreq_simulations.cli.shared import progress_bar, with_options


@with_options(*SETTINGS, own=True)
def audit(
    out: Annotated[Path | None, typer.Option(help="Folder for audit.json.")] = None,
    effort: Annotated[float, typer.Option(help="Multiplies the trials, and the time.")] = 1.0,
    domain_size: Annotated[
        int | None, typer.Option(help="Number of possible items; else a few sizes are tried.")
    ] = None,
    **options: Any,
) -> None:
    """Test a protocol's privacy claim on its real encoder and noise. Exit 1 if it is refuted."""
    from fedfreq_simulations.auditing import running

    with progress_bar() as progress:
        result = running.audit(
            out=out, effort=effort, domain_size=domain_size, progress=progress, **options
        )
    print(result)
    if out:
        print(f"Written: {out / running.AUDIT}")
    if result.refuted:
        raise FedfreqError("the privacy claim is refuted")
