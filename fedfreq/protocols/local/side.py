"""The side question: a few users tell what is wrong with their rows, in place of a key."""

from dataclasses import dataclass

import numpy as np

from fedfreq.arrays import Floats, Ints
from fedfreq.protocols.flags import CLEAR, NOTABLE, WARNINGS
from fedfreq.protocols.local.response import Responses, respond
from fedfreq.users import Users

# It adds as much to every variance. 100,000 users then give a share to 0.02 at epsilon 1.
SIDE_SHARE = 0.04
# A user draws one of their rows. It is sound, outside the domain, or without a value. A user who
# lacks a value in another row says so in place of "sound".
_SOUND, _OUTSIDE, _MISSING, _MISSING_ELSEWHERE = range(ANSWERS := 4)
_MOST = 0.5
_LEAST = 1e-9  # guards against division by zero


def side_share(epsilon: float, values: bool) -> float:
    """Counts with neither noise nor values are left exact."""
    return SIDE_SHARE if values or epsilon < np.inf else 0.0


def answer(users: Users, epsilon: float, rng: np.random.Generator) -> Ints:
    """(ANSWERS,) the sum of the users' randomised answers."""
    drawn = rng.integers(np.maximum(users.sizes + users.outside, 1))
    answers, inside = np.full(len(users), _SOUND), np.flatnonzero(drawn < users.sizes)
    if users.missing is not None:
        answers[users.owner[users.missing]] = _MISSING_ELSEWHERE
        answers[inside[users.missing[(users.start[:-1] + drawn)[inside]]]] = _MISSING
    answers[(drawn >= users.sizes) & (users.outside > 0)] = _OUTSIDE
    return respond(answers, ANSWERS, epsilon, rng)


@dataclass(frozen=True, eq=False)
class SideAnswers(Responses):
    values: bool

    def facts(self) -> dict[str, float]:
        return {f"{flag}_share": self._share(index) for flag, index in self._flags.items()}

    def warnings(self) -> list[str]:
        return [
            f"About {self._share(index):.0%} {WARNINGS[flag]}"
            for flag, index in self._flags.items()
            if self._share(index) > NOTABLE and self.score(index) > CLEAR
        ]

    @property
    def mostly_outside(self) -> bool:
        """Whether most rows are clearly outside the domain."""
        return self._inside < _MOST

    @property
    def may_be_mostly_outside(self) -> bool:
        return self.most(_OUTSIDE) > _MOST

    def valued(self) -> float:
        """The likely share of a key's holders who have a value."""
        clear = self.score(_MISSING) > CLEAR
        return max(1 - clear * self._share(_MISSING) / self._inside, _LEAST)

    def undiluted(self, mean: Floats, low: Floats, high: Floats, held: Floats) -> list[Floats]:
        """The mean and interval of the values that are there, from those with 0 for the others.

        ``held`` is the least that each frequency can be. Where values are clearly missing, they
        may be those of any one key. Otherwise the keys are taken to lack them alike.
        """
        lacking = np.full(len(mean), self.most(_MISSING) / self._inside)
        if max(self.score(_MISSING), self.score(_MISSING, _MISSING_ELSEWHERE)) > CLEAR:
            users = self.most(_MISSING, _MISSING_ELSEWHERE) / self._inside
            lacking = np.maximum(lacking, users / np.maximum(held, _LEAST))
        least = np.maximum(1 - lacking, _LEAST)
        ends = mean / self.valued(), np.minimum(low, low / least), np.maximum(high, high / least)
        return [end.clip(-1, 1) for end in ends]

    @property
    def _flags(self) -> dict[str, int]:
        return {"outside": _OUTSIDE} | ({"missing": _MISSING} if self.values else {})

    @property
    def _inside(self) -> float:
        return max(1 - self._share(_OUTSIDE) * (self.score(_OUTSIDE) > CLEAR), _LEAST)

    def _share(self, index: int) -> float:
        return float(self.shares[index].clip(0, 1))
