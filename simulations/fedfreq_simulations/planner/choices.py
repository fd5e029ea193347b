"""The best that a protocol can do for a workload, within the limits on cohorts and bytes."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fedfreq.configs import HandshakeResponse
from fedfreq.domain import Domain
from fedfreq.errors import InputError
from fedfreq.options import MAX_ROUNDS, Options
from fedfreq.privacy.guarantee import Guarantee
from fedfreq.protocols.base import Protocol, Setting
from fedfreq.protocols.workload import Workload
from fedfreq_simulations import shortcut
from fedfreq_simulations.planner.workloads import drawn
from fedfreq_strategies import cohorts

_WORTH = 0.95  # further rounds must cut the error to this share of what it was
_TRIALS = 9  # simulated runs of a protocol that has no forecast


@dataclass(frozen=True)
class Choice:
    """One way to run the query.

    trust:      "distributed", "central" or "local", as in a run's result
    max_error:  the largest error in any frequency, in a typical (median) run
    sure_error: the same, which 9 runs of 10 stay under
    options:    for `fedfreq_simulations.run`
    """

    protocol: str
    trust: str
    shape: str
    max_error: float
    sure_error: float
    upload_bytes: int
    options: dict[str, Any]


@dataclass(frozen=True)
class Problem:
    """The methods' ``options`` have `nodes` and `node_users` resolved."""

    workload: Workload
    domain: Domain
    single_item: bool
    max_upload: float

    def forecast(self, options: Options) -> Choice | None:
        """The fewest rounds, unless bytes are short: smaller cohorts leave room for more cells."""
        nodes, best = options.nodes or 1, None
        rounds = cohorts.count_rounds(nodes, options)
        while rounds <= min(nodes // options.aggregator.fewest_nodes, MAX_ROUNDS):
            try:
                choice, cramped = self._proposed(options.changed(rounds=rounds))
            except InputError:
                if best is None:
                    raise
                break  # a cohort must outnumber the colluders of a whole roster
            if choice and best and choice.max_error > _WORTH * best.max_error:
                break
            best = choice or best
            if not cramped or options.rounds or options.local:
                break
            rounds *= 2
        return best

    def simulate(self, options: Options) -> Choice | None:
        """For a protocol that has no forecast."""
        options = options.changed(rounds=cohorts.count_rounds(options.nodes or 1, options))
        dataset = drawn(self.workload, self.domain, self.single_item)
        runs = [
            shortcut.run(dataset, **options.as_json() | {"seed": s}).info for s in range(_TRIALS)
        ]
        errors = [info["simulation"]["error"]["max_error"] for info in runs]
        upload = max(info["upload_bytes_per_node"] for info in runs)
        median, sure = np.quantile(errors, (0.5, 0.9)).tolist()
        choice = _choice(options, "simulated", median, sure, upload)
        return choice if upload <= self.max_upload else None

    def _proposed(self, options: Options) -> tuple[Choice | None, bool]:
        rounds, users = options.rounds or 1, options.node_users or 1
        nodes = options.nodes or 1
        cohort = cohorts.threat_model(math.ceil(nodes / rounds), options, nodes)
        inflation = cohorts.most_inflation(cohort, options)

        def upload(protocol: Protocol) -> int:
            layout = protocol.layout(users * cohort.size, inflation)
            return options.aggregator.traffic(cohort, layout, users).upload + HandshakeResponse.SIZE

        setting = Setting(
            options.for_protocol(), self.domain, rounds, 0, inflation, self.single_item
        )
        setting = replace(setting, masked=options.aggregator.hides_vectors)
        found = options.protocol_class.propose(
            setting, self.workload, lambda protocol: upload(protocol) <= self.max_upload
        )
        if found is None:
            return None, True
        figures = found.max_error, found.sure_error, upload(found.protocol)
        return _choice(options.changed(**found.options), found.shape, *figures), found.cramped


def _choice(
    options: Options, shape: str, max_error: float, sure_error: float, upload: int
) -> Choice:
    """Its options leave out what a run assumes anyway."""
    usual = Options(protocol=options.protocol).as_json()
    usual |= {"protocol": Options().protocol, "cohort_size": options.cohort_size}
    chosen = {name: value for name, value in options.as_json().items() if value != usual[name]}
    trust = Guarantee.of(options).trust
    return Choice(options.protocol, trust, shape, max_error, sure_error, upload, chosen)
