"""Every option, defined once for the command line, the Python call, `flwr run` and study files."""

import difflib
import math
import numbers
import os
from collections.abc import Mapping
from dataclasses import Field, dataclass, field, fields
from typing import Any, Self

from fedfreq.errors import InputError

MAX_CELLS = 10_000_000
MAX_BOUND = 4096
MAX_NODES = 1_000_000
MAX_ROUNDS = 10_000


def _option(
    kind: type,
    default: Any,
    group: str,
    text: str,
    *,
    choices: tuple[str, ...] = (),
    low: float = 1,
    high: float = math.inf,
) -> Any:
    rules = {"kind": kind, "group": group, "help": text, "choices": choices, "range": (low, high)}
    return field(default=default, metadata=rules)


@dataclass(frozen=True, kw_only=True)
class Options:
    """The settings of one query. None means that fedfreq works the setting out."""

    user: str | None = _option(str, None, "Data", "User column; 'none' makes each row a user.")
    item: str | None = _option(str, None, "Data", "Item column: a name, or a number from 1.")
    value: str | None = _option(str, None, "Data", "Value column; 'none' ignores values.")
    count: str | None = _option(str, None, "Data", "Column of how many users a row stands for.")
    delimiter: str | None = _option(str, None, "Data", "What separates the columns.")
    value_range: tuple[float, float] | None = _option(
        tuple, None, "Data", "Public lowest and highest value; others are clipped."
    )
    domain: str | None = _option(str, None, "Data", "File that lists the possible items.")
    table: str | None = _option(str, None, "Data", "Which table deployed nodes read.")
    users: int | None = _option(int, None, "Data", "Draw this many users.", high=10**9)
    keys: int | None = _option(int, None, "Data", "Keys in a synthetic data set.", high=10**6)

    protocol: str = _option(
        str, "sketch", "Protocol", "sketch, privkv, privkvm, pckv or module:Class."
    )
    estimator: str = _option(str, "bayes", "Protocol", "bayes, median, mle, em or module:Class.")
    max_items: int | None = _option(
        int, None, "Protocol", "Most items that one user contributes.", high=MAX_BOUND
    )
    rows: int | None = _option(int, None, "Protocol", "Rows of the sketch.", high=64)
    width: int | None = _option(int, None, "Protocol", "Cells in a row.", low=2, high=MAX_CELLS)
    hashes: str = _option(
        str, "hybrid", "Protocol", "What rounds share.", choices=("hybrid", "shared", "fresh")
    )
    target_error: float | None = _option(
        float, None, "Protocol", "Largest acceptable error in any frequency.", low=1e-9, high=1
    )
    budget: str = _option(
        str, "tight", "Protocol", "How PrivKV splits epsilon.", choices=("tight", "paper")
    )
    passes: int = _option(int, 3, "Protocol", "How often PrivKVM asks each user.", high=100)
    variant: str = _option(
        str,
        "auto",
        "Protocol",
        "PrivKVM's form (real, virtual, adaptive) or PCKV's (unary, response).",
        choices=("auto", "real", "virtual", "adaptive", "unary", "response"),
    )

    epsilon: float = _option(float, 1.0, "Privacy", "A user's budget; inf adds no noise.", low=1e-3)
    delta: float = _option(
        float, 1e-6, "Privacy", "Chance that the guarantee fails.", low=1e-10, high=0.01
    )
    noise: str = _option(
        str, "distributed", "Privacy", "Who adds the noise.", choices=("distributed", "central")
    )
    adjacency: str = _option(
        str, "add-remove", "Privacy", "What is hidden.", choices=("add-remove", "replace")
    )
    aggregation: str = _option(
        str, "secure", "Privacy", "Whether vectors are masked.", choices=("secure", "plain")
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
    engine: str = _option(
        str, "auto", "Simulation", "Where the nodes run.", choices=("auto", "ray", "local")
    )
    workers: int | None = _option(int, None, "Simulation", "Number of Ray actors.", high=4096)
    ray_address: str | None = _option(str, None, "Simulation", "Join this Ray cluster.")
    seed: int | None = _option(
        int, None, "Simulation", "Make the run repeatable, and not private.", low=0, high=2**63 - 1
    )

    def __post_init__(self) -> None:
        for option in fields(self):
            value = getattr(self, option.name)
            checked = option.default if value is None else _checked(option, value)
            object.__setattr__(self, option.name, checked)
        if 50 < self.epsilon < math.inf:
            raise InputError("--epsilon is at most 50, or inf for no noise")
        if (self.rows or 1) * (self.width or 1) > MAX_CELLS:
            raise InputError(f"a sketch holds at most {MAX_CELLS:,} cells: lower --rows or --width")
        for first, second in _EXCLUSIVE:
            if getattr(self, first) is not None and getattr(self, second) is not None:
                raise InputError(f"give {flag(first)} or {flag(second)}, not both")
        if self.nodes and self.rounds and self.rounds > self.nodes:
            raise InputError(f"{self.rounds} rounds need more than {self.nodes} nodes")
        if self.ray_address and self.engine == "local":
            raise InputError("--ray-address needs --engine ray or auto")

    @classmethod
    def of(cls, settings: Mapping[str, Any]) -> Self:
        """Read settings whose names have hyphens or underscores. Empty text means unset."""
        known = [option.name for option in fields(cls)]
        given = {name.replace("-", "_"): value for name, value in settings.items()}
        for name in given.keys() - known:
            close = difflib.get_close_matches(name, known, 1)
            hint = f"; did you mean {close[0].replace('_', '-')!r}?" if close else ""
            raise InputError(f"there is no option {name.replace('_', '-')!r}{hint}")
        return cls(**{name: value for name, value in given.items() if value != ""})

    def as_json(self) -> dict[str, Any]:
        """The settings in a form that strict JSON holds and ``of`` reads back."""
        settings = {option.name: getattr(self, option.name) for option in fields(self)}
        return settings | ({"epsilon": "inf"} if math.isinf(self.epsilon) else {})


_EXCLUSIVE = (
    ("width", "target_error"),
    ("nodes", "node_column"),
    ("rounds", "round_column"),
    ("cohort_size", "round_column"),
)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _checked(option: "Field[Any]", value: Any) -> Any:
    kind, choices = option.metadata["kind"], option.metadata["choices"]
    low, high = option.metadata["range"]
    if kind is str:
        wanted = " or ".join(choices) or "text"
        fits = isinstance(value, str | int | os.PathLike) and (not choices or value in choices)
    elif kind is bool:
        wanted, fits = "true or false", isinstance(value, bool)
    elif kind is tuple:
        wanted = "two finite numbers, the lower first"
        ends = value.split() if isinstance(value, str) else value
        pair = [_number(end) for end in ends] if hasattr(ends, "__iter__") else []
        if fits := len(pair) == 2 and 0 < pair[1] - pair[0] < math.inf:
            value = map(float, pair)
    else:
        wanted = f"a {'whole ' if kind is int else ''}number from {low:g}"
        wanted += f" to {high:,}" if high < math.inf else ""
        number = _number(value)
        if fits := low <= number <= high and (kind is float or number % 1 == 0):
            value = number
    if not fits:
        raise InputError(f"{flag(option.name)} must be {wanted}, not {value!r}")
    return kind(value)


def _number(value: Any) -> float:
    """The value as a number, whole ones kept exact; NaN for anything else."""
    if isinstance(value, bool):
        return math.nan
    try:
        whole = isinstance(value, numbers.Integral) or str(value).isdigit()
        return int(value) if whole else float(value)
    except (TypeError, ValueError):
        return math.nan
