"""A query's options, for the command line, the Python calls, `flwr run` and study files."""

import difflib
import math
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from types import SimpleNamespace
from typing import Any, Self

from fedfreq.breakdown import Breakdown
from fedfreq.domain import DISCOVER, FREQUENCY
from fedfreq.errors import InputError, quoted
from fedfreq.option import Option, flag, number_entries
from fedfreq.protocols.base import Protocol
from fedfreq.protocols.registry import BUILT_IN, protocol_named
from fedfreq.summation import AGGREGATORS, MODES, Aggregator

MAX_NODES = 1_000_000
MAX_ROUNDS = 10_000
DISTRIBUTION, DISCOVERY = "distribution", "discovery"
_QUANTILES, _MOST_QUANTILES = (0.05, 0.25, 0.5, 0.75, 0.95), 100
_GIVE_A_LIST = "give --domain FILE, or --domain data to list the data's items, which is not private"


def _option(kind: type, default: Any, group: str, text: str, low: float = 1, **rules: Any) -> Any:
    option = Option(kind, default, text, low=low, group=group, **rules)
    return field(default=default, metadata={"option": option})


@dataclass(frozen=True, kw_only=True)
class Options:
    """The settings of one query. None means that fedfreq works the setting out.

    ``own`` holds the options that the protocol declares.
    """

    user: str | None = _option(str, None, "Data", "User column; 'none' makes each row a user.")
    item: str | None = _option(
        str, None, "Data", "Item column: a name, a number from 1, or 'none'."
    )
    value: str | None = _option(str, None, "Data", "Value column; 'none' ignores values.")
    count: str | None = _option(str, None, "Data", "Column of how many users a row stands for.")
    delimiter: str | None = _option(str, None, "Data", "What separates the columns.")
    encoding: str | None = _option(str, None, "Data", "Of a text file, such as cp1251.")
    value_range: tuple[float, float] | None = _option(
        tuple, None, "Data", "Public lowest and highest value; others are clipped."
    )
    domain: str | None = _option(
        str,
        None,
        "Data",
        "File that lists the possible items. Without it, frequent ones are discovered.",
    )
    table: str | None = _option(str, None, "Data", "Which table deployed nodes read.")
    users: int | None = _option(int, None, "Data", "Draw this many users.", high=10**9)
    keys: int | None = _option(int, None, "Data", "Keys in a synthetic data set.", high=10**6)

    statistic: str | None = _option(
        str, None, "Question", "What to estimate.", choices=(FREQUENCY, "total", DISTRIBUTION)
    )
    by: str | None = _option(str, None, "Question", "Column to break the answer down by.")
    groups: str | None = _option(list, None, "Question", "Public groups for --by, or their file.")
    edges: str | None = _option(list, None, "Question", "Edges of the bands for --by.")
    quantiles: str | None = _option(list, None, "Question", "Quantiles of a distribution.")
    like: str | None = _option(str, None, "Question", "Reuse the sizes of the run in this folder.")

    protocol: str = _option(str, "sketch", "Protocol", f"{', '.join(BUILT_IN)} or module:Class.")
    estimator: str | None = _option(str, None, "Protocol", "One of the protocol's, or module:name.")
    own: Mapping[str, Any] = field(default_factory=dict)

    epsilon: float = _option(float, 1.0, "Privacy", "A user's budget; inf adds no noise.", low=1e-3)
    delta: float = _option(
        float, 1e-6, "Privacy", "Chance that the guarantee fails.", low=1e-10, high=0.01
    )
    noise: str = _option(
        str, "distributed", "Privacy", "Who adds the noise.", choices=("distributed", "central")
    )
    adjacency: str = _option(
        str, None, "Privacy", "What is hidden.", choices=("add-remove", "replace")
    )
    aggregation: str = _option(
        str, "secure", "Privacy", "Whether vectors are masked.", choices=("secure", "plain")
    )
    trust_mode: str | None = _option(
        str, None, "Privacy", "What the nodes rely on.", choices=tuple(MODES)
    )
    colluders: float = _option(
        float, 0.05, "Privacy", "Share of a cohort that may side with the server.", low=0, high=0.45
    )
    max_dropout: float = _option(
        float, 0.10, "Privacy", "Share of a cohort that may drop out.", low=0, high=0.45
    )
    neighbours: int | None = _option(int, None, "Privacy", "Peers a node masks with.", low=2)

    nodes: int | None = _option(int, None, "Rounds", "Number of nodes.", high=MAX_NODES)
    rounds: int | None = _option(int, None, "Rounds", "Number of cohorts.", high=MAX_ROUNDS)
    cohort_size: int | None = _option(int, None, "Rounds", "Most nodes in a round.")
    node_users: int | None = _option(
        int, None, "Rounds", "Public bound on a node's users; it narrows the cells.", high=10**9
    )
    timeout: float = _option(
        float, 120.0, "Rounds", "Seconds to wait for nodes, and for each stage.", low=0.01, high=1e6
    )
    resume: bool = _option(bool, False, "Rounds", "Go on with the run saved in the output folder.")

    node_column: str | None = _option(str, None, "Simulation", "Column that names a user's node.")
    round_column: str | None = _option(str, None, "Simulation", "Column that names a user's round.")
    dropout: float = _option(
        float, 0.0, "Simulation", "Chance that a node drops out of a round.", low=0, high=1
    )
    attack: str | None = _option(
        str, None, "Simulation", "What fake users send: random, input, maximal or module:name."
    )
    attackers: float | None = _option(
        float, None, "Simulation", "Share of all users who are fake.", low=0, high=0.9
    )
    targets: str | None = _option(list, None, "Simulation", "Items that fake users promote: a,b.")
    engine: str = _option(
        str, "auto", "Simulation", "Where the nodes run.", choices=("auto", "ray", "local")
    )
    workers: int | None = _option(int, None, "Simulation", "Number of Ray actors.", high=4096)
    ray_address: str | None = _option(str, None, "Simulation", "Join this Ray cluster.")
    seed: int | None = _option(
        int, None, "Simulation", "Make the run repeatable, and not private.", low=0, high=2**63 - 1
    )

    def __post_init__(self) -> None:
        for name, option in COMMON.items():
            object.__setattr__(self, name, option.checked(name, getattr(self, name)))
        if unused := inapplicable(self.as_json()):
            raise InputError(next(iter(unused.values())))
        object.__setattr__(self, "protocol", _protocol_name(vars(self)))
        self._check_question()
        declared = self.protocol_class.options
        own = {name: option.checked(name, self.own.get(name)) for name, option in declared.items()}
        object.__setattr__(self, "own", own)
        if self.adjacency is None:
            object.__setattr__(self, "adjacency", "replace" if self.local else "add-remove")
        self.for_protocol()
        if 50 < self.epsilon < math.inf:
            raise InputError("--epsilon is at most 50, or inf for no noise")
        given = self.as_json()
        for first, second in _EXCLUSIVE:
            if given.get(first) is not None and given.get(second) is not None:
                raise InputError(f"give {flag(first)} or {flag(second)}, not both")
        if self.trust_mode and self.aggregation != "secure":
            raise InputError(f"give --trust-mode or --aggregation {self.aggregation}, not both")
        if self.aggregator.whole_noise and self.noise == "central":
            raise InputError(
                f"--trust-mode {self.trust_mode} leaves no noise for the server to add"
            )
        if self.aggregator.signed and self.neighbours:
            raise InputError("nodes with a roster mask all pairs: leave --neighbours unset")
        if self.nodes and self.rounds and self.rounds > self.nodes:
            raise InputError(f"{self.rounds} rounds need more than {self.nodes} nodes")
        if self.ray_address and self.engine == "local":
            raise InputError("--ray-address needs --engine ray or auto")

    def _check_question(self) -> None:
        protocol, statistic = self.protocol_class, self.statistic or FREQUENCY
        if protocol.discovers != (self.domain == DISCOVER):
            if not protocol.discovers:
                raise InputError(f"{self.protocol} cannot discover the items: {_GIVE_A_LIST}")
            if self.domain:
                raise InputError(f"{self.protocol} finds the items itself: leave --domain unset")
            object.__setattr__(self, "domain", DISCOVER)
        if self.pooled and self.domain:
            raise InputError("--item none makes all rows one item: leave --domain unset")
        if statistic != FREQUENCY:
            if not protocol.measure:
                mend = _GIVE_A_LIST if protocol.discovers else "use --protocol sketch"
                raise InputError(f"{self.protocol} cannot serve --statistic {statistic}: {mend}")
            if self.estimator not in (None, protocol.default_estimator()):
                raise InputError(f"--statistic {statistic} has its own estimator, and no other")
        if self.own.get("target_error") and (self.by or statistic != FREQUENCY):
            raise InputError("--target-error is for plain frequencies, not for --by or --statistic")
        if self.by and not protocol.breaks_down:
            raise InputError(f"{self.protocol} cannot serve --by: use --protocol sketch")
        if bool(self.by) != bool(self.groups or self.edges):
            raise InputError("--by COLUMN goes with the public --groups a,b,c or --edges 0,18,65")
        if self.by and self.edges:
            Breakdown(self.by, edges=number_entries("edges", self.edges))
        if self.quantiles and statistic != DISTRIBUTION:
            raise InputError("--quantiles is for --statistic distribution")
        if len(self.levels) > _MOST_QUANTILES or not all(0 < q < 1 for q in self.levels):
            raise InputError(
                f"--quantiles takes up to {_MOST_QUANTILES} numbers above 0 and below 1"
            )

    @classmethod
    def of(cls, settings: Mapping[str, Any]) -> Self:
        """Read settings whose names have hyphens or underscores. Empty text means unset."""
        given = normalised(settings)
        own = {name: given.pop(name) for name in list(given) if name not in COMMON}
        return cls(**given, own=own)

    def as_json(self) -> dict[str, Any]:
        """The settings in a form that strict JSON holds and ``of`` reads back."""
        settings = {**{name: getattr(self, name) for name in COMMON}, **self.own}
        return {name: "inf" if value == math.inf else value for name, value in settings.items()}

    def changed(self, **settings: Any) -> Self:
        return self.of(self.as_json() | settings)

    def for_protocol(self) -> SimpleNamespace:
        """All that the protocol is told: the privacy budget, and its own options."""
        own = self.protocol_class.settle(dict(self.own), self.estimator)
        budget = {"epsilon": self.epsilon, "delta": self.delta, "adjacency": self.adjacency}
        return SimpleNamespace(**budget, **own)

    @cached_property
    def protocol_class(self) -> type[Protocol]:
        return protocol_named(self.protocol)

    @property
    def pooled(self) -> bool:
        return (self.item or "").strip().casefold() == "none"

    @property
    def levels(self) -> tuple[float, ...]:
        """The quantiles to report, in rising order."""
        given = self.quantiles and number_entries("quantiles", self.quantiles)
        return tuple(sorted(set(given or _QUANTILES)))

    @property
    def local(self) -> bool:
        return self.protocol_class.local

    @property
    def aggregator(self) -> Aggregator:
        return AGGREGATORS[self.aggregator_name]

    @property
    def aggregator_name(self) -> str:
        """Without a mode, that of a simulation. A deployment settles one at its handshake."""
        return MODES[self.trust_mode] if self.trust_mode else self.aggregation

    @property
    def aggregator_choices(self) -> tuple[str, ...]:
        """The aggregators that could serve, the best first. Local reports need no mode."""
        if self.trust_mode or self.aggregation != "secure" or self.local:
            return (self.aggregator_name,)
        noised = self.noise != "central" and math.isfinite(self.epsilon)
        return tuple(
            name
            for name in MODES.values()
            if (noised or not AGGREGATORS[name].whole_noise)
            and not (self.neighbours and AGGREGATORS[name].signed)
        )


COMMON: dict[str, Option] = {f.name: f.metadata["option"] for f in fields(Options) if f.metadata}
"""The options that do not belong to a protocol."""

_EXCLUSIVE = (
    ("groups", "edges"),
    ("like", "target_error"),
    ("nodes", "node_column"),
    ("rounds", "round_column"),
    ("cohort_size", "round_column"),
)
# A local report brings its own noise, and does not hide that its user is there.
_NOT_LOCAL = {"noise": "central", "adjacency": "add-remove"}


def built_in_options() -> dict[str, Option]:
    """The common options, and those of fedfreq's own protocols with all their choices."""
    options = dict(COMMON)
    for protocol in BUILT_IN:
        for name, option in protocol_named(protocol).options.items():
            choices = dict.fromkeys(options.get(name, option).choices + option.choices)
            options[name] = replace(option, choices=tuple(choices))
    return options


def normalised(settings: Mapping[str, Any]) -> dict[str, Any]:
    """With underscores in the names, None for empty text, and the pairs in `set` spelled out."""
    given = dict(settings)
    pairs = given.pop("set", None) or ()
    try:
        pairs = shlex.split(pairs) if isinstance(pairs, str) else pairs
        assigned = dict(pair.split("=", 1) for pair in pairs)
    except (AttributeError, TypeError, ValueError):
        raise InputError(f"--set takes NAME=VALUE, not {quoted(settings['set'])}") from None
    named = [(name.replace("-", "_"), value) for name, value in (given | assigned).items()]
    unset = dict.fromkeys(name for name, _ in named)
    return unset | {name: value for name, value in named if value is not None and value != ""}


def discovering(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The settings, with discovery in place of a sketch that has no list and must be private."""
    given = normalised(settings)
    checked = {name: COMMON[name].checked(name, given.get(name)) for name in ("epsilon", "item")}
    unlisted = not given.get("domain") and not Options(item=checked["item"]).pooled
    if unlisted and _protocol_name(given) == "sketch" and math.isfinite(checked["epsilon"]):
        given["domain"] = DISCOVER
    return given


def _protocol_name(settings: Mapping[str, Any]) -> str:
    name: str = COMMON["protocol"].checked("protocol", settings.get("protocol"))
    return DISCOVERY if name == "sketch" and settings.get("domain") == DISCOVER else name


def _either(names: Sequence[str]) -> str:
    return " or ".join(filter(None, (", ".join(names[:-1]), names[-1])))


def distributed(queries: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """Each query's ``normalised`` settings that apply to it. Each must apply to some query."""
    unused = [inapplicable(settings) for settings in queries]
    kept = [
        {k: v for k, v in q.items() if k not in u} for q, u in zip(queries, unused, strict=True)
    ]
    applied = {repr(entry) for settings in kept for entry in settings.items()}
    for settings, errors in zip(queries, unused, strict=True):
        for name in (name for name in errors if repr((name, settings[name])) not in applied):
            raise InputError(errors[name])
    return kept


def inapplicable(settings: Mapping[str, Any]) -> dict[str, str]:
    """The ``normalised`` settings that their protocol does not take, each with its error."""
    name = _protocol_name(settings)
    protocol = protocol_named(name)
    for clash in protocol.options.keys() & {*COMMON, "set", "data", "out"}:
        raise InputError(f"{name} declares the option {clash!r}, which is fedfreq's own")

    def takes(protocol: type[Protocol], key: str) -> bool:
        if key in _NOT_LOCAL:
            return not (protocol.local and settings[key] == _NOT_LOCAL[key])
        return key in COMMON or key in protocol.options

    errors = {}
    for key in (key for key in settings if not takes(protocol, key)):
        if takers := [other for other in BUILT_IN if takes(protocol_named(other), key)]:
            given = f"{flag(key)} {_NOT_LOCAL.get(key, '')}".strip()
            if settings[key] is not None:
                errors[key] = f"{given} is for --protocol {_either(takers)}, not {name}"
                errors[key] += f": {_GIVE_A_LIST}" * protocol.discovers
        else:
            close = difflib.get_close_matches(key, [*built_in_options(), *protocol.options], 1)
            hint = f"; did you mean {close[0].replace('_', '-')!r}?" if close else ""
            errors[key] = f"there is no option {quoted(key.replace('_', '-'))}{hint}"
    return errors
