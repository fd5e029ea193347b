"""What a query promises its users: worked out here, and put into words here."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, Self

from fedfreq.errors import InputError
from fedfreq.options import Options
from fedfreq.privacy.amplification import Amplified, MaskedRound
from fedfreq.protocols.base import Cost
from fedfreq.summation import AGGREGATORS, MODES, Aggregator, Cohort

TRUSTED = {
    "local": "Only each user's own node, which randomises their report before sending it.",
    "distributed": "The server, to follow the protocol and to list real nodes; and all but a few "
    "nodes, to add their share of the noise under masks.",
    "central": "The server, fully: it sees sums or vectors without the noise.",
}
# Whom distributed noise trusts, in the modes that do not trust the server.
_TRUSTED_IN = {
    "whole-noise": "Only each user's own node, which adds the whole noise before sending anything.",
    "roster": "All but a few of the nodes on the roster, to add their share of the noise under "
    "masks. The server is not trusted.",
}
HIDDEN = {"add-remove": "adding or removing one user", "replace": "replacing one user"}
_WORTH_SAYING = 0.99  # of the local epsilon


@dataclass(frozen=True)
class Guarantee:
    """(epsilon, delta)-differential privacy under ``adjacency``, unless something ``voids`` it.

    ``trust`` is a key of TRUSTED. ``weakest`` is the cohort that withstands the fewest colluders.
    ``aggregation`` is a key of AGGREGATORS. ``amplified`` is what masks add to local reports.
    """

    epsilon: float
    delta: float
    adjacency: str
    trust: str
    aggregation: str
    voids: tuple[str, ...] = ()
    weakest: Cohort | None = None
    amplified: Amplified | None = None

    @classmethod
    def of(
        cls,
        options: Options,
        spent: Cost | None = None,
        cohorts: Sequence[Cohort] = (),
        public_domain: bool = True,
        rounds: Sequence[MaskedRound] = (),
    ) -> Self:
        """What the options promise or, given what the ``cohorts`` have ``spent``, what held."""
        local, aggregator = options.local, options.aggregator
        spent = spent or Cost(options.epsilon, 0.0 if local else options.delta)
        noiseless = math.isinf(spent.epsilon)
        shared = (aggregator.hides_vectors or aggregator.whole_noise) and options.noise != "central"
        trust = "central" if noiseless or not (local or shared) else "distributed"
        voids = [
            noiseless and "No noise was added, so the sums can reveal single users.",
            options.seed is not None
            and "The run is seeded: whoever knows the seed can remove the noise.",
            *(aggregator.leak(cohort) for cohort in cohorts if not local),
            not public_domain
            and "The list of items was taken from the data, and reveals every item that anyone "
            "holds: give --domain.",
        ]
        return cls(
            spent.epsilon,
            spent.delta,
            options.adjacency,
            "local" if local and not noiseless else trust,
            options.aggregator_name,
            tuple(dict.fromkeys(reason for reason in voids if reason)),
            _weakest(cohorts),
            _amplified(options, spent, rounds),
        )

    @classmethod
    def from_json(cls, info: Mapping[str, Any]) -> Self:
        """From the content of a run.json."""
        amplified = [info.get(f"amplified_{field.name}") for field in fields(Amplified)]
        return cls(
            math.inf if info["epsilon"] is None else info["epsilon"],
            info["delta"] or 0.0,
            info["adjacency"],
            info["trust"],
            MODES.get(info["settings"].get("trust_mode"), info["settings"]["aggregation"]),
            tuple(info["not_private_because"]),
            _weakest([Cohort(**details["cohort"]) for details in info["round_details"]]),
            None if None in amplified else Amplified(*amplified),  # type: ignore[arg-type]
        )

    def as_json(self) -> dict[str, Any]:
        noised = math.isfinite(self.epsilon)
        return {
            "private": not self.voids,
            "not_private_because": list(self.voids),
            "epsilon": self.epsilon if noised else None,
            "delta": self.delta if noised else None,
            **{
                f"amplified_{field.name}": getattr(self.amplified, field.name, None)
                for field in fields(Amplified)
            },
            "adjacency": self.adjacency,
            "trust": self.trust,
            "trust_mode": None if self.trust == "local" else self.aggregator.mode,
            "guarantee": {term.lower(): sentence for term, sentence in self.terms().items()},
        }

    @property
    def aggregator(self) -> Aggregator:
        return AGGREGATORS[self.aggregation]

    def terms(self) -> dict[str, str]:
        """The guarantee in words, under the headings Privacy, Trusted, Released, and any others."""
        privacy = f"epsilon {self.epsilon:.3g}, delta {self.delta:.3g} for {HIDDEN[self.adjacency]}"
        privacy += " (nominal)." if self.voids else "."
        trusted = who_is_trusted(self.trust, self.aggregator.mode)
        more, hidden = {}, self.aggregator.hides_vectors
        if math.isinf(self.epsilon):
            privacy, trusted = "none, no noise was added.", "Everyone who sees the estimates."
        elif self.trust == "distributed" and self.weakest and hidden:
            trusted += f" Up to {self.weakest.colluders:,} of {self.weakest.size:,} may collude."
        elif self.trust == "distributed" and self.weakest:
            more = {"Noise": f"Each node added all of it. {_gain(self.weakest.size)}"}
        elif (masked := self.amplified) and self.weakest:
            more = {
                "Amplified": f"epsilon {masked.epsilon:.3g}, delta {masked.delta:.3g} for the sums"
                f"{' (nominal)' * bool(self.voids)}, if the server follows the protocol, at most "
                f"{self.weakest.colluders:,} of {self.weakest.size:,} nodes collude, and the other "
                f"nodes hold at least {masked.users:,} users in each round. Ledgers charge the "
                "local epsilon."
            }
        seen = "only the sum of each round's vectors" if hidden else "each node's vector"
        released = f"The server saw {seen}, and which nodes took part."
        return {"Privacy": privacy, "Trusted": trusted, "Released": released, **more}


def who_is_trusted(trust: str, mode: str | None) -> str:
    return (trust == "distributed" and _TRUSTED_IN.get(mode or "")) or TRUSTED[trust]


def _amplified(options: Options, spent: Cost, rounds: Sequence[MaskedRound]) -> Amplified | None:
    """Only for pure local reports, and only where the masks withstand the stated colluders."""
    aggregator = options.aggregator
    if not (rounds and options.local and aggregator.hides_vectors) or spent.delta:
        return None
    if any(aggregator.leak(each.cohort) for each in rounds):
        return None
    found = Amplified.of(rounds, options.delta, options.node_users)
    return found if found.epsilon < _WORTH_SAYING * spent.epsilon else None


def _gain(nodes: int) -> str:
    """Shared noise has n / h times the accounted variance, where whole noise has n times."""
    if nodes < AGGREGATORS[MODES["roster"]].fewest_nodes:
        return "Three nodes or more could share it, with a roster."
    try:
        how, cohort = "a roster (see `fedfreq init`)", Cohort.on_roster(nodes, nodes)
    except InputError:
        how, cohort = "trust-server, as they are too many for a roster,", Cohort.derive(nodes)
    return (
        f"With {how} the {nodes:,} nodes of a round would share it, and its standard deviation "
        f"would be {math.sqrt(cohort.honest):.1f} times smaller."
    )


def _weakest(cohorts: Sequence[Cohort]) -> Cohort | None:
    return min(cohorts, key=lambda cohort: cohort.colluders, default=None)
