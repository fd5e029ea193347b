"""The Python call behind `fedfreq audit`."""

import os
import secrets
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from fedfreq.errors import InputError
from fedfreq.option import Option, flag
from fedfreq.options import COMMON, Options, normalised
from fedfreq.privacy.guarantee import HIDDEN
from fedfreq.protocols.base import Protocol
from fedfreq.randomness import generator
from fedfreq.results.folder import locked, write_json
from fedfreq_simulations.auditing import SETTINGS
from fedfreq_simulations.auditing.bounds import lower_bound
from fedfreq_simulations.auditing.distinguisher import Distinguisher, Verdict
from fedfreq_simulations.auditing.scenarios import SCENARIOS, Exposure
from fedfreq_simulations.auditing.verdict import CONFIDENCE, Audit, Case
from fedfreq_strategies.collection import Progress

AUDIT = "audit.json"
_EFFORT = Option(float, 1.0, low=0.001, high=1000)
_DOMAIN_SIZE = Option(int, low=1, high=100_000)
# Work at an effort of 1, in draws of one cell's noise. The cases share the first two.
_CHOOSING, _SCORING, _LAST_TUNING, _LAST_SCORING = 3e7, 7e7, 1.5e7, 1e8
_HOPEFUL = 0.3  # the risk at which cases are compared: more trials will narrow their limits


def audit(
    protocol: type[Protocol] | str = "sketch",
    out: str | os.PathLike[str] | None = None,
    *,
    effort: float = 1.0,
    domain_size: int | None = None,
    progress: Progress = lambda doing, done: None,
    **options: Any,
) -> Audit:
    """Try to refute a protocol's privacy claim, and with ``out`` write audit.json there.

    ``options`` are epsilon, delta, adjacency, aggregation, trust_mode, seed and the protocol's own.
    ``effort`` multiplies the trials. Without a seed one is drawn, and recorded.
    """
    if isinstance(protocol, type):
        protocol = f"{protocol.__module__}:{protocol.__qualname__}"
    given = {
        k: v for k, v in normalised({**options, "protocol": protocol}).items() if v is not None
    }
    for name in given.keys() & COMMON.keys() - set(SETTINGS):
        raise InputError(f"an audit makes up its own queries, and takes no {flag(name)}")
    checked = Options.of({"seed": secrets.randbits(32)} | given)
    if checked.epsilon == float("inf"):
        raise InputError("--epsilon inf claims no privacy, so there is nothing to audit")
    if not (checked.local or checked.aggregator.hides_vectors or checked.aggregator.whole_noise):
        raise InputError(
            f"without masks {checked.protocol} claims no privacy, so there is nothing to audit"
        )
    effort = _EFFORT.checked("effort", effort)
    domain_size = _DOMAIN_SIZE.checked("domain_size", domain_size)
    adjacencies = [checked.adjacency] if checked.local or "adjacency" in given else list(HIDDEN)
    exposures, skipped = _exposures(checked, adjacencies, domain_size)
    with ExitStack() as stack:
        if folder := None if out is None else Path(out).expanduser():
            stack.enter_context(locked(folder))
            if (folder / AUDIT).exists():
                raise InputError(f"{folder} holds an earlier audit: give another --out")
        cases = _cases(exposures, effort, checked.seed, progress)
        result = Audit(checked, effort, domain_size, cases, skipped)
        if folder:
            write_json(folder / AUDIT, result.as_json())
    return result


def _exposures(
    options: Options, adjacencies: list[str], domain_size: int | None
) -> tuple[list[Exposure], dict[str, str]]:
    """Those of every query that the protocol can run, and why it refuses the others."""
    found: list[Exposure] = []
    skipped: dict[str, str] = {}
    for adjacency in adjacencies:
        for scenario in (each for each in SCENARIOS if each.applies(options)):
            try:
                found += scenario.exposures(options.changed(adjacency=adjacency), domain_size)
            except InputError as error:
                skipped[f"{scenario.name} ({adjacency})"] = str(error)
    if not found:
        raise InputError(next(iter(skipped.values()), f"{options.protocol} asks for no round"))
    return found, skipped


def _cases(
    exposures: list[Exposure], effort: float, seed: int | None, progress: Progress
) -> list[Case]:
    """Score every case, and then the most promising one again on many more trials.

    Each pair and test is fixed before the trials that score it. The cases share half of the risk,
    and the last scoring has the other half, so all the bounds hold together.
    """
    risk, share = (1 - CONFIDENCE) / 2, effort / len(exposures)
    tried = []
    for number, exposure in enumerate(exposures):
        progress(f"trying {exposure.name}", number / len(exposures) / 2)
        rng = generator(seed, "audit", number)
        chosen = Distinguisher.chosen(exposure, _CHOOSING * share, effort, rng)
        tried.append((chosen, chosen.scored(_SCORING * share)))
    cases = [_case(*each, risk / len(tried)) for each in tried]

    # A pilot's few cells are cheap to try, and would take the trials from the rounds that follow.
    margins = [
        (not each.exposure.pilot_only, outcome.bound(_HOPEFUL) - each.exposure.claim.epsilon)
        for each, outcome in tried
    ]
    best = margins.index(max(margins))
    progress(f"scoring {exposures[best].name}", 0.5)
    last = tried[best][0].tuned(_LAST_TUNING * effort)
    again = _case(last, last.scored(_LAST_SCORING * effort), risk)
    cases[best] = max(again, cases[best], key=lambda case: case.lower_bound)
    return cases


def _case(distinguisher: Distinguisher, outcome: Verdict, risk: float) -> Case:
    exposure, trials = distinguisher.exposure, outcome.trials
    return Case(
        name=exposure.name,
        adjacency=exposure.adjacency,
        rounds=len(exposure.rounds),
        pilot_only=exposure.pilot_only,
        claimed_epsilon=exposure.claim.epsilon,
        delta=exposure.claim.delta,
        lower_bound=outcome.bound(risk),
        ceiling=float(lower_bound(trials, 0, trials, outcome.delta, risk)),
        accounted_epsilon=distinguisher.accounted,
        neighbours=distinguisher.neighbours,
        trials=trials,
        true_positives=outcome.true,
        false_positives=outcome.false,
    )
