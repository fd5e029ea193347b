"""The frequency oracles beside pure-ldp and multi-freq-ldpy: `accuracy`, `speed`, `intervals`.

`accuracy` gives the peers' own post-processing the supports that fedfreq's estimators read.
`speed` times both sides from the users' items to the estimates, in CPU time.
"""

import sys
import time
from collections.abc import Callable
from itertools import product

import numpy as np

from benchmarks import populations
from benchmarks.peers import LDP_PEERS, run_peer
from fedfreq.arrays import TINY, Floats, Ints
from fedfreq.data import builtin
from fedfreq.domain import Domain
from fedfreq.options import Options
from fedfreq.protocols.base import RoundSum, Setting
from fedfreq.protocols.oracles import modular
from fedfreq.protocols.oracles.base import Oracle
from fedfreq.protocols.registry import BUILT_IN, protocol_named
from fedfreq.randomness import generator
from fedfreq.users import Users
from fedfreq_simulations import shortcut
from fedfreq_simulations.studies.words import web_words

ORACLES = {n: kind for n in BUILT_IN if issubclass(kind := protocol_named(n), Oracle)}
EPSILONS, REPEATS = (1.0, 4.0), 3
TIMED_USERS, TIMED_BITS = 250_000, 10_000_000

POST_PROCESSING = """
from multi_freq_ldpy.estimators.Histogram_estimator import IBU, MI
from pure_ldp.core import FreqOracleServer

class Channel:
    '''The matrix with p on its diagonal and q elsewhere, which is too large to store.'''
    def __array_function__(self, function, types, args, kwargs):
        return (p - q) * args[1] + q * args[1].sum()

class Server(FreqOracleServer):
    def estimate(self, item, suppress_warnings=False):
        return (support[item] - n * q) / (p - q)

answer, items = [], array.shape[-1]
for (support, held), (n, p, q) in zip(array, settings):
    server = Server(1, items)
    server.n = server.last_estimated = n
    found = {
        name: server.estimate_all(range(items), normalization=number) / n
        for number, name in enumerate(["unbiased", "additive", "simplex", "threshold cut"])
    }
    found["MI"] = MI(support, n, p, q)
    found["IBU"] = IBU.py_func(items, Channel(), support / support.sum(), 10000, 1e-12, "max_abs")
    answer.append({name: ((each - held / n) ** 2).mean() for name, each in found.items()})
"""

# Each peer is timed on a sample of the users, and credited with the rate that it would reach on all
# of them. Compiling, and setting up hashes and tables, do not count against it.
TIMING = """
from multi_freq_ldpy.pure_frequency_oracles import GRR, LH, SS, UE
from pure_ldp import frequency_oracles as pure

d, epsilon, users = settings

def multi(client, aggregator, *more, sized=True):
    def report(items):
        reports = [client(x, d, epsilon, *more) for x in items]
        return aggregator(reports, *[d] * sized, epsilon, *more)
    return report, lambda: None

def plain(client, server):
    def report(items):
        server.aggregate_all([client.privatise(x + 1) for x in items])
    return report, lambda: server.estimate_all(range(1, d + 1), suppress_warnings=True)

def pair(kind, **more):
    return plain(*(getattr(pure, kind + side)(epsilon, d, **more) for side in ("Client", "Server")))

def hadamard():
    server = pure.HadamardResponseServer(epsilon, d)
    return plain(pure.HadamardResponseClient(epsilon, d, server.get_hash_funcs()), server)

def sketch():
    server = pure.CMSServer(epsilon, 128, 256)
    return plain(pure.CMSClient(epsilon, server.get_hash_funcs(), 256), server)

def seconds(work, *given):
    began = time.process_time()
    work(*given)
    return time.process_time() - began

def rate(report, finish):
    report(array[:2].tolist())
    sample = 8
    while (taken := seconds(report, array[:sample].tolist())) < 0.15 and sample < users:
        sample = min(4 * sample, users)
    return users / (taken * users / sample + seconds(finish))

def unary(optimal):
    first = multi(UE.UE_Client, UE.UE_Aggregator_MI, optimal, sized=False)
    return first, pair("UE", use_oue=optimal)

peers = {
    "grr": (multi(GRR.GRR_Client, GRR.GRR_Aggregator_MI), pair("DE")),
    "sue": unary(False),
    "oue": unary(True),
    "olh": (multi(LH.LH_Client, LH.LH_Aggregator_MI), pair("FastLH", k=200, use_olh=True)),
    "subset": (multi(SS.SS_Client, SS.SS_Aggregator_MI),),
    "hadamard": (hadamard(),),
    "cms": (sketch(),),
}
answer = {name: max(rate(*each) for each in ways) for name, ways in peers.items()}
answer["pgr"] = answer["hadamard"]  # neither has it, and this is its nearest relative
"""


def main_round(name: str, domain: Domain, epsilon: float, salt: int = 0) -> Oracle:
    options = Options(protocol=name, epsilon=epsilon).for_protocol()
    ask = ORACLES[name].next_round(Setting(options, domain, salt=salt, single_item=True), [])
    assert ask is not None
    return ask.protocol


def commonest(data: str, items: int) -> Floats:
    counts = web_words()["count"] if data == "words" else builtin.first_names()[1]
    top = np.sort(counts)[::-1][:items]
    return np.asarray(top / top.sum())


def accuracy() -> None:
    """The baseline is whichever post-processing has the least error in each setting."""
    print("| Data | Items | Users | Epsilon | Best of the peers | Its MSE over `bayes`'s |")
    ratios, rng = [], generator(0)
    for data, items in product(("words", "names"), (1000, 10_000)):
        domain, share = Domain.of(range(items)), commonest(data, items)
        cases = list(product((100_000, 1_000_000), EPSILONS))
        arrays, settings, ours = [], [], []
        for (users, epsilon), _ in product(cases, range(REPEATS)):
            oracle, held = main_round("oue", domain, epsilon), rng.multinomial(users, share)
            total = np.append(users, oracle.tally(np.repeat(np.arange(items), held), rng))
            found = oracle.estimators()["bayes"]([RoundSum(oracle, 0, total)], domain).frequency
            ours.append(np.mean((found - held / users) ** 2))
            arrays.append([total[1 : items + 1], held])
            settings.append([users, *oracle.chances()])
        theirs = run_peer(LDP_PEERS, POST_PROCESSING, np.array(arrays), settings)
        for at, (users, epsilon) in enumerate(cases):
            runs = slice(at * REPEATS, (at + 1) * REPEATS)
            errors = {name: sum(run[name] for run in theirs[runs]) for name in theirs[0]}
            best = min(errors, key=errors.__getitem__)
            ratios.append(errors[best] / sum(ours[runs]))
            print(f"| {data} | {items:,} | {users:,} | {epsilon:g} | {best} | {ratios[-1]:.2f} |")
    print(f"Geometric mean: {np.exp(np.mean(np.log(ratios))):.2f}")


def rate(name: str, items: Ints, domain: Domain, epsilon: float, singly: bool = False) -> float:
    """Users a second, with no table left from an earlier run.

    ``singly`` makes each user's own report. Long ones are timed on a sample, as the peers' are.
    """
    for table in (modular.hyperplane, modular.logarithms):
        table.cache_clear()
    began, rng = time.process_time(), generator()
    oracle = main_round(name, domain, epsilon)
    if singly:
        sample = items[: TIMED_BITS // oracle.report_bits]
        total = np.append(len(sample), Oracle.tally(oracle, sample, rng))
    else:
        total = oracle.encode(Users.one_item_each(items), domain, rng)
    encoded = time.process_time()
    oracle.estimators()["bayes"]([RoundSum(oracle, 0, total)], domain)
    encoding = (encoded - began) * len(items) / int(total[0])
    return len(items) / (encoding + time.process_time() - encoded)


def speed() -> None:
    print("| Items | Epsilon | Oracle | Users a second | Peer | Ratio | Ratio, report by report |")
    for size, epsilon in product((100, 10_000), EPSILONS):
        domain = Domain.of(range(size))
        items = generator(0).choice(size, TIMED_USERS, p=commonest("words", size))
        peers = run_peer(LDP_PEERS, TIMING, items, [size, epsilon, TIMED_USERS])
        for name in ORACLES:
            ours, peer = max(rate(name, items, domain, epsilon) for _ in range(2)), peers[name]
            singly = rate(name, items, domain, epsilon, singly=True)
            print(
                f"| {size:,} | {epsilon:g} | {name} | {ours:,.0f} | {peer:,.0f} "
                f"| {ours / peer:,.1f} | {singly / peer:,.1f} |"
            )


def intervals() -> None:
    """On populations that are made to break intervals, with one run of each oracle."""
    print("| Population | Epsilon | All | 20 commonest | 20 ranked highest | Falsely detected |")
    table: list[Floats] = []
    for (title, groups), epsilon in product(populations.POPULATIONS.items(), EPSILONS):
        data = populations.dataset(groups, np.random.default_rng(0))
        truth = np.bincount(data.users.item, minlength=len(data.domain)) / len(data.users)
        rows = []
        for seed, name in enumerate(ORACLES, len(table) * len(ORACLES)):
            options = {"epsilon": epsilon, "nodes": 1, "aggregation": "plain", "seed": seed}
            found = shortcut.run(data, protocol=name, **options).estimate
            assert found.low is not None
            assert found.high is not None
            covered = (found.low - TINY <= truth) & (truth <= found.high + TINY)
            tops = (covered[np.argsort(-each)[:20]].mean() for each in (truth, found.frequency))
            marked = truth[found.detected]
            rows.append([covered.mean(), *tops, np.sum(marked == 0) / max(len(marked), 1)])
        table.append(np.mean(rows, axis=0))
        print(f"| {title} | {epsilon:g} | {' | '.join(f'{each:.3f}' for each in table[-1])} |")
    print(f"Least: {np.min(table, axis=0).round(3)}; mean: {np.mean(table, axis=0).round(3)}")


if __name__ == "__main__":
    parts: dict[str, Callable[[], None]] = {f.__name__: f for f in (accuracy, speed, intervals)}
    for part in sys.argv[1:] or parts:
        parts[part]()
