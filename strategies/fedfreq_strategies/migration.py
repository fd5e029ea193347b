"""Reads what earlier releases saved, by turning it into today's form."""

from typing import Any

_RENAMED = {"cap": "bound", "direct": "dense", "fake_means": "dummy_means"}
_BUILT_IN = ("sketch", "privkv", "privkvm", "pckv")


def round_of_format_1(config: dict[str, Any]) -> dict[str, Any]:
    parameters = config["parameters"]
    if config["name"] in _BUILT_IN:
        parameters = {_RENAMED.get(name, name): value for name, value in parameters.items()}
    return config | {"parameters": parameters}
