"""From a study's axes and cases to its points: every combination of settings, checked."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from fedfreq.errors import InputError
from fedfreq.option import Option
from fedfreq.options import Options, distributed, normalised
from fedfreq.protocols.registry import estimator_named
from fedfreq.simulation.model import nodes_asked
from fedfreq.users import MAX_USERS
from fedfreq_simulations.studies.columns import COLUMNS, EXTRAS, KNOWN, NOT_SETTINGS, OPTIONS

SIZINGS = ("worst-case", "instance")
DEFAULT_THRESHOLD = 0.001
# A sweep's digest always has these, and any later setting only where the study changes it.
_FIRST_OPTIONS = (
    *("user", "item", "value", "count", "delimiter", "value_range", "domain", "users", "keys"),
    *("protocol", "estimator", "epsilon", "delta", "noise", "adjacency", "aggregation"),
    *("colluders", "max_dropout", "neighbours", "nodes", "rounds", "cohort_size", "node_users"),
    *("node_column", "round_column", "dropout", "max_items", "rows", "width", "hashes"),
    *("target_error", "budget", "passes", "variant"),
)
_FIRST_EXTRAS = ("data", "masks", "sizing", "threshold", "value_range")
_USERS_PER_NODE = Option(int, low=1, high=MAX_USERS)
_FIRST_DEFAULTS = {"estimator": "bayes", "adjacency": "add-remove", "hashes": "hybrid"}


@dataclass(frozen=True)
class Point:
    """``labels`` is its place on each axis. ``settings`` has EXTRAS and the options that apply.

    ``given`` has the options as the study gave them, applying or not.
    """

    labels: dict[str, Any]
    settings: dict[str, Any]
    given: dict[str, Any]

    def identity(self) -> dict[str, Any]:
        """The settings in the form that a sweep's digest has, which no release may change."""
        known = {name: KNOWN[name].checked(name, self.given.get(name)) for name in OPTIONS}
        known = {k: v for k, v in known.items() if k in _FIRST_OPTIONS or v != KNOWN[k].default}
        fixed = {name: known[name] or usual for name, usual in _FIRST_DEFAULTS.items()}
        return (
            {k: v for k, v in self.given.items() if k not in OPTIONS}
            | known
            | fixed
            | {k: self.settings[k] for k in _FIRST_EXTRAS}
            | {k: self.settings[k] for k in EXTRAS if self.settings[k] is not None}
        )


def count(table: Mapping[str, Any]) -> int:
    """How many points ``table`` spans, without making them."""
    return math.prod(
        sum(count(value) if isinstance(value, Mapping) else 1 for value in values)
        for name, values in table.items()
        if is_axis(name, values)
    )


def points(table: Mapping[str, Any]) -> Iterator[Point]:
    seen = set()
    spanned = list(_expand(list(table.items()), {}, {}))
    given = [normalised({k: v for k, v in each.items() if k not in EXTRAS}) for _, each in spanned]
    for (labels, whole), each, options in zip(spanned, given, distributed(given), strict=True):
        try:
            settings = _checked(options, {name: whole.get(name) for name in EXTRAS})
        except InputError as error:
            raise InputError(f"at {describe(labels)}: {error}" if labels else str(error)) from None
        labels = {name: _label(settings.get(name, at)) for name, at in labels.items()}
        if repr(labels) in seen:
            raise InputError(f"the study has {describe(labels)} twice")
        seen.add(repr(labels))
        yield Point(labels, settings, each)


def describe(labels: Mapping[str, Any]) -> str:
    """Names speak for themselves, and numbers follow their axis: `hybrid, width 500`."""

    def one(axis: str, at: Any) -> str:
        if (axis, at) == ("epsilon", "inf"):
            return "no noise"
        named = isinstance(at, str) and at != "auto"
        return at if named else f"{axis.replace('_', ' ')} {shown(at)}"

    return ", ".join(one(axis, at) for axis, at in labels.items())


def shown(value: Any) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, int | float):
        return f"{value:,.0f}" if 100 <= abs(value) < math.inf else f"{value:.3g}"
    return "" if value is None else str(value)


def is_axis(name: str, values: Any) -> bool:
    if not isinstance(values, list | tuple | range):
        return False
    return not takes_list(name) or any(isinstance(v, list | tuple) for v in values)


def takes_list(name: str) -> bool:
    """One value of such a setting is a list, so an axis of it is a list of lists."""
    return key(name) in KNOWN and KNOWN[key(name)].kind in (tuple, list)


def key(name: str) -> str:
    return str(name).replace("-", "_")


def _expand(
    entries: list[tuple[str, Any]], labels: dict[str, Any], given: dict[str, Any]
) -> Iterator[tuple[dict[str, Any], dict[str, Any]]]:
    """A list is an axis. A table in a list sets several things at once, and may hold lists too."""
    if not entries:
        yield labels, given
        return
    (name, values), rest = entries[0], entries[1:]
    name = key(name)
    if name in labels:
        raise InputError(f"{name} is an axis, so nothing else may set it")
    if not is_axis(name, values):
        yield from _expand(rest, labels, given | {name: values})
        return
    places = [v.get("name") if isinstance(v, Mapping) else v for v in values]
    if not places or len(set(map(repr, places))) < len(places):
        raise InputError(f"the axis {name} needs one or more values, each with its own name")
    for value, place in zip(values, places, strict=True):
        if not isinstance(value, Mapping):
            yield from _expand(rest, labels | {name: place}, given | {name: value})
            continue
        if name in COLUMNS or not isinstance(place, str):
            raise InputError(
                f"each table of the axis {name} needs a name as text, and the axis itself a name "
                "that is no setting or column"
            )
        inner = [entry for entry in value.items() if entry[0] != "name"]
        for clash in {key(name) for name, _ in inner} & {key(name) for name, _ in rest}:
            raise InputError(f"{clash} is an axis, so nothing else may set it")
        yield from _expand(inner + rest, labels | {name: place}, given)


def _checked(given: dict[str, Any], own: dict[str, Any]) -> dict[str, Any]:
    for name in given.keys() & NOT_SETTINGS:
        raise InputError(f"{name.replace('_', '-')} is no setting of a trial")
    options = Options.of(given)
    own["users_per_node"] = _USERS_PER_NODE.checked("users_per_node", own["users_per_node"])
    options = _populated(options, own["users_per_node"])
    protocol, target = options.protocol_class, options.own.get("target_error")
    estimator_named(protocol, options.estimator)
    if not own["data"] or not isinstance(own["data"], str):
        raise InputError("data must name a file, a built-in set or one of the study's inputs")
    if not isinstance(own["masks"], bool | None):
        raise InputError(f"masks must be true or false, not {own['masks']!r}")
    if own["sizing"] and not (own["sizing"] in SIZINGS and (target or "width" not in options.own)):
        raise InputError(f"sizing must be {' or '.join(SIZINGS)}, and needs a target-error")
    if own["threshold"] is None:
        own["threshold"] = target or DEFAULT_THRESHOLD
    if type(own["threshold"]) not in (int, float) or not 0 <= own["threshold"] <= 1:
        raise InputError(f"threshold must be a number from 0 to 1, not {own['threshold']!r}")
    settings = {k: v for k, v in options.as_json().items() if k not in NOT_SETTINGS} | own
    return settings | {
        "epsilon": options.epsilon,
        "estimator": options.estimator or protocol.default_estimator(),
        "value_range": options.value_range and " ".join(map(repr, options.value_range)),
        "masks": bool(own["masks"]),
        "sizing": own["sizing"] if target else None,
    }


def _populated(options: Options, users_per_node: int | None) -> Options:
    """Where the nodes are given, they set the users. Otherwise a trial works out the nodes."""
    if not users_per_node:
        return options
    if options.node_column:
        raise InputError("give users-per-node or node-column, not both")
    if not (nodes := nodes_asked(options)):
        return options
    if options.users:
        raise InputError("users-per-node and the nodes set the users: leave users unset")
    return options.changed(users=nodes * users_per_node)


def _label(value: Any) -> Any:
    """Strict JSON has no infinity. An empty value left the setting to fedfreq."""
    return "auto" if value is None else "inf" if value == math.inf else value
