"""A real node: its own tables, behind its own policy and ledger."""

import hashlib
from collections.abc import Collection
from dataclasses import replace
from importlib import import_module
from pathlib import Path

import numpy as np
from flwr.app import Context

from fedfreq.arrays import Ints
from fedfreq.breakdown import Breakdown
from fedfreq.configs import HandshakeRequest, Offer, Opening, RoundConfig, SumConfig
from fedfreq.domain import Domain
from fedfreq.errors import MalformedError, RefusedError
from fedfreq.node.encoding import in_batches, rehearse
from fedfreq.node.pilot import users_in
from fedfreq.node.site import Site
from fedfreq.node.sources import Source
from fedfreq.node.timing import Deadline
from fedfreq.privacy import renyi
from fedfreq.privacy.budget import Entry, check, check_promise, dearest_rest
from fedfreq.privacy.ledger import Ledger, ledger_path
from fedfreq.privacy.policy import Policy
from fedfreq.privacy.roster import read_roster
from fedfreq.protocols.base import Cost
from fedfreq.statistic import statistic_of
from fedfreq.summation import Signer

# A query's largest round has at least this share of its epsilon; a pilot may take the remainder.
_MAIN_SHARE = 0.85
_LONGEST_QUERY_ID = 256  # it is the only text of the server's own that a ledger keeps


class DeployedSite(Site):
    def __init__(self, context: Context, source: Source) -> None:
        self.context = context
        self.source = source
        self.policy = Policy.of(context.node_config)
        self.ledger = Ledger(ledger_path(context.node_config))

    def offer(self, opening: Opening) -> Offer:
        roster = self._roster()
        digest = hashlib.sha256(b"".join(sorted(roster))).hexdigest()[:32] if roster else ""
        offer, who = self.policy.offer(opening, len(roster)), self._pseudonym(opening.query)
        paid = [entry.round for entry in self.ledger.entries() if entry.pseudonym == who]
        return replace(offer, roster=digest, unpaid_from=max(paid, default=-1) + 1)

    def signer(self) -> Signer:
        if not self.policy.roster:
            raise RefusedError("this round needs roster in the node's config")
        roster = set(read_roster(Path(self.policy.roster).expanduser()).values())
        if not (identity := self.ledger.identity()):
            raise RefusedError(
                "this node has a roster, but its ledger has no signing key: its operator must "
                "restore the ledger, or run `fedfreq init` and send the new line to every node"
            )
        if (signer := Signer(identity[1], roster)).identity not in roster:
            raise RefusedError(
                "this node's key is not on its roster: add the line that `fedfreq init` prints "
                "to every node's roster"
            )
        return signer

    def _roster(self) -> Collection[bytes]:
        """A node that is not on its own roster may have lost its ledger, so it answers nothing."""
        return self.signer().roster if self.policy.roster else ()

    def greet(self, handshake: HandshakeRequest) -> int:
        """Decline now what would be declined later, while no node has paid anything."""
        self.ledger.note_limits(self.policy.limits)
        promise = self._promise(handshake)
        others = [entry for entry in self.ledger.entries() if entry.owner != promise.owner]
        check_promise(others, promise, self.policy.limits)
        import_module("fedfreq.data.coding")  # with Arrow, which would use up the deadline
        by, name = Breakdown(handshake.by, ("",)) if handshake.by else None, self._name()
        with Deadline(grouped=bool(by)) as deadline:
            table = self.source.read(self.context, handshake.table, by, name)
            deadline.rows, has_values = table.size, table.has_values
            del table
        if handshake.values and not has_values:
            raise RefusedError("this node's table has no value column")
        return promise.pseudonym

    def admit(self, config: SumConfig, source: str) -> None:
        self.policy.check(config, len(self._roster()))
        if isinstance(config, RoundConfig):
            check(self.ledger.entries(), self._entry(config, source), self.policy.limits)

    def foresee(self, handshake: HandshakeRequest, config: RoundConfig) -> None:
        """A pilot chooses the noise of the rest, so there must be room for the dearest."""
        if config.index:
            return
        first = self._entry(config, handshake.source)
        if not (rest := dearest_rest(first, Cost(handshake.epsilon, handshake.delta))):
            return
        past = [*self.ledger.entries(), first]
        if config.protocol.local and config.part == "all":  # no pilot, and more may never come
            free = renyi.least(0, 0)
            rest = replace(rest, divergences=free, replace_divergences=free)
            check_promise(past, rest, self.policy.limits)
        else:
            check(past, rest, self.policy.limits)

    def vector(
        self,
        handshake: HandshakeRequest,
        config: RoundConfig,
        domain: Domain,
        rng: np.random.Generator,
    ) -> Ints:
        """All that depends on the server alone comes first, and all that reads data is padded."""
        from fedfreq.data.cleaning import to_users

        self.policy.check(config, len(self._roster()))
        rehearse(handshake, config, domain)
        import_module("fedfreq.data.coding")
        domain.matcher.prepared()
        _ = domain.breakdown and domain.breakdown.matcher
        copies = max(config.protocol.facts().get("rows", 1), 1)
        copies *= statistic_of(domain).copies
        entry, name = self._entry(config, handshake.source), self._name()
        coin = self.ledger.key("pilot", entry.query, str(entry.pseudonym), entry.source)
        self.ledger.charge(entry, self.policy.limits)
        with Deadline(config.protocol.work, copies, grouped=bool(domain.breakdown)) as deadline:
            table = self.source.read(self.context, handshake.table, domain.breakdown, name)
            deadline.rows = table.size
            users = users_in(config.part, to_users(table, domain)[0], coin)
            vector = config.encode(in_batches(users, copies), domain, rng)
            del table, users  # freeing them takes time too
        return vector

    def padded(self, cells: int) -> Deadline:
        return Deadline(cells)

    def record(
        self, session: bytes, stage: int, ticket: int, binding: bool, kept: bytes = b""
    ) -> int:
        return self.ledger.record(self._session(session), stage, ticket, binding, kept)

    def recall(self, session: bytes) -> tuple[int, bytes]:
        return self.ledger.recall(self._session(session))

    def _name(self) -> str:
        return identity[0] if (identity := self.ledger.identity()) else ""

    def _session(self, session: bytes) -> bytes:
        """A digest, since the server names a session and pays nothing for it."""
        return hashlib.sha256(session + self._place().encode()).digest()

    def _promise(self, handshake: HandshakeRequest) -> Entry:
        """A query at its lowest likely price, so that none that would fit is turned away."""
        epsilon, delta = handshake.epsilon, handshake.delta
        hoped = renyi.least(_MAIN_SHARE * epsilon, delta)
        return Entry(
            handshake.query,
            self._pseudonym(handshake.query),
            0,
            "all",
            handshake.adjacency,
            epsilon,
            epsilon,
            delta,
            handshake.source,
            divergences=hoped,
            replace_divergences=hoped,
        )

    def _entry(self, config: RoundConfig, source: str) -> Entry:
        """Price a round from its parameters; the server's word on the cost is never asked."""
        if not 0 <= config.index < 2**31:
            raise MalformedError("not a valid round number")
        adjacency = "replace" if config.protocol.local else config.adjacency
        cost = config.cost(adjacency)
        waived = {
            "seeded": config.seed is not None,
            "central": config.central,
            "unmasked": config.aggregator.needs == "allow-unmasked" and not config.protocol.local,
        }
        table = source.partition("\0")[0]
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
            source,
            " ".join(filter(None, what)),
            divergences=_divergences(config, adjacency),
            replace_divergences=_divergences(config, "replace"),
        )

    def _pseudonym(self, query: str) -> int:
        """A pseudonym for one query."""
        if len(query) > _LONGEST_QUERY_ID:
            raise MalformedError(f"a query's id has at most {_LONGEST_QUERY_ID} characters")
        return int.from_bytes(self.ledger.key("label", query, self._place())[:7])

    def _place(self) -> str:
        """The part of the config that tells apart nodes that share a ledger file."""
        config = self.context.node_config
        return repr(sorted(k for k in config.items() if k[0].endswith(("data", "user", "-id"))))


def _divergences(config: RoundConfig, adjacency: str) -> renyi.Divergences:
    moves = config.protocol.moves(adjacency)
    return renyi.of_moves(moves) if moves else ()
