"""`--like`: takes the contribution bound and the sizes from an earlier run."""

import math
from pathlib import Path

from fedfreq.domain import FREQUENCY
from fedfreq.errors import InputError
from fedfreq.options import Options
from fedfreq.protocols.base import PILOT
from fedfreq.statistic import statistic_of

from .saved import load_query


def sized(options: Options) -> Options:
    """The options, with those that were left open as the earlier run settled them."""
    if not options.like:
        return options
    earlier = load_query(Path(options.like).expanduser())
    before = earlier.options.protocol, earlier.domain.statistic
    if before != (now := (options.protocol, options.statistic or FREQUENCY)):
        raise InputError(
            f"--like needs a run of the same kind, but {options.like} used {' for '.join(before)} "
            f"and this one uses {' for '.join(now)}: give the same --domain and --statistic"
        )
    rounds = [past for past in earlier.rounds if past.cohort != PILOT]
    if not rounds:
        raise InputError(f"--like needs a run that got past its pilot, unlike {options.like}")
    settled = dict(rounds[-1].config.protocol.as_options())
    if settled.get("max_items"):
        settled["max_items"] = math.ceil(settled["max_items"] / statistic_of(earlier.domain).copies)
    return options.changed(**{k: v for k, v in settled.items() if options.own[k] is None})
