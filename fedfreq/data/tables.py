"""Read a file or a data frame into rows of integer codes."""

from os import PathLike
from typing import TYPE_CHECKING

from fedfreq.data.columns import Columns
from fedfreq.data.files import read_bytes
from fedfreq.data.rows import Groups, Table
from fedfreq.errors import InputError

if TYPE_CHECKING:
    from fedfreq.data.cells import Cells

__all__ = ["Columns", "Groups", "Table", "read_table"]


def read_table(source: object, columns: Columns | None = None, *, lenient: bool = False) -> Table:
    """Read a local file (delimited text or Parquet, gzip too), a data frame or a dict of columns.

    A strict reading stops at a faulty row. A ``lenient`` one, for deployed nodes, drops and
    counts it, and accepts a table with no rows: only the header and ``columns`` can stop it.
    """
    import pyarrow as pa

    from fedfreq.data.coding import to_table

    columns = columns or Columns()
    try:
        table = to_table(_read_cells(source, columns, lenient), lenient, columns.by)
    except (pa.ArrowException, OSError) as error:
        raise InputError(f"cannot read the table: {' '.join(str(error).split())[:200]}") from None
    finally:
        pa.default_memory_pool().release_unused()
    if table.faults and not lenient:
        raise InputError(table.faults[0])
    return table


def _read_cells(source: object, columns: Columns, lenient: bool) -> "Cells":
    from fedfreq.data.delimited import read_delimited
    from fedfreq.data.frames import read_frame, read_parquet

    if not isinstance(source, str | PathLike):
        return read_frame(source, columns, lenient=lenient)
    data = read_bytes(source)
    if data.startswith(b"PAR1") and data.endswith(b"PAR1"):
        return read_parquet(data, columns)
    return read_delimited(data, columns, columns.locate, lenient=lenient)
