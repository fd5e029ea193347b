"""Local files as bytes and as text."""

import bz2
import codecs
import gzip
import io
import lzma
import zipfile
import zlib
from collections.abc import Callable
from os import PathLike
from pathlib import Path, PurePath

from fedfreq.errors import InputError, quoted

FilePath = str | PathLike[str]

WORKBOOKS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
JSON_LINES = (".jsonl", ".ndjson", ".json")
NOT_TEXT = "is not text in the encoding"
WESTERN = "cp1252"
_EXCELS = "utf-16", WESTERN  # what Excel saves when it does not save UTF-8
_OTHER_SCRIPTS = "cp1251", "cp1253", "cp1255", "cp1256", "cp932", "cp949", "gb18030"
_PLAINLY = 0.05  # the confidence that a few words give; a few accents give less


def _unzstd(data: bytes) -> bytes:
    import pyarrow

    return bytes(pyarrow.CompressedInputStream(pyarrow.BufferReader(data), "zstd").read())


_UNPACKERS: dict[str, Callable[[bytes], bytes]] = {
    ".gz": gzip.decompress,
    ".bz2": bz2.decompress,
    ".xz": lzma.decompress,
    ".zst": _unzstd,
    ".zstd": _unzstd,
}
_SIGNATURES = {b"\x1f\x8b": ".gz", b"\x28\xb5\x2f\xfd": ".zst"}  # no text begins with these
_DAMAGED = (OSError, EOFError, ValueError, RuntimeError, zlib.error, lzma.LZMAError, zipfile.error)


def read_file(path: FilePath) -> tuple[bytes, str]:
    """The file's content, unpacked, and the suffix of that in lower case.

    The path is taken literally: it is no pattern and no URL.
    """
    name = PurePath(str(path).lower())
    try:
        data = Path(path).read_bytes()
        if name.suffix == ".zip":
            return _only_member(zipfile.ZipFile(io.BytesIO(data)))
        signed = [suffix for start, suffix in _SIGNATURES.items() if data.startswith(start)]
        # A browser may have unpacked a file and left its name, so a signature decides.
        for suffix in signed or {name.suffix} & {".bz2", ".xz"}:
            data = _UNPACKERS[suffix](data)
        return data, (name.with_suffix("") if name.suffix in _UNPACKERS else name).suffix
    except _DAMAGED as error:
        reason = getattr(error, "strerror", None) or error
        raise InputError(f"cannot read {quoted(str(path))}: {reason}") from None


def _only_member(archive: zipfile.ZipFile) -> tuple[bytes, str]:
    names = [PurePath(entry.filename) for entry in archive.infolist() if not entry.is_dir()]
    if len(files := [name for name in names if not name.name.startswith(".")]) != 1:
        raise ValueError(f"a zip file must hold one table, and this holds {len(files)} files")
    return archive.read(files[0].as_posix()), files[0].suffix.lower()


def is_utf8(data: bytes) -> bool:
    """Whether most of its bytes beyond ASCII are, so that one damaged cell recodes no other."""
    if data.isascii():
        return True
    text = data.decode(errors="ignore")
    valid = len(text.encode())
    return len(data) - valid < valid - len(text.encode("ascii", "ignore"))


def likely_encoding(data: bytes) -> str | None:
    """One of Excel's, unless the text is plainly in another script. A node never asks this."""
    import chardet

    among = *_EXCELS, *_OTHER_SCRIPTS
    found = chardet.detect(data, max_bytes=len(data), include_encodings=among, compat_names=False)
    if found["encoding"] in _EXCELS:
        return found["encoding"]
    return None if found["confidence"] > _PLAINLY else WESTERN


def plain_text(data: bytes, faults: list[str], encoding: str | None = None) -> bytes:
    """Valid UTF-8 with no byte-order mark. Bytes that are not text are replaced, and a fault."""
    if encoding or not data.isascii():
        encoding = encoding or "utf-8"
        try:
            text = data.decode(encoding)
        except UnicodeDecodeError as error:
            line = data.count(b"\n", 0, error.start) + 1
            faults.append(
                f"line {line:,} {NOT_TEXT} {encoding.upper()}: give the right --encoding, or "
                "encoding in a node's config, such as cp1252 or utf-16 for Excel's files"
            )
            text = data.decode(encoding, "replace")
        except (LookupError, ValueError):
            raise InputError(f"there is no text encoding called {quoted(encoding)}") from None
        data = text.encode(errors="replace").removeprefix(codecs.BOM_UTF8)
    return data


def in_lines(text: bytes) -> bytes:
    """With a line feed at the end of every line."""
    if b"\r" in text:
        text = text.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    return text if text.endswith(b"\n") else text + b"\n"
