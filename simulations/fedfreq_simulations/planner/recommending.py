"""What to run, before any data is collected: protocol, rounds and sketch, with error and bytes."""

import math
import shlex
from dataclasses import dataclass, replace
from os import PathLike
from typing import Any

import numpy as np

from fedfreq.data import builtin
from fedfreq.domain import MAX_ITEMS, Domain
from fedfreq.errors import InputError
from fedfreq.options import MAX_BOUND, MAX_NODES, MAX_ROUNDS, Options, flag
from fedfreq_simulations.planner import workloads
from fedfreq_simulations.planner.choices import Choice, Problem, best_local, best_sketch
from fedfreq_simulations.planner.options import READING, SETTINGS

_TRUST = {
    "distributed": "The server follows the protocol, and few nodes side with it (--colluders).",
    "central": "The server sees sums without noise, and is trusted with them.",
    "local": "Nobody beyond the user's own node: each report is private by itself.",
}


@dataclass(frozen=True)
class Plan:
    """``choices`` holds the recommended one first, and then the others by rising error."""

    choices: tuple[Choice, ...]
    users: int
    nodes: int
    domain_size: int
    top_frequency: float
    data: str
    notes: tuple[str, ...]

    @property
    def best(self) -> Choice:
        return self.choices[0]

    def command(self, choice: Choice | None = None) -> str:
        words = ["fedfreq", "run", self.data, "--out", "DIR"]
        for name, value in (choice or self.best).options.items():
            words += [flag(name), *map(str, value if isinstance(value, tuple) else [value])]
        return shlex.join(words)

    def __str__(self) -> str:
        rows = [
            (
                "",
                "protocol",
                "trust",
                "rounds",
                "shape",
                "cap",
                "largest error",
                "in 9 of 10",
                "upload",
            )
        ]
        for number, each in enumerate(self.choices, 1):
            rounds, bound = each.options["rounds"], each.options.get("max_items", "none")
            cohorts = f"{rounds:,} of {math.ceil(self.nodes / rounds):,} nodes"
            what = (f"{number}.", each.protocol, each.trust, cohorts, each.shape, str(bound))
            errors = (f"{each.max_error:.2g}", f"{each.sure_error:.2g}")
            rows.append((*what, *errors, f"{each.upload_bytes:,} B"))
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        table = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        trusts = dict.fromkeys(each.trust for each in self.choices)
        paragraphs = [
            [
                f"{self.users:,} users at {self.nodes:,} nodes, {self.domain_size:,} items. "
                f"The top frequency is {self.top_frequency:.2g}."
            ],
            table,
            [f"Recommended: 1. {self.command()}", *self.notes],
            ["Others:"] * (len(self.choices) > 1)
            + [f"  {n}. {self.command(each)}" for n, each in enumerate(self.choices[1:], 2)],
            ["Who must be trusted:", *(f"  {trust}: {_TRUST[trust]}" for trust in trusts)],
        ]
        return "\n\n".join("\n".join(lines) for lines in paragraphs if lines)

    __repr__ = __str__


def plan(
    sample: Any = None,
    *,
    domain_size: int | None = None,
    zipf: float | None = None,
    items_per_user: float | None = None,
    values: bool = False,
    max_upload: int | None = None,
    **options: Any,
) -> Plan:
    """Plan for users like those in ``sample`` (what `run` takes), or else for Zipf's law.

    ``options`` are those of a run. `cohort_size` and ``max_upload`` (bytes a node) are limits.
    Without `nodes` or `node_users`, each user is a node.
    """
    given = Options.of(options)
    changed = {k: v for k, v in vars(given).items() if v != getattr(Options(), k)}
    allowed = {*SETTINGS, *(("value_range",) if sample is None else READING)}
    if extra := sorted(changed.keys() - allowed):
        reason = "needs a sample" if extra[0] in READING else "is not an input of a plan"
        raise InputError(f"{flag(extra[0])} {reason}")
    _check("max_upload", max_upload, 1, 10**12)
    _check("domain_size", domain_size, 1, MAX_ITEMS)
    _check("zipf", zipf, 0, 10)
    _check("items_per_user", items_per_user, 1, min(domain_size or MAX_BOUND, MAX_BOUND))

    if sample is None:
        if not (given.users and domain_size):
            raise InputError("give --users and --domain-size, or a sample of the data")
        users, size, single_item = given.users, int(domain_size), (items_per_user or 1) == 1
        workload = workloads.assumed(users, size, 1 if zipf is None else zipf, items_per_user or 1)
        values, drawn = values or given.value_range is not None, False
    else:
        if zipf is not None or items_per_user or values:
            raise InputError("a sample takes the place of --zipf, --items-per-user and --values")
        dataset = workloads.sample(sample, given)
        if (size := int(domain_size or len(dataset.domain))) < len(dataset.domain):
            raise InputError(f"--domain-size is under the sample's {len(dataset.domain):,} items")
        name = sample if isinstance(sample, str) else None
        users = given.users or (builtin.NAME_USERS if name == "names" else dataset.users.total)
        workload, single_item = workloads.like(dataset, users), dataset.single_item
        values = dataset.domain.has_values
        drawn = users <= dataset.users.total or name in builtin.SYNTHETIC

    # Sizing asks a domain only for its length, and whether it has values.
    domain = Domain(("",) * size, np.broadcast_to([-1.0, 1.0], (size, 2)) if values else None)
    problem = Problem(
        workload, domain, single_item, _with_nodes(given, users), max_upload or math.inf
    )
    if not problem.fewest_rounds <= min(problem.nodes, MAX_ROUNDS):
        raise InputError(
            f"{problem.fewest_rounds:,} rounds are more than the nodes, or than {MAX_ROUNDS:,}: "
            "lower --rounds or raise --cohort-size"
        )
    if problem.fewest_rounds * (given.cohort_size or problem.nodes) < problem.nodes:
        raise InputError(f"{given.rounds} rounds of {given.cohort_size} cannot ask every node")
    settled = {"target_error", "cohort_size", "max_items", *([] if drawn else ["users"])}
    common = {name: value for name, value in changed.items() if name not in settled}
    common |= {"nodes": problem.nodes, "node_users": problem.options.node_users}
    choices = [replace(each, options=_tidy(common | each.options)) for each in _ranked(problem)]
    top = float(workload.holders().max(initial=0)) / users
    data = str(sample) if drawn and isinstance(sample, str | PathLike) else "DATA"
    return Plan(
        tuple(choices), users, problem.nodes, size, top, data, _notes(problem, choices[0], top)
    )


def _ranked(problem: Problem) -> list[Choice]:
    """Central noise is never recommended while a choice that needs less trust exists."""
    if math.isfinite(problem.options.epsilon):
        found = [
            *filter(None, (best_sketch(problem, "distributed"), best_sketch(problem, "central")))
        ]
        found += best_local(problem)
    else:  # a local protocol would send the users' pairs in the clear
        found = [*filter(None, [best_sketch(problem, "distributed")])] or [*best_local(problem)]
    found.sort(key=lambda each: each.max_error)
    if not found:
        raise InputError(
            f"no protocol fits in {problem.max_upload:,} bytes a node: raise --max-upload"
        )
    best = min(found, key=lambda each: each.options.get("noise") == "central")
    return [best, *(each for each in found if each is not best)]


def _with_nodes(given: Options, users: int) -> Options:
    nodes = given.nodes or math.ceil(users / (given.node_users or 1))
    if nodes > MAX_NODES:
        raise InputError(f"a query has at most {MAX_NODES:,} nodes: give --nodes or --node-users")
    if nodes * (given.node_users or users) < users:
        raise InputError(f"{nodes:,} nodes of {given.node_users:,} cannot hold {users:,} users")
    return replace(given, nodes=nodes, node_users=given.node_users or math.ceil(users / nodes))


def _notes(problem: Problem, best: Choice, top: float) -> tuple[str, ...]:
    target = problem.options.target_error
    notes = {
        "The error is about as large as the top frequency, so little will be learned: "
        "get more users, or raise --epsilon.": best.max_error > top / 2,
        f"This may miss --target-error {target}.": best.sure_error > (target or 1),
        "The sketch is left out: a secure sum needs 3 nodes a round.": (
            problem.nodes < 3 * problem.fewest_rounds
        ),
    }
    return tuple(note for note, applies in notes.items() if applies)


def _tidy(options: dict[str, Any]) -> dict[str, Any]:
    """Leave out what a run assumes anyway."""
    return {name: value for name, value in options.items() if value != getattr(Options(), name)}


def _check(name: str, value: float | None, low: float, high: float) -> None:
    if value is not None and not (
        isinstance(value, int | float | np.number) and low <= value <= high
    ):
        raise InputError(f"{flag(name)} must be a number from {low} to {high:,}, not {value!r}")
