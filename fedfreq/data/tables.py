"""Read a file or a data frame into rows of integer codes."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from fedfreq.data.columns import Columns, Locate
from fedfreq.data.files import JSON_LINES, WORKBOOKS, plain_text, read_file
from fedfreq.data.rows import Groups, Table
from fedfreq.errors import InputError

if TYPE_CHECKING:
    from fedfreq.data.cells import Cells

__all__ = ["Columns", "Groups", "Table", "read_cells", "read_table", "reading"]

_UNREAD = (".feather", ".arrow")


def read_table(
    source: object, columns: Columns | None = None, *, lenient: bool = False, ordered: bool = True
) -> Table:
    """Read a local file, a folder of Parquet parts, a data frame or a dict of columns.

    A strict reading stops at a faulty row. A ``lenient`` one, for deployed nodes, drops and
    counts it, and accepts a table with no rows: only the header and ``columns`` can stop it.
    Items that are only to be matched to a list need not be ``ordered``, which saves time.
    """
    from fedfreq.data.coding import to_table

    columns = columns or Columns()
    with reading():
        table = to_table(
            read_cells(source, columns, columns.locate, lenient), lenient, columns.by, ordered
        )
    if table.faults and not lenient:
        raise InputError(table.faults[0])
    return table


@contextmanager
def reading() -> Iterator[None]:
    """Puts Arrow's errors in one line, and gives its memory back."""
    import pyarrow as pa

    try:
        yield
    except MemoryError:
        raise
    except (pa.ArrowException, OSError) as error:
        raise InputError(f"cannot read the table: {' '.join(str(error).split())[:200]}") from None
    finally:
        pa.default_memory_pool().release_unused()


def read_cells(source: object, columns: Columns, locate: Locate, lenient: bool) -> "Cells":
    """A file's suffix says what it is, but for Parquet, which says so itself."""
    from fedfreq.data.delimited import read_delimited
    from fedfreq.data.frames import read_frame, read_json_lines, read_parquet
    from fedfreq.data.workbooks import read_workbook

    assumed = columns.assumed if lenient else []
    if not isinstance(source, str | os.PathLike):
        return read_frame(source, locate, assumed)
    if os.path.isdir(source):  # noqa: PTH112 (Path raises for a long name)
        return read_parquet(Path(source), locate)
    data, suffix = read_file(source)
    if data.startswith(b"PAR1") and (data.endswith(b"PAR1") or suffix == ".parquet"):
        return read_parquet(data, locate)
    if suffix in _UNREAD:
        raise InputError(f"{suffix} files are not read: save it as CSV or Parquet")
    if suffix in WORKBOOKS:
        return read_workbook(data, columns, locate, lenient=lenient)
    if suffix in JSON_LINES:
        faults: list[str] = []
        cells = read_json_lines(plain_text(data, faults, columns.encoding), locate, assumed)
        return replace(cells, faults=faults + cells.faults)
    return read_delimited(data, columns, locate, lenient=lenient)
