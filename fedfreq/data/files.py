"""Local files as bytes and as text."""

import codecs
import gzip
import zlib
from os import PathLike
from pathlib import Path

from fedfreq.errors import InputError

FilePath = str | PathLike[str]


def read_bytes(path: FilePath) -> bytes:
    """The file's content, unzipped. The path is taken literally: it is no pattern and no URL."""
    try:
        data = Path(path).read_bytes()
        return gzip.decompress(data) if data.startswith(b"\x1f\x8b") else data
    except (OSError, EOFError, ValueError, zlib.error) as error:
        reason = getattr(error, "strerror", None) or error
        raise InputError(f"cannot read {str(path)!r}: {reason}") from None


def plain_text(data: bytes, faults: list[str]) -> bytes:
    """Valid UTF-8 with no byte-order mark, in which every line ends with a line feed."""
    data = data.removeprefix(codecs.BOM_UTF8)
    if b"\r" in data:
        data = data.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    try:
        if not data.isascii():
            data.decode()
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        faults.append(f"line {line:,} is not UTF-8 text: save the file as CSV in UTF-8")
        data = data.decode(errors="replace").encode()
    return data if data.endswith(b"\n") else data + b"\n"
