"""The output folder: one run at a time, no earlier result overwritten, every file atomic."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from fedfreq.errors import InputError

RUN = "run.json"
ESTIMATES = "estimates.parquet"
SPREADSHEET = "estimates.csv"
TRUTH = "truth.parquet"
SIMULATION = "simulation.json"
SAVED_QUERY = "rounds/query.json"
FURTHER = ("quantiles", "histogram")  # tables that some statistics add, as NAME.parquet
CHANGES, COMPARISON = "changes.parquet", "comparison.json"
QUANTILE_CHANGES = f"quantile_{CHANGES}"
FORMAT = 2


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a path to write; it takes the place of ``path`` once it is whole and on disk."""
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        yield draft
        with draft.open("rb+") as file:
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    with replacing(path) as draft:
        draft.write_text(json.dumps(content, indent=2, allow_nan=False) + "\n", "utf-8")


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Make the folder and keep other runs out of it. The lock dies with its process."""
    with ExitStack() as stack:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            stack.enter_context(FileLock(folder / ".lock", timeout=0))
        except Timeout:
            raise InputError(f"another run is writing to {folder}") from None
        except OSError as error:
            raise InputError(f"cannot write to {folder}: {error.strerror}") from error
        yield


@contextmanager
def claimed(out: str | os.PathLike[str] | None, resume: bool = False) -> Iterator[Path | None]:
    """Take ``out`` for a run. Its run.json says `running`, and `failed` if the block raises."""
    if out is None:
        if resume:
            raise InputError("--resume needs the --out folder of the run")
        yield None
        return
    folder = Path(out).expanduser()
    with locked(folder):
        saved = (folder / SAVED_QUERY).exists()
        finished = _status(folder) not in (None, *_UNFINISHED)
        held = any((folder / name).exists() for name in _RESULTS)
        if (saved or finished or held) and not (resume and saved):
            mend = "give --resume to go on with it, or" if saved else "give"
            raise InputError(f"{folder} holds an earlier run: {mend} another --out")

        def mark(status: str, **more: str) -> None:
            if not finished:
                write_json(folder / RUN, {"format": FORMAT, "status": status, **more})

        mark("running")
        try:
            yield folder
        except (KeyboardInterrupt, SystemExit):
            mark("interrupted")
            raise
        except BaseException as error:
            mark("failed", error=str(error))
            raise


_RESULTS = (ESTIMATES, SPREADSHEET, TRUTH, CHANGES, "report.html", "study.json")
_UNFINISHED = ("running", "interrupted", "failed")


def _status(folder: Path) -> str | None:
    """None without a run.json. One that is not ours counts as a result, and is kept."""
    try:
        return str(json.loads((folder / RUN).read_bytes())["status"])
    except FileNotFoundError:
        return None
    except (OSError, ValueError, KeyError, TypeError):
        return "unknown"
