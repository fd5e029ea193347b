"""From the options and the pilot's sum to each round's sketch."""

from collections.abc import Sequence

from fedfreq.errors import InputError
from fedfreq.protocols.base import Ask, RoundSum, Setting
from fedfreq.protocols.sketch.hashing import derive_salt
from fedfreq.protocols.sketch.protocol import Sketch

DEFAULT_ROWS = 5


def wants_pilot(setting: Setting) -> bool:
    return False


def next_round(setting: Setting, past: Sequence[RoundSum[Sketch]]) -> Ask[Sketch] | None:
    cohort = sum(s.cohort >= 0 for s in past)
    if cohort == setting.cohorts:
        return None
    options = setting.options
    cap = 1 if setting.single_item else options.max_items
    if cap is None:
        raise InputError("users hold several items: give --max-items")
    rows, width = options.rows or DEFAULT_ROWS, options.width or 2000
    return Ask(sketch_for(setting, cohort, rows, width, cap), cohort)


def sketch_for(setting: Setting, cohort: int, rows: int, width: int, cap: int) -> Sketch:
    """The noised sketch of one round: direct when that is no larger than rows x width."""
    options, domain = setting.options, setting.domain
    slots = len(domain) * (2 if domain.has_values else 1)
    direct = slots <= rows * width
    sketch = Sketch(
        domain_size=len(domain),
        rows=1 if direct else rows,
        width=slots if direct else width,
        cap=cap,
        direct=direct,
        values=domain.has_values,
        sizes=not setting.single_item,
        bucket_salt=derive_salt(setting.salt, cohort if options.hashes == "fresh" else "all"),
        sign_salt=derive_salt(setting.salt, "all" if options.hashes == "shared" else cohort),
    )
    return sketch.noised(options.epsilon, options.delta, options.adjacency)
