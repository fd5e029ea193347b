"""Turns the saved rounds of format 1 into today's form."""

from typing import Any

from fedfreq.options import inapplicable

_RENAMED = {"cap": "bound", "direct": "dense", "fake_means": "dummy_means"}
_BUILT_IN = ("sketch", "privkv", "privkvm", "pckv")


def options(saved: dict[str, Any]) -> dict[str, Any]:
    """Format 1 holds every protocol's options."""
    unused = inapplicable(saved)
    return {name: value for name, value in saved.items() if name not in unused}


def round_config(saved: dict[str, Any]) -> dict[str, Any]:
    parameters = saved["parameters"]
    if saved["name"] in _BUILT_IN:
        parameters = {_RENAMED.get(name, name): value for name, value in parameters.items()}
    aggregation = "secure" if saved.pop("secure") else "plain"
    return saved | {"parameters": parameters, "aggregation": aggregation}
