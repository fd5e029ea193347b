"""Simulations, studies and the command line."""

import pkgutil
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fedfreq_simulations.auditing.running import audit
    from fedfreq_simulations.comparing import compare
    from fedfreq_simulations.planner.recommending import plan
    from fedfreq_simulations.report import write_report
    from fedfreq_simulations.running import run
    from fedfreq_simulations.studies.shipped import reproduce
    from fedfreq_simulations.studies.sweeping import sweep

__all__ = ["audit", "compare", "plan", "reproduce", "run", "sweep", "write_report"]
_HOMES = {
    "audit": "auditing.running",
    "compare": "comparing",
    "plan": "planner.recommending",
    "reproduce": "studies.shipped",
    "run": "running",
    "sweep": "studies.sweeping",
    "write_report": "report",
}


def __getattr__(name: str) -> Any:
    """Import on first use, so that `fedfreq --help` loads neither NumPy nor Flower."""
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return pkgutil.resolve_name(f"{__name__}.{_HOMES[name]}:{name}")
