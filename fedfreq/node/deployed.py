"""A real node: its own tables, behind its own policy and ledger."""

from flwr.app import Context

from fedfreq.configs import HandshakeRequest, RoundConfig, SumConfig
from fedfreq.domain import Domain
from fedfreq.errors import MalformedError, RefusedError
from fedfreq.node.pilot import users_in
from fedfreq.node.site import Site
from fedfreq.node.sources import Source
from fedfreq.privacy.ledger import Entry, Ledger, check, ledger_path
from fedfreq.privacy.policy import Policy
from fedfreq.users import Users


class DeployedSite(Site):
    def __init__(self, context: Context, source: Source) -> None:
        self.context = context
        self.source = source
        self.policy = Policy.of(context.node_config)
        self.ledger = Ledger(ledger_path(context.node_config))

    def greet(self, handshake: HandshakeRequest) -> int:
        """Decline now what would be declined later, while no node has paid anything."""
        pseudonym = self._pseudonym(handshake.query)
        promise = Entry(
            handshake.query,
            pseudonym,
            0,
            "all",
            handshake.adjacency,
            handshake.epsilon,
            handshake.epsilon,
            handshake.delta,
        )
        others = [
            e
            for e in self.ledger.entries()
            if (e.query, e.pseudonym) != (handshake.query, pseudonym)
        ]
        check(others, promise, self.policy.limits)
        if not self.source.read(self.context, handshake.table).has_values and handshake.values:
            raise RefusedError("this node's table has no value column")
        return pseudonym

    def admit(self, config: SumConfig, table: str) -> None:
        self.policy.check(config)
        if isinstance(config, RoundConfig):
            check(self.ledger.entries(), self._entry(config, table), self.policy.limits)

    def release(self, handshake: HandshakeRequest, config: RoundConfig, domain: Domain) -> Users:
        self.policy.check(config)
        users = self.source.users(self.context, handshake.table, domain)
        entry = self._entry(config, handshake.table)
        self.ledger.charge(entry, self.policy.limits)
        coin = self.ledger.key("pilot", entry.query, str(entry.pseudonym), entry.source)
        return users_in(config.part, users, coin)

    def _entry(self, config: RoundConfig, table: str) -> Entry:
        """Price a round from its parameters; the server's word on the cost is never asked."""
        if not 0 <= config.index < 2**31:
            raise MalformedError("not a valid round number")
        adjacency = "replace" if config.protocol.local else config.adjacency
        cost = config.cost(adjacency)
        waived = {
            "seeded": config.seed is not None,
            "central": config.central,
            "unmasked": not (config.aggregator.hides_vectors or config.protocol.local),
        }
        what = [config.name, table, *(name for name, given_up in waived.items() if given_up)]
        return Entry(
            config.query,
            self._pseudonym(config.query),
            config.index,
            config.part,
            adjacency,
            cost.epsilon,
            config.cost("replace").epsilon,
            cost.delta,
            table,
            " ".join(filter(None, what)),
        )

    def _pseudonym(self, query: str) -> int:
        """A pseudonym for one query. The config tells apart nodes that share a ledger file."""
        own = [
            k for k in self.context.node_config.items() if k[0].endswith(("data", "user", "-id"))
        ]
        return int.from_bytes(self.ledger.key("label", query, repr(sorted(own)))[:7])
