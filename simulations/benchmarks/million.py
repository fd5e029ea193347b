"""A million one-user nodes under masks, in one run, beside a tenth as many."""

from benchmarks.scale import usage

FEW, MANY = 100_000, 1_000_000


def measure(
    options: str = "", few: int = FEW, many: int = MANY
) -> list[tuple[str, float, float, str]]:
    """Rows of (work, ours, what it is held against, unit), with further ``options`` of the run."""
    small, large = (
        usage(f"names --users {nodes} --nodes {nodes} {options}") for nodes in (few, many)
    )

    def each(work: str, field: str, scale: float, unit: str) -> tuple[str, float, float, str]:
        return work, scale * getattr(large, field) / many, scale * getattr(small, field) / few, unit

    return [
        each(f"{many:,} one-user masked nodes, beside {few:,}", "seconds", 1e3, "ms a node"),
        each("  its CPU time", "cpu_seconds", 1e3, "CPU ms a node"),
        each("  its peak memory", "gigabytes", 1e6, "kB a node"),
        ("  its peak memory, beside the limit", large.gigabytes, 8, "GB"),
    ]
