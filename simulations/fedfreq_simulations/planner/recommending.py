"""What to run, before any data is collected: protocol, rounds and sizes, with error and bytes."""

import math
import shlex
from collections.abc import Iterator
from dataclasses import dataclass
from os import PathLike
from typing import Any

import numpy as np

from fedfreq.data import builtin
from fedfreq.domain import DISCOVER, MAX_ITEMS, Domain
from fedfreq.errors import InputError
from fedfreq.option import Option, flag
from fedfreq.options import (
    COMMON,
    MAX_NODES,
    Options,
    built_in_options,
    discovering,
    distributed,
    normalised,
)
from fedfreq.privacy.guarantee import who_is_trusted
from fedfreq.protocols.bounding import MAX_BOUND
from fedfreq.protocols.registry import BUILT_IN, protocol_named
from fedfreq.simulation.datasets import is_built_in
from fedfreq_simulations.planner import workloads
from fedfreq_simulations.planner.choices import Choice, Problem
from fedfreq_simulations.planner.options import READING, SETTINGS

_HEADER = ("", "protocol", "trust", "rounds", "shape", "bound")
_STRINGS = 100_000  # distinct ones that users are taken to draw from, where no list counts them
_ALIKE = 1.03  # errors within this ratio are closer than a forecast can tell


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
    needs_list: bool = False

    @property
    def best(self) -> Choice:
        return self.choices[0]

    def command(self, choice: Choice | None = None) -> str:
        words = ["fedfreq", "run", self.data, "--out", "DIR"]
        options = (choice or self.best).options
        words += ["--domain", "LIST"] * (self.needs_list and "domain" not in options)
        for name, value in options.items():
            values = [*map(str, value if isinstance(value, tuple) else [value])]
            outside = ["--set", f"{flag(name)[2:]}={' '.join(values)}"]
            words += [flag(name), *values] if name in built_in_options() else outside
        return shlex.join(words)

    def __str__(self) -> str:
        rows = [(*_HEADER, "largest error", "in 9 of 10", "upload")]
        for number, each in enumerate(self.choices, 1):
            rounds, bound = each.options["rounds"], each.options.get("max_items", "none")
            cohorts = f"{rounds:,} of {math.ceil(self.nodes / rounds):,} nodes"
            what = (f"{number}.", each.protocol, each.trust, cohorts, each.shape, str(bound))
            errors = (f"{each.max_error:.2g}", f"{each.sure_error:.2g}")
            rows.append((*what, *errors, f"{each.upload_bytes:,} B"))
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        table = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        trusts = {
            each.trust: who_is_trusted(each.trust, each.options.get("trust_mode"))
            for each in self.choices
        }
        paragraphs = [
            [
                f"{self.users:,} users at {self.nodes:,} nodes, {self.domain_size:,} items. "
                f"The top frequency is {self.top_frequency:.2g}."
            ],
            table,
            [f"Recommended: 1. {self.command()}", *self.notes],
            ["Others:"] * (len(self.choices) > 1)
            + [f"  {n}. {self.command(each)}" for n, each in enumerate(self.choices[1:], 2)],
            ["Who must be trusted:", *(f"  {trust}: {who}" for trust, who in trusts.items())],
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
    local: bool = False,
    **options: Any,
) -> Plan:
    """Plan for users like those in ``sample`` (what `run` takes), or else for Zipf's law.

    ``options`` are those of a run. `cohort_size` and ``max_upload`` (bytes a node) are limits.
    Without `protocol`, fedfreq's own are compared, or its ``local`` ones. Without a list or a
    ``domain_size``, the items are to be discovered. Without `nodes` or `node_users`, each user is
    a node.
    """
    settings = {name: value for name, value in normalised(options).items() if value is not None}
    allowed = {*SETTINGS, *(("value_range",) if sample is None else READING)}
    allowed |= {"domain"} if settings.get("domain") == DISCOVER else set()
    for name in sorted(settings.keys() & COMMON.keys() - allowed):
        reason = "needs a sample" if name in READING else "is not an input of a plan"
        raise InputError(f"{flag(name)} {reason}")
    if not (domain_size or local or is_built_in(sample)):
        settings = discovering(settings)
    candidates = _candidates(settings, local)
    given = candidates[0]
    discovers = given.protocol_class.discovers
    max_upload = Option(int, low=1, high=10**12).checked("max_upload", max_upload)
    domain_size = Option(int, low=1, high=MAX_ITEMS).checked("domain_size", domain_size)
    zipf = Option(float, low=0, high=10).checked("zipf", zipf)
    most = min(domain_size or MAX_BOUND, MAX_BOUND)
    items_per_user = Option(float, low=1, high=most).checked("items_per_user", items_per_user)

    if sample is None:
        domain_size = domain_size or _STRINGS * discovers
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
        named = sample if isinstance(sample, str) else None
        users = given.users or (builtin.NAME_USERS if named == "names" else dataset.users.total)
        workload, single_item = workloads.like(dataset, users), dataset.single_item
        values = dataset.domain.has_values
        drawn = users <= dataset.users.total or named in builtin.SYNTHETIC

    # Sizing asks a domain only for its length, and whether it has values.
    domain = Domain(("",) * size, np.broadcast_to([-1.0, 1.0], (size, 2)) if values else None)
    if discovers:
        domain = Domain.unlisted((-1, 1) if values else None)
    if values and len(candidates) > 1:
        candidates = [each for each in candidates if each.protocol_class.gives_means]
    problem = Problem(workload, domain, single_item, max_upload or math.inf)
    fleet: dict[str, Any] = _fleet(given, users) | {"users": given.users if drawn else None}
    choices = _ranked([*_choices(problem, [each.changed(**fleet) for each in candidates])])
    if not choices:
        raise InputError("no protocol fits so few nodes or bytes: raise --max-upload or --nodes")
    top = float(workload.holders().max(initial=0)) / users
    data = str(sample) if drawn and isinstance(sample, str | PathLike) else "DATA"
    target = given.own.get("target_error")
    notes = {
        "The error is about as large as the top frequency, so little will be learned: "
        "get more users, or raise --epsilon.": choices[0].max_error > top / 2,
        f"This may miss --target-error {target}.": choices[0].sure_error > (target or 1),
        "Discovery needs no list of items. With a public one, in --domain or --domain-size, the "
        "error is smaller and other protocols can serve.": discovers,
        "No secure sum fits: it needs 3 nodes a round, and room for its keys.": (
            not given.local and all(each.trust == "local" for each in choices)
        ),
    }
    needs_list = not (is_built_in(sample) or given.pooled or discovers) and (
        sample is None or bool(domain_size)
    )
    said = tuple(note for note, applies in notes.items() if applies)
    return Plan(tuple(choices), users, fleet["nodes"], size, top, data, said, needs_list)


def _candidates(settings: dict[str, Any], local: bool) -> list[Options]:
    """The given protocol, or else those of fedfreq's own that suit the domain."""
    discovers = settings.get("domain") == DISCOVER
    kinds = {name: protocol_named(name) for name in BUILT_IN}
    names = [n for n, kind in kinds.items() if kind.discovers == discovers and kind.local >= local]
    names = [settings["protocol"]] if "protocol" in settings else names
    found = [*map(Options.of, distributed([settings | {"protocol": name} for name in names]))]
    if not found or local > found[0].local:
        raise InputError("--local is for local protocols, which need a list of items")
    return found


def _choices(problem: Problem, candidates: list[Options]) -> Iterator[Choice | None]:
    """Local reports need no masks. Other protocols may have either kind of noise."""
    for each in candidates:
        forms = (
            [{"aggregation": "plain", "trust_mode": None}]
            if each.local
            else [{}, {"noise": "central"}]
        )
        for form in forms[: 1 + (math.isfinite(each.epsilon) and not each.aggregator.whole_noise)]:
            try:
                yield problem.forecast(each.changed(**form))
            except NotImplementedError:
                if len(candidates) == 1:
                    yield problem.simulate(each.changed(**form))


def _ranked(choices: list[Choice | None]) -> list[Choice]:
    """Central noise is never recommended while a choice that needs less trust exists.

    Of local protocols with about the least error, the one that sends the fewest bytes is.
    """
    found = sorted(filter(None, choices), key=lambda each: each.max_error)
    if any(each.options.get("epsilon") == "inf" for each in found):
        # A plain report would show the users' pairs in the clear.
        found = [each for each in found if "aggregation" not in each.options] or found
    best = min(found, key=lambda each: "noise" in each.options, default=None)
    if best and best.trust == "local":
        near = (c for c in found if c.trust == "local" and c.max_error <= _ALIKE * best.max_error)
        best = min(near, key=lambda each: each.upload_bytes)
    return sorted(found, key=lambda each: each is not best)


def _fleet(given: Options, users: int) -> dict[str, Any]:
    nodes = given.nodes or math.ceil(users / (given.node_users or 1))
    if nodes > MAX_NODES:
        raise InputError(f"a query has at most {MAX_NODES:,} nodes: give --nodes or --node-users")
    if nodes * (given.node_users or users) < users:
        raise InputError(f"{nodes:,} nodes of {given.node_users:,} cannot hold {users:,} users")
    return {"nodes": nodes, "node_users": given.node_users or math.ceil(users / nodes)}
