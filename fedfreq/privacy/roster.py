"""A roster: one line for each node of a fleet, with its name and its Ed25519 public key in hex."""

import re

from fedfreq.data.files import FilePath, in_lines, plain_text, read_file
from fedfreq.errors import InputError
from fedfreq.summation.cohort import MAX_ROSTER

_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,63}")
_KEY = re.compile(r"[0-9A-Fa-f]{64}")


def check_name(name: str) -> None:
    if not _NAME.fullmatch(name):
        raise InputError(
            "a node's name is up to 64 ASCII letters, digits, '.', '_' and '-', "
            "and begins with a letter or a digit"
        )


def roster_line(name: str, public_key: bytes) -> str:
    return f"{name} {public_key.hex()}"


def read_roster(path: FilePath) -> dict[str, bytes]:
    """Each node's 32-byte public key by its name, in the file's order."""
    faults: list[str] = []
    text = in_lines(plain_text(read_file(path)[0], faults)).decode()
    roster: dict[str, bytes] = {}
    for number, line in enumerate(text.split("\n"), 1):
        # Joining files leaves a byte-order mark at the start of each.
        if words := line.removeprefix("\ufeff").partition("#")[0].split():
            try:
                _add(roster, words)
            except InputError as error:
                hint = "; the file is not UTF-8 text" if faults else ""
                raise InputError(f"roster {path}, line {number}: {error}{hint}") from None
    if not roster:
        raise InputError(f"roster {path} lists no node: add the lines that `fedfreq init` prints")
    return roster


def _add(roster: dict[str, bytes], words: list[str]) -> None:
    if len(words) != 2 or not _KEY.fullmatch(words[1]):
        raise InputError("expected a name and a key of 64 hex digits, as `fedfreq init` prints")
    name, key = words[0], bytes.fromhex(words[1])
    check_name(name)
    for other, known in roster.items():
        if other.lower() == name.lower():
            raise InputError(f"the name {name} is listed twice")
        if known == key:
            raise InputError(f"{name} has the same key as {other}")
    if len(roster) == MAX_ROSTER:
        raise InputError(f"a roster holds at most {MAX_ROSTER} nodes")
    roster[name] = key
