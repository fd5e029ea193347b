"""The limit on the sums that a server keeps, in memory and in its saved rounds."""

from fedfreq.errors import InputError

MAX_KEPT_CELLS = 400_000_000  # 3.2 GB, which leaves room to read the largest domain


def check_kept(rounds: int, cells: int) -> None:
    if rounds * cells > MAX_KEPT_CELLS:
        raise InputError(
            f"rounds x cells is at most {MAX_KEPT_CELLS:,}, not {rounds:,} x {cells:,}: ask in "
            "fewer --rounds, or for fewer cells"
        )
