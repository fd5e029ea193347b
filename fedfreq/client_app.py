"""The ClientApp, and the mod that adds fedfreq to an app of your own."""

import logging
from collections.abc import Callable, Mapping

from flwr.app import ConfigRecord, Context, Message
from flwr.clientapp import ClientApp
from flwr.clientapp.typing import ClientAppCallable, Mod
from numpy.typing import ArrayLike

from fedfreq.configs import HandshakeRequest
from fedfreq.errors import MalformedError, RefusedError
from fedfreq.flower_internals import config_values, reply_to
from fedfreq.messages import QUERY, VECTOR_SUM, check_version, refusal, unwrap, wrap
from fedfreq.node.deployed import DeployedSite
from fedfreq.node.hosting import HostedContext, in_flower_simulation
from fedfreq.node.responder import answer_query, answer_vector_sum
from fedfreq.node.site import Site
from fedfreq.node.sources import Rows, Source
from fedfreq.node.stages import State

Vector = Callable[[Context], ArrayLike]

_UNEXPLAINED = "the node could not answer; its operator will find the cause in the node's log"


def attach(
    app: ClientApp, rows: Rows | None = None, *, vector: Vector | None = None, **columns: str
) -> ClientApp:
    """Let a decorator-style app answer fedfreq's messages.

    ``rows(context)`` returns the node's table (a data frame, a dict of columns or a path); a dict
    of such functions offers several tables by name. Without it, tables come from the node's
    config. ``columns`` are user, item, value and count. ``vector(context)`` serves `secure_sum`.
    """
    handler = _handler(rows, vector, columns)
    app.query(QUERY)(handler)
    app.query(VECTOR_SUM)(handler)
    return app


def fedfreq_mod(rows: Rows | None = None, *, vector: Vector | None = None, **columns: str) -> Mod:
    """The same as `attach`, for ``ClientApp(client_fn=..., mods=[fedfreq_mod(...)])``."""
    handler = _handler(rows, vector, columns)

    def mod(message: Message, context: Context, call_next: ClientAppCallable) -> Message:
        ours = message.metadata.message_type in (f"query.{QUERY}", f"query.{VECTOR_SUM}")
        return (handler if ours else call_next)(message, context)

    return mod


def _handler(
    rows: Rows | None, vector: Vector | None, columns: Mapping[str, str]
) -> ClientAppCallable:
    source = Source(rows, columns)

    def handle(message: Message, context: Context) -> Message:
        action = message.metadata.message_type.removeprefix("query.")
        while (state := config_values(context.state, action)) is None:
            context.state[action] = ConfigRecord()
        try:
            request = unwrap(message)
            check_version(request)
            site = _site(context, source, request, state)
            if action == QUERY:
                body = answer_query(request, state, site)
            elif vector is None:
                raise RefusedError("this node offers no vector to sum")
            else:
                body = answer_vector_sum(request, state, site, lambda: vector(context))
            return reply_to(message, wrap({"body": body}))
        except (RefusedError, MalformedError) as error:
            if not isinstance(context, HostedContext):
                logging.getLogger("flwr").warning("fedfreq refused a request: %r", str(error))
            return Message(refusal(str(error)), reply_to=message)
        except Exception:
            # Flower would send the exception's text to the server, and it may quote the data.
            logging.getLogger("flwr").exception("fedfreq could not answer")
            return Message(refusal(_UNEXPLAINED), reply_to=message)

    return handle


def _site(context: Context, source: Source, request: Mapping[str, bytes], state: State) -> Site:
    if isinstance(context, HostedContext) and context.site:
        return context.site
    if not (isinstance(context, HostedContext) or in_flower_simulation(context)):
        return DeployedSite(context, source)
    from fedfreq.simulation.model import DropoutSchedule, SimulatedSite, Simulation

    node = int(context.node_config["partition-id"])
    opening = request.get("handshake") or state.get("handshake")
    if (
        opening
        and source.rows is None
        and (text := HandshakeRequest.from_bytes(opening).simulation)
    ):
        return Simulation.described(text).shard().site(node)
    return SimulatedSite(
        node,
        DropoutSchedule("app"),
        lambda handshake, domain: source.users(context, handshake.table, domain),
    )


app = attach(ClientApp())
