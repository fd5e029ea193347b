"""What the server does in every kind of sum: ask, collect, count who is left, move on."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import ClassVar

from fedfreq.arrays import Ints
from fedfreq.errors import MalformedError, RoundFailedError
from fedfreq.summation import wire
from fedfreq.summation.cohort import Cohort
from fedfreq.summation.residues import Layout, Residues

BRING_BACK = "bring the missing nodes back, and raise --timeout if they were late"


class Sum(ABC):
    """The server's side of one round among nodes at positions 0 to ``cohort.size - 1``.

    Until ``done``: send the ``requests``, ``receive`` each reply, and ``advance``.
    Any layout will do until the input stage, if ``bind`` gives the right one before it.
    """

    stages: ClassVar[tuple[str, ...]]
    input_stage: ClassVar[int]

    def __init__(self, cohort: Cohort, layout: Layout, session: bytes) -> None:
        self.cohort = cohort
        self.session = session
        self.stage = 0
        self.included: list[int] = []
        self.screen: Callable[[Ints], None] = lambda cells: None
        """Where vectors are seen, it gets each one's leading cells. It may raise MalformedError."""
        self._asked = set(range(cohort.size))
        self._answered: set[int] = set()
        self.bind(layout)

    def bind(self, layout: Layout, config: bytes = b"") -> None:
        """Describe the vectors. Masked ones add up only among nodes with the same ``config``."""
        self.layout = layout
        self._digests = wire.digests(self.cohort, layout, self.session, config)
        self._sum = Residues(layout)

    @staticmethod
    def most_dropouts(size: int, colluders: int) -> int:
        """The most that any setting lets such a sum survive."""
        return size - 1

    @property
    def done(self) -> bool:
        return self.stage == len(self.stages)

    @property
    def total(self) -> Ints:
        """The sum of the ``included`` nodes' vectors, of shape (length,)."""
        if not self.done:
            raise RoundFailedError("the round has not finished, so it has no sum")
        return self._sum.signed()

    def requests(self) -> Iterator[tuple[int, bytes]]:
        """This stage's message for each node that is ``awaited``."""
        return ((position, self._request(position)) for position in self.awaited())

    def awaited(self) -> list[int]:
        """The nodes that are still in, and have not answered this stage."""
        return sorted(self._asked - self._answered)

    def receive(self, position: int, data: bytes) -> None:
        """Take one node's reply. A MalformedError changes nothing."""
        if position not in self._asked or position in self._answered:
            raise MalformedError(f"no reply is due from node {position}")
        self._accept(position, data)
        self._answered.add(position)

    def advance(self) -> None:
        """Close the stage. Nodes that have not answered are out for good."""
        size, left = self.cohort.size, len(self._answered)
        if left < (needed := self._needed()):
            tolerable = size - left <= self.most_dropouts(size, self.cohort.colluders)
            raise RoundFailedError(
                f"only {left} of {size} nodes were left after the {self.stages[self.stage]} stage "
                f"and the round needs {needed}, so nothing was released: "
                + "raise --max-dropout, or " * tolerable
                + BRING_BACK
            )
        self._close()
        if self.stage == self.input_stage:
            self.included = sorted(self._answered)
        self.stage += 1
        self._asked, self._answered = set() if self.done else self._answered, set()

    def _needed(self) -> int:
        """The fewest replies with which this stage can close."""
        return self.cohort.size - self.cohort.dropouts if self.stage <= self.input_stage else 0

    @abstractmethod
    def _request(self, position: int) -> bytes: ...

    @abstractmethod
    def _accept(self, position: int, data: bytes) -> None:
        """Check the whole reply, and only then keep it."""

    def _close(self) -> None:  # noqa: B027 (a stage may need no closing)
        """Do the work that needs all of a stage's replies."""
