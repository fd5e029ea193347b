"""A result in plain words, for terminals, logs, notebooks and reports."""

from collections.abc import Mapping, Sequence
from typing import Any

from fedfreq.privacy.guarantee import Guarantee

_NOTABLE = 0.05
_CLEANING = {
    "outside": "outside the domain",
    "missing": "with no usable value",
    "clipped": "clipped to the range",
    "repeated": "repeated",
}


def warnings(info: Mapping[str, Any]) -> list[str]:
    """What a reader must know before the numbers."""
    lines = [f"Not private. {reason}" for reason in info["not_private_because"]]
    left_out = info.get("pairs_left_out") or 0
    low, high = left_out if isinstance(left_out, list) else (left_out, left_out)
    if low > _NOTABLE:
        share = " to ".join(dict.fromkeys((f"{low:.0%}", f"{high:.0%}")))
        lines.append(
            f"Warning: the bound of {info['max_items']} a user left out {share} of the pairs, so "
            "estimates may be low and intervals are wide. A higher --max-items keeps more, and "
            "adds noise."
        )
    return lines + [f"Warning: {warning}" for warning in info["warnings"]]


def account(info: Mapping[str, Any]) -> dict[str, str]:
    """By heading: what was spent and sent, who was counted, and a simulation's error."""
    rounds = f"{info['rounds']} round{'s' * (info['rounds'] > 1)}{' and a pilot' * info['pilot']}"
    method = info["protocol"]
    if info["rows"]:
        shape = f"{info['rows']} x {info['width']:,} cells"
        method += f", {'one cell an item' if info.get('one_cell_an_item') else shape}"
    if info.get("max_items"):
        method += f", at most {info['max_items']} item{'s' * (info['max_items'] > 1)} a user"
    entries = Guarantee.from_json(info).terms() | {
        "Counted": f"about {info['users']:,} users at {info['nodes_counted']:,} of "
        f"{info['nodes']:,} nodes, in {rounds}.",
        "Method": f"{method}, read by {info['estimator']}.",
        "Traffic": f"a node sent {info['upload_bytes_per_node']:,} bytes and received "
        f"{info['download_bytes_per_node']:,}.",
    }
    return entries | (_simulated(info["simulation"]) if "simulation" in info else {})


def _simulated(simulation: Mapping[str, Any]) -> dict[str, str]:
    error, cleaning = simulation["error"], simulation["cleaning"]
    scores = [f"largest {error['max_error']:.2g}"] + [
        f"MSE of {name} {error[f'mse_{name}']:.2g} "
        f"(best constant guess {error[f'constant_mse_{name}']:.2g})"
        for name in ("frequency", "mean")
        if f"mse_{name}" in error
    ]
    met = [f"{cleaning[name]:,} {words}" for name, words in _CLEANING.items() if cleaning.get(name)]
    entries = {"Error": f"{', '.join(scores)}. The truth and the error are not private."}
    return entries | ({"Rows": f"{', '.join(met)}."} if met else {})


def cells(rows: Sequence[Mapping[str, Any]]) -> list[list[str]]:
    """A header, then the given rows of a result's table, as text."""

    def number(value: float | None, style: str) -> str:
        return "" if value is None else format(value, style)

    def between(low: float | None, high: float | None, style: str) -> str:
        return "" if low is None else f"{number(low, style)} to {number(high, style)}"

    columns = [
        ("item", [printable(row["item"]) for row in rows]),
        ("frequency", [number(row["frequency"], ".5f") for row in rows]),
        ("95% interval", [between(row["low"], row["high"], ".5f") for row in rows]),
        ("truth", [number(row.get("true_frequency"), ".5f") for row in rows]),
        ("count", [number(row["count"], ",.0f") for row in rows]),
        ("mean", [number(row.get("mean"), ".4g") for row in rows]),
        (
            "95% interval",
            [between(row.get("mean_low"), row.get("mean_high"), ".4g") for row in rows],
        ),
        ("true mean", [number(row.get("true_mean"), ".4g") for row in rows]),
    ]
    shown = [[title, *entries] for title, entries in columns if any(entries)]
    return [list(row) for row in zip(*shown, strict=True)]


def aligned(table: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return [
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in table
    ]


def printable(item: str, longest: int = 40) -> str:
    """Spell out control characters, so that text cannot drive a terminal or forge a log."""
    shown = item if len(item) <= longest else item[: longest - 3] + "..."
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in shown)
