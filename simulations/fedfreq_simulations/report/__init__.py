"""report.html: one file that works offline, for a run, a comparison or a study."""

import os
from pathlib import Path

from fedfreq.errors import InputError
from fedfreq.results.folder import COMPARISON, RUN, replacing

REPORT = "report.html"


def write_report(folder: str | os.PathLike[str]) -> Path:
    """Write the page, and its figures as PNG and PDF, from the folder's files alone."""
    home = Path(folder).expanduser()
    if (home / RUN).exists():
        from fedfreq_simulations.report.run import run_page as page
    elif (home / COMPARISON).exists():
        from fedfreq_simulations.report.comparison import comparison_page as page
    elif (home / "study.json").exists():
        from fedfreq_simulations.studies.store import read_manifest

        if "script" in read_manifest(home):
            from fedfreq_simulations.report.script import script_page as page
        else:
            from fedfreq_simulations.report.sweep import sweep_page as page
    else:
        raise InputError(f"{home} holds no run and no sweep")
    text = page(home)
    with replacing(home / REPORT) as draft:
        draft.write_text(text, "utf-8")
    return home / REPORT
