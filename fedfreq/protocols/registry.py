"""Protocols and estimators by name. `module:Name` names one from any installed package."""

import pkgutil
from typing import Any, cast

from fedfreq.errors import InputError
from fedfreq.protocols.base import Estimator, Protocol

BUILT_IN = {
    "sketch": "fedfreq.protocols.sketch.protocol:Sketch",
    "discovery": "fedfreq.protocols.discovery.protocol:Discovery",
    "privkv": "fedfreq.protocols.local.privkv:PrivKV",
    "privkvm": "fedfreq.protocols.local.privkvm:PrivKVM",
    "pckv": "fedfreq.protocols.local.pckv:PCKV",
    "grr": "fedfreq.protocols.oracles.direct:GRR",
    "sue": "fedfreq.protocols.oracles.direct:SUE",
    "oue": "fedfreq.protocols.oracles.direct:OUE",
    "olh": "fedfreq.protocols.oracles.hashed:OLH",
    "subset": "fedfreq.protocols.oracles.direct:Subset",
    "hadamard": "fedfreq.protocols.oracles.geometric:Hadamard",
    "pgr": "fedfreq.protocols.oracles.geometric:PGR",
    "cms": "fedfreq.protocols.oracles.hashed:CMS",
}
GENERAL = {"robust": "fedfreq.protocols.robust:robust"}
"""The estimators that serve every protocol."""
_SHOWN = 200  # characters of a name, or of an error that repeats it


def protocol_named(name: str) -> type[Protocol]:
    found = load_named("protocol", BUILT_IN.get(name, name), list(BUILT_IN))
    if not (isinstance(found, type) and issubclass(found, Protocol)):
        raise InputError(f"{name} is not a subclass of fedfreq.protocols.base.Protocol")
    if missing := sorted(found.__abstractmethods__):
        raise InputError(f"{name} must define {', '.join(missing)}")
    return found


def estimator_named(protocol: type[Protocol], name: str | None) -> Estimator:
    """One of the protocol's own, or a function, or a class whose instances can be called."""
    own, name = protocol.estimators(), name or protocol.default_estimator()
    kind = f"estimator of {protocol.__name__}"
    found = own.get(name) or load_named(kind, GENERAL.get(name, name), [*own, *GENERAL])
    return cast(Estimator, found() if isinstance(found, type) else found)


def load_named(kind: str, name: str, known: list[str]) -> Any:
    """The object of a `module:Name`. An error offers the ``known`` names of this ``kind``."""
    if ":" not in name:
        raise InputError(
            f"{name[:_SHOWN]!r} is no {kind}: choose {', '.join(known)} or module:Name"
        )
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(f"cannot load {name[:_SHOWN]}: {str(error)[:_SHOWN]}") from error
