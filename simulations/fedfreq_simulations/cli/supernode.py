"""`fedfreq supernode`: a SuperNode that runs no code from the server."""

import pkgutil
import signal
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated

import typer
from typer.core import TyperCommand

from fedfreq.errors import FedfreqError, InputError

if TYPE_CHECKING:
    from flwr.clientapp import ClientApp

    from fedfreq.flower_internals import NodeArguments

_OWN_APP = "fedfreq.client_app:app"
_APP_HELP = "The installed ClientApp to run. Its context.run_config comes from the server."


def supernode(
    context: typer.Context,
    app: Annotated[str, typer.Option(metavar="MODULE:NAME", help=_APP_HELP)] = _OWN_APP,
) -> None:
    """Start a SuperNode that runs only the ClientApp installed here, never the server's code.

    It takes the arguments that `flower-supernode --help` lists.
    """
    from fedfreq.flower_internals import node_arguments, uplink
    from fedfreq.node.supernode import WarmNode

    given = node_arguments(context.args)
    _check(given)
    client_app = _load(app)
    # A shell starts background jobs with SIGINT ignored, and Flower stops a revoked node with it.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with suppress(KeyboardInterrupt):
        with uplink(given) as link:
            WarmNode(link, client_app, given.node_config, run_config=app != _OWN_APP).serve()
        raise FedfreqError("the connection to the SuperLink is lost")
    print("The SuperNode has stopped.")


class _PassingOn(TyperCommand):
    allow_extra_args = ignore_unknown_options = True


supernode.cls = _PassingOn  # type: ignore[attr-defined]


def _check(given: "NodeArguments") -> None:
    refused = {
        "--isolation process: no other process may run this node's messages": (
            given.isolation == "process"
        ),
        "--allow-runtime-dependency-installation: this node installs nothing from the server": (
            given.runtime_dependency_install
        ),
        "--trusted-entities: this node runs no bundle, signed or not": given.trusted_entities,
        "--host: this node offers no Runtime API to other machines": (
            given.host not in ("127.0.0.1", "::1", "localhost")
        ),
    }
    for why, asked in refused.items():
        if asked:
            raise InputError(f"leave out {why}")
    if given.insecure and given.authentication_keys:
        raise InputError("node authentication needs TLS: give --root-certificates, not --insecure")


def _load(name: str) -> "ClientApp":
    from flwr.clientapp import ClientApp

    try:
        app = pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(f"cannot load --app {name}: {error}") from None
    if not isinstance(app, ClientApp):
        raise InputError(f"--app {name} is not a ClientApp: give it as module:name")
    return app
