"""The errors that users see. Each message is one line that names the cause and the mend."""

import reprlib

_BRIEF = reprlib.Repr()
_BRIEF.maxstring = _BRIEF.maxother = 160  # a path fits


def quoted(argument: object) -> str:
    """For a message: the argument as Python shows it, with the middle of a long one left out."""
    return _BRIEF.repr(argument)


class FedfreqError(Exception):
    """Base of every error that fedfreq raises on purpose."""


class InputError(FedfreqError, ValueError):
    """An option, a file or a folder cannot be used."""


class NoGroupColumnError(InputError):
    """A table's header lacks the column of a breakdown."""


class TargetMissedError(InputError):
    """The sums show that the answer is less accurate than was asked. ``result`` has it anyway."""

    result: object = None


class RoundFailedError(FedfreqError):
    """A round ended without releasing a sum."""


class MalformedError(FedfreqError):
    """Bytes from the other party do not follow the wire format."""


class RefusedError(FedfreqError):
    """A node declines a request. The server sees the text, so it must never depend on data."""
