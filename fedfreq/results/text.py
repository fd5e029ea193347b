"""A result in plain words, for terminals, logs, notebooks and reports."""

from collections.abc import Mapping, Sequence
from typing import Any

from fedfreq.data.files import WESTERN
from fedfreq.privacy.guarantee import Guarantee

_NOTABLE = 0.05
_CLEANING = {
    "outside": "outside the domain",
    "folded": "matched although spelled otherwise",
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
    if info.get("threshold"):
        method += f", finding half of the strings that {info['threshold']:,.0f} users hold"
    elif info["rows"]:
        shape = f"{info['rows']} x {info['width']:,} cells"
        method += f", {'one cell an item' if info.get('one_cell_an_item') else shape}"
    if info.get("max_items"):
        method += f", at most {info['max_items']} item{'s' * (info['max_items'] > 1)} a user"
    if info.get("max_rows"):
        method += f" and mostly {info['max_rows']:,} row{'s' * (info['max_rows'] > 1)} of each"
    entries = Guarantee.from_json(info).terms() | {
        "Counted": f"about {info['users']:,} users at {info['nodes_counted']:,} of "
        f"{info['nodes']:,} nodes, in {rounds}.",
        "Method": f"{method}, read by {info['estimator']}.",
        **_left_over(info),
        "Traffic": f"a node sent {info['upload_bytes_per_node']:,} bytes and received "
        f"{info['download_bytes_per_node']:,}.",
    }
    return entries | (_simulated(info["simulation"]) if "simulation" in info else {})


def _left_over(info: Mapping[str, Any]) -> dict[str, str]:
    """Who is in no row of the table."""
    entries = {}
    if "not_found_share" in info:
        entries["Found"] = (
            f"{info['items']:,} strings. About {info['not_found_share']:.0%} of what users hold "
            f"was not found, and {info['too_long_share']:.0%} is over {info['max_length']} bytes."
        )
    if info.get("hidden_heavy_users"):
        entries["Unseen"] = (
            f"Up to about {info['hidden_heavy_users']:,} users with far more rows than the rest "
            "could hide in the noise. Their rows are in no total and no interval."
        )
    if "users_in_no_group" in info:
        by = printable(info["settings"]["by"])
        reach = round(2 * info.get("users_in_no_group_sd", 0))
        unsure = f", give or take {reach:,}" * bool(reach)
        entries["Groups"] = (
            f"by {by}; about {info['users_in_no_group']:,} users are in none{unsure}."
        )
    return entries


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
    if simulation.get("read_as", "").startswith(WESTERN):
        entries["Read as"] = "Windows-1252 text. If the items look wrong, give another --encoding."
    if strays := simulation.get("outside_examples"):
        shown = (f"{printable(name)!r} ({rows:,})" for name, rows in strays.items())
        entries["Outside"] = f"{', '.join(shown)}. These are not private."
    if "fake_users" in simulation:
        sides = [(name, simulation[f"gain_{name}"]) for name in ("frequency", "mean")]
        gains = " and ".join(f"{gain:.3g} in {name}" for name, gain in sides if gain is not None)
        entries["Attack"] = f"{simulation['fake_users']:,} fake users gained {gains}."
    return entries | ({"Rows": f"{', '.join(met)}."} if met else {})


def lines(views: Sequence[tuple[str, Sequence[Sequence[str]]]]) -> list[str]:
    """Each table under its title, with an empty line after it."""
    return [
        line for title, cells in views for line in (*filter(None, [title]), *aligned(cells), "")
    ]


def aligned(table: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return [
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in table
    ]


def printable(item: str, longest: int = 40) -> str:
    """Spell out control characters, so that text cannot drive a terminal or forge a log."""
    shown = item if len(item) <= longest else item[: longest - 3] + "..."
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in shown)
