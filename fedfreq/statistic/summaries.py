"""From the measured bins to each distribution's quantiles, moments and histogram."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from fedfreq.arrays import TINY, Bools, Floats, Ints
from fedfreq.domain import Domain
from fedfreq.protocols.flags import CLEAR, NOTABLE, WARNINGS
from fedfreq.protocols.measurements import Measured
from fedfreq.protocols.sketch.prior import Z95
from fedfreq.statistic.answer import Answer
from fedfreq.statistic.bins import RESOLUTIONS, Bins
from fedfreq.statistic.spread import Spread

_FEWEST_BARS, _MOST_BARS = 6, 30
_NOISY = 0.003  # of the holders: with more noise in half a block's fine bins, whole blocks are bars
_OUTER = 0.005  # the share at each end that a histogram's first and last bar may take
_DISCRETE = 0.98  # if round values hold this share of the users, each gets a bar


def distributions(
    measured: Measured, domain: Domain, one_row_each: bool, levels: Sequence[float]
) -> Answer:
    bins, groups = Bins.of(domain), len(measured.strata)
    size = groups * len(domain)
    count, variance = (x.reshape(size, bins.cells) for x in (measured.count, measured.variance))
    kinds = np.tile(bins.kind, groups)
    holders, moments = np.zeros((2, size)), np.zeros((2, 3, size))
    quantiles, clipped = np.zeros((3, size, len(levels))), np.zeros(2)
    bars: list[Floats] = []
    # Users with several rows give one of them, and a pilot's users may not be read at all.
    drawn = 1 - one_row_each / measured.scale
    for kind, edges in enumerate(bins.edges):
        rows, real = np.flatnonzero(kinds == kind), 2 * len(edges) + 1
        (fine, block), (fine_variance, block_variance) = (
            _cells(x[rows], bins, real) for x in (count, variance)
        )
        spread = Spread(
            fine,
            fine_variance,
            block,
            block_variance,
            *bins.ends(kind),
            np.zeros(len(rows)),
            drawn,
            measured.tails,
        )
        holders[:, rows] = spread.holders
        if len(domain) > 1 and not one_row_each:
            spread = replace(spread, lost=_lost(measured, rows // len(domain), *spread.holders))
        quantiles[:, rows], moments[..., rows] = spread.quantiles(levels), spread.mean_and_sd()
        clipped += [x[rows][:, [0, real - 1]].sum() for x in (count, variance)]
        bars += _histograms(spread, edges, rows, len(domain))

    missing = np.stack([count[:, -1], variance[:, -1]])
    estimate = measured.estimate(*(holders + missing))
    pairs = max(float((holders + missing)[0].sum()), 1)
    facts, warnings = dict(estimate.facts), estimate.warnings
    for flag, (raised, noise) in {"clipped": clipped, "missing": missing.sum(axis=1)}.items():
        facts[f"{flag}_share"] = share = float(np.clip(raised / pairs, 0, 1))
        if raised > max(NOTABLE * pairs, CLEAR * np.sqrt(noise)):
            warnings += (f"About {share:.0%} {WARNINGS[flag]}",)
    item = np.arange(size) % len(domain)
    mean, low, high = (domain.scale(end, item) for end in moments[0])
    estimate = replace(
        estimate, mean=mean, mean_low=low, mean_high=high, facts=facts, warnings=warnings
    )
    listed = {"row": np.arange(size).repeat(len(levels)), "quantile": np.tile(levels, size)}
    listed |= zip(("value", "low", "high"), quantiles.reshape(3, -1), strict=True)
    names = "row", "from", "to", "share", "low", "high"
    histogram = dict(zip(names, np.hstack([np.zeros((len(names), 0)), *bars]), strict=True))
    return Answer(
        estimate,
        dict(zip(("sd", "sd_low", "sd_high"), moments[1], strict=True)),
        {"quantiles": listed, "histogram": histogram | {"row": histogram["row"].astype(np.int64)}},
    )


def _cells(cells: Floats, bins: Bins, real: int) -> tuple[Floats, Floats]:
    """The fine bins and the blocks in (rows, cells). Only so many fine bins are ``real``."""
    fine = bins.blocks * bins.span
    exists = (np.arange(fine) < real).reshape(bins.blocks, bins.span)
    return cells[:, :fine].reshape(-1, *exists.shape) * exists, cells[:, fine:-1] * exists[:, 0]


def _lost(measured: Measured, group: Ints, holders: Floats, variance: Floats) -> Floats:
    lost = np.zeros(len(group))
    for at, stratum in enumerate(measured.strata):
        if stratum.losses:
            own = group == at
            lost[own] = stratum.losses.most_lost((holders + Z95 * np.sqrt(variance))[own])
    return lost


def _histograms(spread: Spread, edges: Floats, rows: Ints, items: int) -> Iterator[Floats]:
    """(6, bars) arrays of row, from, to, share, low and high. An item's groups share bars."""
    seen = spread.likely.any(axis=1)
    pooled = np.zeros((items, spread.likely.shape[1]))
    np.add.at(pooled, rows % items, spread.likely)
    rounder = [np.isin(edges, each.edges(edges[0], edges[-1])) for each in RESOLUTIONS]
    span, groups = spread.fine.shape[-1], np.bincount(rows % items).max()
    blocks = np.isin(np.arange(len(edges)), np.arange(0, 2 * len(edges), span) // 2)
    noise = groups * np.sqrt(spread.variance.max() * span / 2)
    alike: dict[tuple[int, ...], list[int]] = {}
    for item in np.unique(rows[seen] % items).tolist():
        starts = _bar_starts(pooled[item], rounder, blocks & (noise > _NOISY * pooled[item].sum()))
        alike.setdefault(tuple(starts.tolist()), []).append(item)
    for key, members in alike.items():
        which = np.flatnonzero(seen & np.isin(rows % items, members))
        first = np.array(key)
        shares = spread.rows(which).shares(np.append(0, 2 * first[1:] + 1))
        ends = (np.tile(x, len(which)) for x in (edges[first], edges[np.append(first[1:], -1)]))
        yield np.vstack([rows[which].repeat(len(first)), *ends, shares.reshape(3, -1)])


def _bar_starts(likely: Floats, rounder: Sequence[Bools], blocks: Bools) -> Ints:
    """The edges at which bars begin: the round values that hold everyone, or else a few.

    Those are the first edges of the ``blocks``, if any are given and enough are in use, or else the
    finest of the ``rounder`` ones.
    """
    edges = len(rounder[0])
    share = likely / max(likely.sum(), TINY)
    at_edge = share[1 : 2 * edges : 2].copy()
    at_edge[[0, -1]] += share[[0, 2 * edges]]
    if at_edge.sum() >= _DISCRETE and np.count_nonzero(at_edge) <= _MOST_BARS:
        return np.union1d([0], np.flatnonzero(at_edge))
    low, high = (np.searchsorted(share.cumsum(), (_OUTER, 1 - _OUTER)) - 1).clip(0) // 2
    enough = np.count_nonzero(blocks[low : high + 1]) >= _FEWEST_BARS
    for among in map(np.flatnonzero, [blocks] if enough else rounder):
        first, stop = np.searchsorted(among, (low, high), "right")
        if len(central := among[max(first - 1, 0) : stop + 1]) <= _MOST_BARS:
            break
    central = central[:: -(-len(central) // _MOST_BARS)]
    return np.union1d([0], central[central < edges - 1])
