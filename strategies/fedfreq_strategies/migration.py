"""Turns the saved rounds of format 1 into today's form."""

from typing import Any

from fedfreq.options import inapplicable

_RENAMED = {"cap": "bound", "direct": "dense", "fake_means": "dummy_means"}
_BUILT_IN = ("sketch", "privkv", "privkvm", "pckv")


def query(saved: dict[str, Any]) -> dict[str, Any]:
    unused = inapplicable(saved["options"])  # format 1 holds every protocol's options
    options = {name: value for name, value in saved["options"].items() if name not in unused}
    return saved | {"options": options, "pilot": "users" if saved["pilot_takes_users"] else "nodes"}


def round_config(saved: dict[str, Any]) -> dict[str, Any]:
    parameters = saved["parameters"]
    if saved["name"] in _BUILT_IN:
        parameters = {_RENAMED.get(name, name): value for name, value in parameters.items()}
    if saved["name"] == "sketch":
        parameters["extended"] = False
    aggregation = "secure" if saved.pop("secure") else "plain"
    return saved | {"parameters": parameters, "aggregation": aggregation}
