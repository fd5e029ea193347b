"""Simulations, studies and the command line."""

import pkgutil
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fedfreq_simulations.running import run

__all__ = ["run"]
_HOMES = {"run": "running"}


def __getattr__(name: str) -> Any:
    """Import on first use, so that `fedfreq --help` loads neither NumPy nor Flower."""
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return pkgutil.resolve_name(f"{__name__}.{_HOMES[name]}:{name}")
