"""The likeliest counts in the fine bins, from their noisy measurements.

Only point estimates rest on this. Blocks that do not stand out are emptied. Within the others,
round values that stand out keep their counts, and the remaining bins are drawn toward a smooth
curve, or toward the shape that the other items and groups show.
"""

import numpy as np

from fedfreq.arrays import TINY, Bools, Floats
from fedfreq.protocols.tails import Tails

_FALSE = 0.003  # the chance that noise alone stands out somewhere in one distribution
_NEXT = 1.0  # deviations that suffice beside a block that stands out, or where others have users
_REST = 3.0  # deviations for the rest of a block beside a round value
_FEW = 0.05  # of those at round values
_SPIKE = 2.0  # times what a smooth curve would give it, which a round value holds at least


def joined(
    fine: Floats, fine_variance: Floats, block: Floats, block_variance: Floats
) -> tuple[Floats, Floats]:
    """(..., blocks) the best measurement of each block from both its cells, and its variance."""
    summed, variance = fine.sum(axis=-1), fine_variance.sum(axis=-1)
    weight = variance / (variance + block_variance + TINY)
    return summed + weight * (block - summed), variance * (1 - weight)


def likeliest(
    fine: Floats,
    variance: Floats,
    block: Floats,
    block_variance: Floats,
    width: Floats,
    tails: Tails,
) -> Floats:
    """(rows, blocks, span) counts, for rows with the same (blocks, span) bin ``width``."""
    if not variance.any():
        return fine
    everyone = None
    if len(fine) > 1:
        pooled = (x.sum(axis=0, keepdims=True) for x in (fine, variance, block, block_variance))
        everyone = likeliest(*pooled, width, Tails(tails.kurtosis / len(fine)))  # type: ignore[call-arg]
    mass = block * _blocks_in_use(block, block_variance, everyone, tails)
    smooth = _smooth(mass, width)
    sd, threshold = np.sqrt(variance + smooth), tails.score(_FALSE / width.size)
    spike = (fine - smooth > threshold * sd) & (fine > _SPIKE * smooth)
    if everyone is not None:
        usual = _SPIKE * _smooth(everyone.sum(axis=-1), width)
        shared = everyone > usual + _REST * np.sqrt(variance.sum(axis=0))
        spike |= shared & (width == 0) & (fine > _NEXT * np.sqrt(variance))
    spike &= mass[..., None] > 0

    held, held_variance = ((x * spike).sum(axis=-1) for x in (fine, variance))
    rest, beside = mass - held, spike.any(axis=-1)
    rest = np.where(beside & (rest < _REST * np.sqrt(block_variance + held_variance)), 0, rest)
    # Where round values hold nearly everyone, the little that is left must stand out as a whole.
    left, noise = rest.sum(axis=-1), ((block_variance + held_variance) * (rest > 0)).sum(axis=-1)
    doubted = (left < _FEW * held.sum(axis=-1)) & (left < threshold * np.sqrt(noise))
    rest[doubted] = 0
    shape = _smooth(rest, width) * ~spike
    if everyone is not None:
        shape = np.where((everyone * ~spike).any(axis=-1, keepdims=True), everyone * ~spike, shape)
    expected = _scaled(shape, rest)
    # Chance scatters a count by its own size. Beyond that, the block shows how rough it is.
    gap = (fine - expected) * ~spike
    rough = (gap**2 - (variance + expected) * ~spike).mean(axis=-1, keepdims=True)
    rough = (rough - variance.mean(axis=-1, keepdims=True) * np.sqrt(8 / width.shape[-1])).clip(0)
    trust = (expected + rough) / (expected + rough + variance + TINY)
    others = _scaled((expected + trust * gap).clip(0), rest)
    # Where round values hold a whole block, the block's own count measures them again.
    again = (mass - held) * held_variance / (held_variance + block_variance + TINY) * (rest == 0)
    return np.asarray(others + _scaled(fine * spike, (held + again).clip(0)))


def _blocks_in_use(block: Floats, variance: Floats, everyone: Floats | None, tails: Tails) -> Bools:
    score = block / np.sqrt(variance + TINY)
    used = score > tails.score(_FALSE / block.shape[-1])
    if everyone is not None:
        used |= everyone.any(axis=-1) & (score > _NEXT)
    for order in (range(block.shape[-1]), reversed(range(block.shape[-1]))):
        beside = np.zeros(len(block), bool)
        for at in order:
            beside = used[:, at] = used[:, at] | (beside & (score[:, at] > _NEXT))
    return np.asarray(used)


def _smooth(mass: Floats, width: Floats) -> Floats:
    """(rows, blocks, span) each block's mass, spread with the slope toward its neighbours."""
    flat, length = width.ravel(), width.sum(axis=-1)
    middle, centre = flat.cumsum() - flat / 2, length.cumsum() - length / 2
    log = np.log(
        (mass + 1) / np.where(length > 0, length, np.inf).clip(TINY * length.max()) + TINY**8
    )
    real = np.count_nonzero(length)
    after = np.searchsorted(centre[:real], middle).clip(min(1, real - 1), real - 1)
    before = (after - 1).clip(0)
    part = ((middle - centre[before]) / (centre[after] - centre[before]).clip(TINY**8)).clip(0, 1)
    density = np.exp(log[:, before] * (1 - part) + log[:, after] * part - log.max(axis=1)[:, None])
    return _scaled(density.reshape(*mass.shape, -1) * width, mass)


def _scaled(shape: Floats, mass: Floats) -> Floats:
    whole = shape.sum(axis=-1, keepdims=True)
    return np.asarray(shape * (mass[..., None] / np.where(whole > 0, whole, 1)))
