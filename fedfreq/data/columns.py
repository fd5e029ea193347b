"""Which column of a table plays which part."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from typing import Self

from fedfreq.breakdown import SITE, Breakdown
from fedfreq.errors import InputError, NoGroupColumnError, quoted
from fedfreq.option import flag
from fedfreq.options import Options

SHOWN_CHARS, _SHOWN_NAMES = 40, 12  # Keep a message that quotes the file short.
_DEFAULT_NAMES = {
    "user": ("user",),
    "item": ("item", "key"),
    "value": ("value",),
    "count": ("count",),
    "node_column": (),
    "round_column": (),
}

Locate = Callable[[Sequence[str]], dict[str, int]]
"""From a header to the position of each part that it has."""


@dataclass(frozen=True)
class Columns:
    """Each column is a name, a number from 1, ``"none"``, or None for its default name.

    The column ``by`` is the server's choice, so it has no part in finding the header or any other
    column, and it may be one of the others.
    """

    user: str | None = None
    item: str | None = None
    value: str | None = None
    count: str | None = None
    delimiter: str | None = None
    encoding: str | None = None
    node_column: str | None = None
    round_column: str | None = None
    by: Breakdown | None = None

    @classmethod
    def of(cls, options: Options, by: Breakdown | None = None) -> Self:
        names = (field.name for field in fields(cls) if field.name != "by")
        return cls(**{name: getattr(options, name) for name in names}, by=by)

    @property
    def pooled(self) -> bool:
        """There is no item column: all rows are one item."""
        return fold(self.item) == "none" and self.item is not None

    @property
    def given(self) -> dict[str, str]:
        """The case-folded name or the number given for each part, without those set to none."""
        texts = {part: getattr(self, part) for part in _DEFAULT_NAMES}
        folded = {part: fold(text) for part, text in texts.items() if text is not None}
        return {part: text for part, text in folded.items() if text != "none"}

    @property
    def numbers(self) -> list[int]:
        """The columns' numbers when all are given by number, which means a file has no header."""
        texts = self.given.values()
        if not (texts and all(map(str.isdecimal, texts))):
            return []
        return [int(text) for text in texts]

    @property
    def names(self) -> set[str]:
        """The folded names that mark a line as the header."""
        unset = [part for part in _DEFAULT_NAMES if getattr(self, part) is None]
        return {*self.given.values(), *(name for part in unset for name in _DEFAULT_NAMES[part])}

    @property
    def assumed(self) -> list[str]:
        """The header of a node's table that has none of its own, as its config implies it."""
        unset = [part for part in ("user", "item", "value") if getattr(self, part) is None]
        by = [fold(self.by.column)] if self.by and self.by.column != SITE else []
        return list(dict.fromkeys((*self.given.values(), *unset, *by)))

    def locate(self, header: Sequence[str]) -> dict[str, int]:
        """Map each part that the table has to its column's position."""
        found = {part: self._position(part, text, header) for part, text in self.given.items()}
        free = [fold(name) if at not in found.values() else "" for at, name in enumerate(header)]
        for part, defaults in _DEFAULT_NAMES.items():
            matches = [at for at, name in enumerate(free) if name in defaults]
            if matches and getattr(self, part) is None:
                if len(matches) > 1:
                    raise InputError(
                        f"{_listed([header[at] for at in matches])} could each be the {part} "
                        f"column: rename one, or choose with {flag(part)}"
                    )
                found[part] = matches[0]
        if self.by:
            wanted = fold(self.by.column)
            matches = [at for at, name in enumerate(header) if fold(name) == wanted]
            if len(matches) != 1:
                raise NoGroupColumnError(
                    f"--by needs one column called {self.by.column[:SHOWN_CHARS]!r}, and there "
                    f"{'are several' if matches else 'is none'} among {_listed(header)}"
                )
            found["by"] = matches[0]
        self._check(found, header)
        return {part: found[part] for part in (*_DEFAULT_NAMES, "by") if part in found}

    def _position(self, part: str, text: str, header: Sequence[str]) -> int:
        matches = [at for at, name in enumerate(header) if fold(name) == text]
        if len(matches) > 1:
            raise InputError(f"{len(matches)} columns are called {text!r}: rename all but one")
        if matches:
            return matches[0]
        if text.isdecimal() and not self.numbers:
            raise InputError("give all columns by name, or all by number if there is no header")
        if text.isdecimal() and 1 <= int(text) <= len(header):
            return int(text) - 1
        given = quoted(getattr(self, part))
        raise InputError(f"there is no column {given} for {flag(part)} among {_listed(header)}")

    def _check(self, found: dict[str, int], header: Sequence[str]) -> None:
        if self.pooled and not found:
            raise InputError(f"none of {_listed(header)} is used: name one with --user or --value")
        if not (self.pooled or "item" in found):
            raise InputError(
                f"none of {_listed(header)} is called item or key: name the column with --item, "
                "or give its number if there is no header"
            )
        if "user" in found and "count" in found:
            raise InputError(
                "a count column says how many users a row stands for, so it cannot go with a "
                "user column: give --count none, or --value to estimate its mean"
            )
        if "user" in found and found["user"] == found.get("item"):
            raise InputError("--user and --item name the same column")
        others = [name for at, name in enumerate(header) if at not in found.values()]
        if self.value is not None:
            others = [name for name in others if fold(name) != "value"]
        if self.user is None and "user" not in found and others:
            # Taking rows for users would void the guarantee of anyone with several rows.
            raise InputError(
                f"no column is called user: if one of {_listed(others)} tells users apart, name "
                "it with --user; if each row is a different user, give --user none"
            )


def fold(name: object) -> str:
    """A column's name without its case and outer spaces."""
    return str(name).strip().casefold()


def _listed(names: Sequence[str]) -> str:
    shown = ", ".join(repr(name[:SHOWN_CHARS]) for name in names[:_SHOWN_NAMES])
    return shown + (", ..." if names[_SHOWN_NAMES:] else "")
