"""Private federated frequency and key-value estimation. docs/reference.md lists the names."""

import pkgutil
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fedfreq.client_app import attach, fedfreq_mod
    from fedfreq.contract import check_protocol
    from fedfreq.domain import Domain
    from fedfreq.errors import FedfreqError, InputError
    from fedfreq.option import Option
    from fedfreq.protocols.base import Ask, Cost, Estimate, Protocol, RoundSum, Setting
    from fedfreq.protocols.oracles.base import Oracle
    from fedfreq.users import Users

__version__ = "0.2.0"
__all__ = ["Ask", "Cost", "Domain", "Estimate", "FedfreqError", "InputError", "Option", "Protocol"]
__all__ += ["Oracle", "RoundSum", "Setting", "Users", "attach", "check_protocol", "fedfreq_mod"]
_HOMES = {
    **dict.fromkeys(("attach", "fedfreq_mod"), "client_app"),
    **dict.fromkeys(("FedfreqError", "InputError"), "errors"),
    "check_protocol": "contract",
    "Domain": "domain",
    "Option": "option",
    "Oracle": "protocols.oracles.base",
    "Users": "users",
}


def __getattr__(name: str) -> Any:
    """Import on first use, so that `import fedfreq` loads neither NumPy nor Flower."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return pkgutil.resolve_name(f"{__name__}.{_HOMES.get(name, 'protocols.base')}:{name}")
