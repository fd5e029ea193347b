"""The threat model of one round, and the graph and threshold that follow from it.

Nodes sit on a ring in random order, each joined to the k/2 nearest on either side (Bell et al.
2020). Who colludes and who drops out is taken to be independent of that order.
"""

import math
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate
from typing import Self

from fedfreq.errors import InputError, RefusedError

BREACH = 2**-40
ABORT = 2**-20
MAX_SIZE = 1_000_000
MAX_ROSTER = 200  # Every node shares with, and verifies, every other.
MAX_NEIGHBOURS = 1000  # Sharing a secret takes time in the square of this.
# Up to here the complete graph costs a node no more than a large cohort's ring does.
COMPLETE_SIZE = 40
# The accepted chance of too many dropouts, when nodes drop at half the tolerated rate.
RARE = 1e-3
ALONE = "give a sketch --trust-mode whole-noise and a local protocol --aggregation plain"


@dataclass(frozen=True)
class Cohort:
    """``size`` nodes, of which ``colluders`` may side with the server and ``dropouts`` vanish.

    A node masks with ``neighbours`` peers. It and they hold one share each of its secrets, and
    ``threshold`` shares rebuild one. Both are 0 in a cohort that does not mask.
    """

    size: int
    colluders: int
    dropouts: int
    neighbours: int
    threshold: int

    def __post_init__(self) -> None:
        if any(type(number) is not int or number < 0 for number in vars(self).values()):
            raise ValueError(f"a cohort is five whole numbers, none negative, not {self}")
        if self.size > MAX_SIZE or self.neighbours > MAX_NEIGHBOURS:
            raise ValueError(f"over {MAX_SIZE:,} nodes or {MAX_NEIGHBOURS:,} neighbours in {self}")
        if self.honest < (2 if self.neighbours else 1):
            raise ValueError(f"too few honest nodes are sure to remain in {self}")
        if self.neighbours >= self.size or (self.neighbours % 2 and not self.complete):
            raise ValueError(f"neighbours must be all other nodes or an even number in {self}")
        highest = min(self.neighbours + 1, self.size - self.dropouts)
        if not (1 <= self.threshold <= highest if self.neighbours else self.threshold == 0):
            raise ValueError(f"the threshold cannot be met in {self}")

    @property
    def honest(self) -> int:
        """The fewest honest nodes in any sum that is released."""
        return self.size - self.colluders - self.dropouts

    @property
    def complete(self) -> bool:
        return self.neighbours == self.size - 1

    @property
    def breach(self) -> float:
        """A bound on the chance that the server and colluders learn more than the honest sum."""
        if not self.neighbours:
            return 1.0
        if self.complete:
            return 0.0 if self.threshold > max(self.colluders, self.size / 2) else 1.0
        return _ring_breach(
            self.size, self.colluders, self.dropouts, self.neighbours, self.threshold
        )

    @classmethod
    def unmasked(cls, size: int, dropouts: int = 0) -> Self:
        """A cohort for a plain sum. However many ``dropouts`` are allowed, one node must stay."""
        return cls(size, 0, min(dropouts, size - 1), 0, 0)

    @classmethod
    def derive(
        cls,
        size: int,
        colluders: float = 0.05,
        max_dropout: float = 0.10,
        neighbours: int | None = None,
    ) -> Self:
        """The cohort with the fewest neighbours that withstands these shares of its nodes.

        Given ``neighbours`` (rounded up to an even number), ``breach`` may pass ``BREACH``.
        """
        if size > MAX_SIZE:
            raise InputError(f"a cohort has at most {MAX_SIZE:,} nodes: raise --rounds")
        if neighbours is not None and neighbours < 1:
            raise InputError("a secure sum needs --neighbours of at least 2")
        corrupt = _colluding(size, size, colluders, max_dropout)
        dropouts = _dropping(size, max_dropout, most_masked_dropouts(size, corrupt))

        if neighbours is None and size > COMPLETE_SIZE:
            neighbours = _fewest_neighbours(size, corrupt, dropouts)
        wanted = size if neighbours is None else neighbours + neighbours % 2
        if min(wanted, size - 1) > MAX_NEIGHBOURS:
            raise InputError(
                f"a node can have at most {MAX_NEIGHBOURS:,} neighbours: "
                "lower --colluders, --max-dropout or --neighbours"
            )
        if wanted < size - 1:
            # At a threshold of 1 each share would be the secret itself.
            threshold = max(2, _highest_threshold(size, dropouts, wanted))
            return cls(size, corrupt, dropouts, wanted, threshold)
        return cls(size, corrupt, dropouts, size - 1, min(quorum(size, corrupt), size - dropouts))

    @classmethod
    def on_roster(
        cls, size: int, roster: int, colluders: float = 0.05, max_dropout: float = 0.10
    ) -> Self:
        """The cohort of a signed sum. ``colluders`` is a share of the whole ``roster``."""
        if roster > MAX_ROSTER:
            raise InputError(f"a roster has at most {MAX_ROSTER} nodes, not {roster:,}")
        corrupt = _colluding(size, roster, colluders, max_dropout)
        dropouts = _dropping(size, max_dropout, most_signed_dropouts(size, corrupt))
        return cls(size, corrupt, dropouts, size - 1, quorum(size, corrupt))


def quorum(size: int, colluders: int) -> int:
    """The least t above (n + c) / 2: any two sets of t nodes have an honest one in common."""
    return (size + colluders) // 2 + 1


def most_masked_dropouts(size: int, colluders: int) -> int:
    return min(size - colluders - 2, (size - 1) // 2)


def most_signed_dropouts(size: int, colluders: int) -> int:
    return min(size - colluders - 2, size - quorum(size, colluders))


def _colluding(size: int, among: int, colluders: float, max_dropout: float) -> int:
    if not (colluders >= 0 and 0 <= max_dropout < 0.5 and colluders + max_dropout < 1):
        raise InputError(
            "--max-dropout must be from 0 to under 0.5, --colluders at least 0, "
            "and the two together under 1"
        )
    if size - (corrupt := _share_of(among, colluders)) < 2:
        raise InputError(
            f"a secure sum needs 2 honest nodes in a round, and a cohort of {size} with "
            f"{corrupt} colluding has {max(size - corrupt, 0)}: use more nodes or fewer rounds, "
            + "lower --colluders, " * (corrupt > 1)
            + f"or {ALONE}"
        )
    return corrupt


def _dropping(size: int, max_dropout: float, most: int) -> int:
    dropouts = min(_share_of(size, max_dropout), most)
    while dropouts < most and _binomial_above(dropouts, size, max_dropout / 2) >= RARE:
        dropouts += 1
    return dropouts


def check_colluders(cohort: Cohort, among: int, share: float) -> None:
    if cohort.colluders < (floor := _share_of(among, share)):
        raise RefusedError(
            f"the round withstands {cohort.colluders} colluders, under this node's floor of "
            f"{floor}: raise --colluders"
        )


def check_cohort(cohort: Cohort, min_size: int, min_colluders_share: float) -> None:
    """Refuse a cohort that protects a node less than the node's own floors ask."""
    if cohort.size < min_size:
        raise RefusedError(f"a cohort of {cohort.size} is under this node's floor of {min_size}")
    check_colluders(cohort, cohort.size, min_colluders_share)
    # On the complete graph a node sees for itself that enough of the cohort is in the sum.
    if cohort.size <= COMPLETE_SIZE and not cohort.complete:
        raise RefusedError(f"a cohort of {cohort.size} masks all pairs: leave --neighbours unset")
    if cohort.breach > BREACH:
        raise RefusedError(
            f"{cohort.neighbours} neighbours and a threshold of {cohort.threshold} risk a breach "
            f"with chance {cohort.breach:.1e}, above {BREACH:.1e}: leave --neighbours unset"
        )


def _fewest_neighbours(size: int, colluders: int, dropouts: int) -> int:
    """The least even number that meets BREACH and ABORT; failing that, ``size``."""
    for neighbours in range(2, min(size - 1, MAX_NEIGHBOURS + 1), 2):
        threshold = _highest_threshold(size, dropouts, neighbours)
        if (
            threshold > 1
            and _ring_breach(size, colluders, dropouts, neighbours, threshold) <= BREACH
        ):
            return neighbours
    return size


@lru_cache(maxsize=256)
def _ring_breach(
    size: int, colluders: int, dropouts: int, neighbours: int, threshold: int
) -> float:
    """The union bound over the two ways in which the ring can fail."""
    # Some honest node has enough colluding neighbours to rebuild its secrets.
    exposed = (size - colluders) * _hypergeometric_tails(size - 1, colluders, neighbours)[threshold]
    # The honest survivors fall into groups with no mask between them. One gap of k/2 colluders
    # or dropouts leaves the ring a path, so that takes two gaps: k given places, all of them bad.
    all_bad = _hypergeometric_tails(size, colluders + dropouts, neighbours)[neighbours]
    # The last factor outweighs the rounding in lgamma, since the bound can be exact.
    return min(1.0, (exposed + math.comb(size, 2) * all_bad) * (1 + 1e-6))


def _highest_threshold(size: int, dropouts: int, neighbours: int) -> int:
    """How many live neighbours every node keeps, but for a chance of ABORT."""
    tails = _hypergeometric_tails(size - 1, dropouts, neighbours)
    fatal = next(lost for lost, tail in enumerate(tails) if size * tail <= ABORT)
    return min(neighbours + 1 - fatal, size - dropouts)


def _hypergeometric_tails(population: int, marked: int, draws: int) -> list[float]:
    """P(at least j of the draws are marked), for j from 0 to draws + 1."""
    masses = [0.0] * (draws + 2)
    log_total = _log_choose(population, draws)
    for hits in range(max(0, draws + marked - population), min(marked, draws) + 1):
        ways = _log_choose(marked, hits) + _log_choose(population - marked, draws - hits)
        masses[hits] = math.exp(ways - log_total)
    return list(accumulate(reversed(masses)))[::-1]


def _binomial_above(count: int, trials: int, chance: float) -> float:
    if chance == 0:
        return 0.0
    return 1 - sum(
        math.exp(_log_choose(trials, j) + j * math.log(chance) + (trials - j) * math.log1p(-chance))
        for j in range(count + 1)
    )


def _log_choose(n: int, k: int) -> float:
    return math.lgamma(n + 1) - math.lgamma(k + 1) - math.lgamma(n - k + 1)


def _share_of(size: int, share: float) -> int:
    """Round up, but not the float error in a product such as 0.07 * 100."""
    return math.ceil(share * size * (1 - 1e-12))
