"""A real node: its own tables, behind its own policy and ledger."""

from flwr.app import Context

from fedfreq.domain import Domain
from fedfreq.errors import MalformedError, RefusedError
from fedfreq.node.pilot import users_in
from fedfreq.node.site import Site
from fedfreq.node.sources import Source
from fedfreq.privacy.ledger import Entry, Ledger, check, ledger_path
from fedfreq.privacy.policy import Policy
from fedfreq.terms import Hello, RoundTerms, SumTerms
from fedfreq.users import Users


class DeployedSite(Site):
    def __init__(self, context: Context, source: Source) -> None:
        self.context = context
        self.source = source
        self.policy = Policy.of(context.node_config)
        self.ledger = Ledger(ledger_path(context.node_config))

    def greet(self, hello: Hello) -> int:
        """Decline now what would be declined later, while no node has paid anything."""
        label = self._label(hello.query)
        promise = Entry(
            hello.query, label, 0, "all", hello.adjacency, hello.epsilon, hello.epsilon, hello.delta
        )
        others = [e for e in self.ledger.entries() if (e.query, e.label) != (hello.query, label)]
        check(others, promise, self.policy.limits)
        if not self.source.read(self.context, hello.table).has_values and hello.values:
            raise RefusedError("this node's table has no value column")
        return label

    def admit(self, terms: SumTerms, table: str) -> None:
        self.policy.check(terms)
        if isinstance(terms, RoundTerms):
            check(self.ledger.entries(), self._entry(terms, table), self.policy.limits)

    def release(self, hello: Hello, terms: RoundTerms, domain: Domain) -> Users:
        self.policy.check(terms)
        users = self.source.users(self.context, hello.table, domain)
        entry = self._entry(terms, hello.table)
        self.ledger.charge(entry, self.policy.limits)
        coin = self.ledger.key("pilot", entry.query, str(entry.label), entry.source)
        return users_in(terms.part, users, coin)

    def _entry(self, terms: RoundTerms, table: str) -> Entry:
        """Price a round from its parameters; the server's word on the cost is never asked."""
        if not 0 <= terms.index < 2**31:
            raise MalformedError("not a valid round number")
        adjacency = "replace" if terms.protocol.local else terms.adjacency
        cost = terms.cost(adjacency)
        waived = {
            "seeded": terms.seed is not None,
            "central": terms.central,
            "unmasked": not (terms.secure or terms.protocol.local),
        }
        what = [terms.name, table, *(name for name, given_up in waived.items() if given_up)]
        return Entry(
            terms.query,
            self._label(terms.query),
            terms.index,
            terms.part,
            adjacency,
            cost.epsilon,
            terms.cost("replace").epsilon,
            cost.delta,
            table,
            " ".join(filter(None, what)),
        )

    def _label(self, query: str) -> int:
        """A pseudonym for one query. The config tells apart nodes that share a ledger file."""
        own = [
            k for k in self.context.node_config.items() if k[0].endswith(("data", "user", "-id"))
        ]
        return int.from_bytes(self.ledger.key("label", query, repr(sorted(own)))[:7])
